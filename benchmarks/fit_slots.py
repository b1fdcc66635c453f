"""Fits the slot memory's mixer and gate, which ship as src/fastweights/pretrained/slots/networks.safetensors.

    python benchmarks/fit_slots.py DATA --out runs/slots

SmolLM2-135M reads each text once, and its hidden states are kept in `--out`. Then:

    1. The mixer is fitted with a slot for every token, on the texts' own tokens and on the answers.
       It also meets the cases in which it should keep quiet, and tables of a few slots.
    2. The gate is fitted to tell which slots were of use: those of facts, and those that lowered a loss.
    3. The mixer is fitted on, now also with only the quarter of the slots that the gate likes best.

None of these texts, wordings, names or values is in a test. reader_facts.py --validation scores the result.
"""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from experiments import parser
from planted_facts import Fact, make_facts
from recorded import CHUNK, WINDOW, book, recorded_model, with_facts
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.pretrained.slots.memory import (
    PLAIN_PROSE,
    WEIGHTS,
    Mixer,
    SlotNetworks,
    gate_signals,
    new_slots,
    priority,
)
from fastweights.pretrained.slots.search import Queries, Search
from fastweights.pretrained.slots.table import Slots, Vocabulary, Whitening
from fastweights.reader.frozen_model import DEFAULT_MODEL

# A book, its tokens, its facts and their subjects. Where facts are dense, the text itself is not fitted on.
TEXTS = [
    ("train/Barclay_Rosary", 24576, 100, "person"),
    ("wikitext", 16384, 70, "person"),
    ("train/Kipling_Kim", 24576, 100, "person"),
    ("train/Lee_Brown", 16384, 70, "person"),
    ("train/Gissing_Warb", 12288, 300, "person"),
    ("train/Ford_Girl", 12288, 300, "person"),
    ("train/Doyle_Lost", 4096, 70, "described"),
    ("train/Hardy_Jude", 4096, 70, "described"),
    ("train/Conrad_Almayer", 6144, 200, "labelled"),
]
SPARSE = 4
ANSWER_WEIGHT = 0.2
# For the gate, a slot that lowered the loss by a nat counts as this share of a fact's.
TEXT_WORTH = 0.1


class Question(NamedTuple):
    fact: Fact
    tokens: Tensor  # the window, which ends with the answer
    hidden: Tensor  # `[the answer's tokens, hidden]`


@dataclass
class Stream:
    ids: Tensor
    hidden: Tensor
    values: dict[Fact, Tensor]  # the positions of each fact's value
    questions: list[Question]
    slots: Slots | None = None


class Examples(NamedTuple):
    """For each token that is to be predicted: all that the mixer's loss needs."""

    evidence: Tensor  # `[tokens, candidates, features]`
    right: Tensor  # `[tokens, candidates]`, whether the slot holds the token
    positions: Tensor  # `[tokens, candidates]`, of the slots
    own: Tensor  # `[tokens]`, the model's log probability of the token
    weight: Tensor  # `[tokens]`, how often it is drawn

    def take(self, rows) -> "Examples":
        return self._make(column[rows] for column in self)

    def log_terms(self, mixer: Mixer) -> Tensor:
        """`[tokens, candidates + 1]`, what each slot and the model add to the right token's probability."""
        terms = torch.column_stack([torch.where(self.right, 0, -1e4), self.own])
        return mixer(self.evidence.float()) + terms


def joined(parts: list[Examples]) -> Examples:
    return Examples._make(map(torch.cat, zip(*parts, strict=True)))


