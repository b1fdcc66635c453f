"""Our language models beside a transformers Llama with as many parameters: training, prompts and decoding."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel
from transformers.generation import BaseStreamer

from fastweights.models.presets import build, preset
from speed.cases import Bench, Case, Job, Rivals, Timing

MODELS = {
    **{variant: dict(variant=variant) for variant in ("mag", "mal", "mac", "lmm", "window", "full")},
    "hope": dict(model="hope"),
    "hope-attention": dict(model="hope", variant="attention"),
    "error memory": dict(error_memory_size=512),
    "error memory, vocabulary 4096": dict(error_memory_size=512, vocab_size=4096),
}
TOKENS = 256  # They span Hope's longest period.


def llama(ours: PreTrainedModel) -> PreTrainedModel:
    """With our model's width, depth, heads and vocabulary. Its feed-forward width evens the parameters.

    It runs as transformers would for a user: with torch's fused attention and its default cache.
    """
    shared = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    settings = {name: getattr(ours.config, name) for name in shared}
    settings |= dict(bos_token_id=None, eos_token_id=None, max_position_embeddings=2**20)
    with torch.device("meta"):
        narrowest = LlamaForCausalLM(LlamaConfig(**settings, intermediate_size=8))
    missing = ours.num_parameters() - narrowest.num_parameters()
    width = 8 + 8 * round(missing / (8 * 3 * settings["hidden_size"] * settings["num_hidden_layers"]))
    return LlamaForCausalLM(LlamaConfig(**settings, intermediate_size=width, attn_implementation="sdpa"))


@cache
def config(bench: Bench, name: str):
    return preset("small", hidden_size=bench.size(256, 64), **MODELS[name])


class TokenTimes(BaseStreamer):
    """Reads a clock at each token. As a logits processor, it would add its own cost to every model's."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(self.clock())

    def end(self) -> None:
        pass


def decoding(bench: Bench, model: PreTrainedModel, ids: torch.Tensor, tokens: int = TOKENS) -> Job:
    """The mean token of `generate`, without the prompt."""

    def job() -> Timing:
        streamer = TokenTimes(bench.clock)
        options = dict(max_new_tokens=tokens + 1, do_sample=False, eos_token_id=None, streamer=streamer)
        model.eval().generate(ids, **options)
        # The first reading comes before the prompt is read, and the second after it.
        return Timing((streamer.times[-1] - streamer.times[1]) / tokens)

    return job


def training(bench: Bench, model: PreTrainedModel, ids: torch.Tensor) -> Job:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def job() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return job


def prompt(bench: Bench, model: PreTrainedModel, ids: torch.Tensor) -> Job:
    return torch.no_grad()(partial(model.eval(), ids, logits_to_keep=1))


def beside_llama(bench: Bench, use: Callable[..., Job], name: str, shape: tuple[int, int]) -> Rivals:
    ours, ids = build(config(bench, name)), torch.randint(256, shape)
    return Rivals(use(bench, ours, ids), use(bench, llama(ours), ids))


@torch.no_grad()
def late_and_early(bench: Bench, name: str, length: int) -> Rivals:
    model, jobs = build(preset("tiny", **MODELS[name])).eval(), []
    for ids in (torch.randint(256, (1, length)), torch.randint(256, (1, length // 100))):
        state = None
        for piece in ids.split(4096, 1):
            state = model(piece, cache=state).cache
        jobs.append(torch.no_grad()(partial(model, ids[:, :1], cache=state)))
    return Rivals(*jobs)


def cases(bench: Bench) -> Iterator[Case]:
    def case(what: str, use: Callable[..., Job], name: str, batch: int, length: int, **options) -> Case:
        shape = batch, bench.size(length)
        text = "{}×{} tokens, width {}".format(*shape, bench.size(256, 64))
        prepare = partial(beside_llama, bench, use, name, shape)
        return Case(f"{what}, {name}", text, "an equal Llama", prepare, **options)

    for name in MODELS:
        target = {"mag": 1, "hope": 1.5}.get(name)
        yield case("training step", training, name, 2, 128)
        yield case("training step", training, name, 2, 1024, target=target, count_tensors=True)
    for name in MODELS:
        yield case("prompt", prompt, name, 1, 128)
        yield case("prompt", prompt, name, 1, 4096, repeats=3, count_tensors=True)
    for name in MODELS:
        target = 1.25 if name == "hope" or name.startswith("error") else None
        for length in (128, 2048):
            yield case("decoded token", decoding, name, 1, length, target=target, repeats=3)
    for name in ("mag", "mal", "mac", "lmm", "hope"):
        length = bench.size(100_000)
        prepare = partial(late_and_early, bench, name, length)
        yield Case(f"scaling, tiny {name}", f"token {length}", f"token {length // 100}", prepare, repeats=200)