class Recorder:
    """Runs the frozen model, and the library's own search."""

    def __init__(self, data: Path, model, tokenizer) -> None:
        self.data, self.model, self.tokenizer = data, model, tokenizer
        self.start = model.config.bos_token_id
        self.vocabulary = Vocabulary.of(self.tokenizer, self.model.config.vocab_size, self.model.device)
        self.whitening = Whitening.of(self.hidden([[self.start, *self.encode(PLAIN_PROSE)]])[0, 1:])

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def hidden(self, rows: list[list[int]], **options) -> Tensor:
        return self.model.base_model(torch.tensor(rows), **options).last_hidden_state

    def stream(self, name: str, tokens: int, count: int, subjects: str) -> Stream:
        rng = random.Random(name)
        facts = make_facts("fit", count, rng, 0.25, subjects)
        ids = with_facts(self.tokenizer, book(self.data, name), tokens, facts, rng)
        windows = (
            [self.start, *ids[max(0, end - WINDOW) : end - 1]] for end in range(CHUNK, tokens + 1, CHUNK)
        )
        hidden = torch.cat([self.hidden([window])[0, -CHUNK:] for window in windows])
        text, values = self.tokenizer.decode(ids), {}
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = torch.tensor(offsets["offset_mapping"]).T
        for fact in facts:
            start = text.index(f" {fact.statement}") + f" {fact.statement}".index(fact.answer)
            values[fact] = ((ends > start) & (starts < start + len(fact.answer))).nonzero()[:, 0]
        stream = Stream(torch.tensor(ids), hidden, values, self.questions(ids, facts, rng))
        for end in range(CHUNK, tokens + 1, CHUNK):
            window = stream.ids[max(0, end - WINDOW) : end]
            queries = self.queries(hidden[end - CHUNK : end], window)
            new = new_slots(queries.keys, queries.losses(window[-CHUNK:]), window, end, self.vocabulary)
            stream.slots = new if stream.slots is None else stream.slots.joined(new)
        # As in a reader, where the next chunk completes the terms after a slot.
        terms, closeness = self.vocabulary.context(self.vocabulary.after(stream.ids))
        stream.slots.terms[:, -terms.shape[1] :] = terms
        stream.slots.closeness[:, -terms.shape[1] :] = (255 * closeness).round()
        return stream

    def questions(self, ids: list[int], facts: list[Fact], rng: random.Random) -> list[Question]:
        """Each is asked after the text's end, or in an empty window. The answer must then end."""
        asked = [(fact.other, fact) for fact in facts]
        asked += [(fact.same, fact) for fact in facts if fact.same and rng.random() < 0.4]
        rng.shuffle(asked)
        questions = []
        for first in range(0, len(asked), 24):
            end, batch = len(ids) - rng.randrange(64), asked[first : first + 24]
            before = [self.start, *ids[end - rng.choice([0, 96, 96, 96]) : end]]
            gaps = [" ", " ", ". ", "\n", "\n\n"] if before[1:] else [""]
            pairs = [
                (self.encode(rng.choice(gaps) + text), self.encode(fact.answer + fact.statement[-1]))
                for text, fact in batch
            ]
            cache = self.model.base_model(torch.tensor([before]), use_cache=True).cache
            cache.batch_repeat_interleave(len(batch))
            longest = max(len(text + answer) for text, answer in pairs)
            rows = [(text + answer + [self.start] * longest)[:longest] for text, answer in pairs]
            states = self.hidden(rows, cache=cache, use_cache=True)
            for (_, fact), (text, answer), hidden in zip(batch, pairs, states, strict=True):
                predicting = hidden[len(text) - 1 : len(text + answer) - 1]
                questions.append(Question(fact, torch.tensor(before + text + answer)[1:], predicting))
        return questions

    def queries(self, hidden: Tensor, window: Tensor) -> Queries:
        return Queries(
            self.whitening.keys(hidden), self.model.lm_head(hidden).float().log_softmax(1), window[:-1]
        )

    def examples(self, slots: Slots, hidden: Tensor, window: Tensor) -> Examples:
        """For the last tokens of `window`, which `hidden` predict."""
        queries, wanted = self.queries(hidden, window), window[-len(hidden) :, None]
        search = Search(slots, queries, self.vocabulary)
        chosen = search.candidates()
        own = queries.log_probs.gather(1, wanted)[:, 0]
        evidence = search.evidence(chosen).half().contiguous()
        return Examples(
            evidence, slots.values[chosen] == wanted, slots.positions[chosen], own, torch.ones_like(own)
        )

    def chunk(self, slots: Slots, stream: Stream, start: int) -> Examples:
        end = start + CHUNK
        return self.examples(slots, stream.hidden[start:end], stream.ids[end - WINDOW : end])

    def answer(self, slots: Slots, question: Question, weight: float = 1) -> Examples:
        examples = self.examples(slots, question.hidden, question.tokens)
        examples.weight[0] = 3  # An answer's first token is the hard one.
        return examples._replace(weight=weight * examples.weight)

    def answers(self, slots: Slots, stream: Stream) -> Examples:
        return joined([self.answer(slots, question) for question in stream.questions])

    def harder_answers(self, stream: Stream, rng: random.Random) -> Examples:
        """From a few slots around the fact. A third of the time it is missing, so no slot can help."""
        parts = []
        for question in stream.questions:
            value, places = stream.values[question.fact], stream.slots.positions
            reach = round(2 ** rng.uniform(4, 11))
            held = (places > value[0] - rng.randint(1, reach)) & (places < value[-1] + rng.randint(2, reach))
            if missing := rng.random() < 1 / 3:
                held = ((places - value[0]).abs() < 40 + reach) & ((places - value[0]).abs() > 24)
            part = self.answer(stream.slots.take(held), question)
            parts.append(part.take(slice(2)) if missing else part)
        return joined(parts)

    def unhelpful(self, stream: Stream, other: Stream, count: int, rng: random.Random) -> list[Examples]:
        """Bits of `stream`, with a little of `other` in the memory, or one phrase of it many times."""
        parts = []
        for _ in range(count):
            size, first = round(2 ** rng.uniform(3, 11)), rng.randrange(other.slots.size - 2048)
            rows = first + torch.arange(size) % rng.choice([size, size, size, 1, 4, 16])
            slots = other.slots.take(rows)._replace(positions=torch.arange(size))
            end = rng.randrange(WINDOW, len(stream.ids))
            parts.append(self.examples(slots, stream.hidden[end - 32 : end], stream.ids[end - CHUNK : end]))
        return parts


def ignorant_model(data: Path) -> Recorder:
    """An untrained model of bytes, like one that meets a foreign script. It makes any slot look good."""
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    config = LlamaConfig(vocab_size=257, bos_token_id=256, initializer_range=0.1, **sizes)
    return Recorder(data, LlamaForCausalLM(config).eval(), byte_tokenizer())


def fit(network: torch.nn.Module, loss, steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.03)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    total = 0.0
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        with torch.enable_grad():
            (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
        total += value.item()
        if not step % 500:
            print(f"{type(network).__name__}, step {step}: loss {total / 500:.4f}", flush=True)
            total = 0.0


def fit_mixer(mixer: Mixer, text: Examples, answers: Examples, steps: int, rate: float) -> None:
    def loss() -> Tensor:
        of_text = text.take(torch.randint(len(text.own), (160,)))
        of_answers = answers.take(torch.multinomial(answers.weight, 64))
        text_loss, answer_loss = (-x.log_terms(mixer).logsumexp(1).mean() for x in (of_text, of_answers))
        return text_loss + ANSWER_WEIGHT * answer_loss

    fit(mixer, loss, steps, rate)


def gate_examples(mixer: Mixer, stream: Stream, chunks: list[Examples], vocabulary: Vocabulary):
    """The gate's signals `[chunks, time, features]` and targets `[chunks, time]`."""
    slots, gains = stream.slots, torch.zeros(len(stream.ids))
    first = slots.take(slice(CHUNK))
    signals = [gate_signals(first, first.losses[:, 0], None, vocabulary)]
    for start, chunk in zip(range(CHUNK, slots.size, CHUNK), chunks, strict=True):
        terms = chunk.log_terms(mixer)
        gain = (terms.logsumexp(1) - chunk.own).clamp(min=0)
        gains.index_add_(0, chunk.positions.flatten(), (terms.softmax(1)[:, :-1] * gain[:, None]).flatten())
        offered, held = slots.take(slice(start, start + CHUNK)), slots.take(slice(start))
        signals.append(gate_signals(offered, -terms.logsumexp(1), held, vocabulary))
    targets = (TEXT_WORTH * gains.clamp(max=2)).index_fill(0, torch.cat(list(stream.values.values())), 1)
    return torch.stack(signals), targets.view(-1, CHUNK)


def best_quarter(slots: Slots, now: int) -> Slots:
    held, capacity = slots.take(slice(now)), slots.size // 4
    return held.take(priority(held, now, capacity).topk(min(capacity, now)).indices)


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__).parse_args()
    torch.manual_seed(0)
    model, rng = recorded_model(DEFAULT_MODEL, arguments.out / "hidden"), random.Random(0)
    recorder, networks = (
        Recorder(arguments.data, model, AutoTokenizer.from_pretrained(DEFAULT_MODEL)),
        SlotNetworks(),
    )
    streams = [recorder.stream(*text) for text in TEXTS]
    sparse = streams[:SPARSE]

    chunks = [
        [recorder.chunk(s.slots.take(slice(start)), s, start) for start in range(CHUNK, len(s.ids), CHUNK)]
        for s in sparse
    ]
    text = [chunk for of_stream in chunks for chunk in of_stream]
    for stream, other in zip(sparse, sparse[1:] + sparse[:1], strict=True):
        # The memory must also keep out of a text that is unlike it, and know one that it has read before.
        text += [recorder.chunk(other.slots, stream, start) for start in range(CHUNK, 16384, 8 * CHUNK)]
        text += [recorder.chunk(stream.slots, stream, start) for start in (2 * CHUNK, 30 * CHUNK)]
        text += recorder.unhelpful(stream, other, 60, rng)
    answers = [recorder.answers(stream.slots, stream) for stream in streams]
    answers += [recorder.harder_answers(stream, rng) for stream in streams]

    ignorant = ignorant_model(arguments.data)
    first, second = (ignorant.stream(name, 6144, 24, "person") for name in ("train/Kipling_Kim", "wikitext"))
    for stream, other in ((first, second), (second, first)):
        text += ignorant.unhelpful(stream, other, 100, rng)
        text += [
            ignorant.chunk(stream.slots.take(slice(start)), stream, start) for start in (256, 1024, 4096)
        ]
        text.append(ignorant.chunk(stream.slots, stream, 2048))
        answers.append(ignorant.answers(stream.slots, stream))
    fit_mixer(networks.mixer, joined(text), joined(answers), 1500, 1e-2)

    of_gate = [
        gate_examples(networks.mixer, *pair, recorder.vocabulary) for pair in zip(sparse, chunks, strict=True)
    ]
    # WikiText is full of facts that nobody asks for. It would teach the gate that those are worthless.
    novels = [pair for pair, (name, *_) in zip(of_gate, TEXTS, strict=False) if name != "wikitext"]
    signals, targets = map(torch.cat, zip(*novels, strict=True))

    def gate_loss() -> Tensor:
        rows = torch.randint(len(signals), (16,))
        return F.binary_cross_entropy_with_logits(networks.gate(signals[rows]), targets[rows])

    fit(networks.gate, gate_loss, 1000, 1e-2)

    for stream, (signals, _) in zip(sparse, of_gate, strict=True):
        slots = stream.slots._replace(worth=networks.gate(signals).flatten())
        starts = range(slots.size // 2, slots.size, 2 * CHUNK)
        text += [recorder.chunk(best_quarter(slots, start), stream, start) for start in starts]
        answers.append(recorder.answers(best_quarter(slots, slots.size), stream))
    fit_mixer(networks.mixer, joined(text), joined(answers), 5000, 8e-3)
    save_file(networks.state_dict(), arguments.out / WEIGHTS)
    print(f"Wrote {arguments.out / WEIGHTS}")


if __name__ == "__main__":
    main()
