"""Texts with planted facts, and a frozen model whose hidden states are computed once and kept on disk."""

import hashlib
import random
import tarfile
from functools import cache
from pathlib import Path

from experiments import BODY, needed, novels_archive
from planted_facts import Fact, make_facts, plant
from safetensors.torch import load, save
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from fastweights.common.files import write_whole

WINDOW, CHUNK = 512, 256


@cache
def book(data: Path, name: str) -> str:
    """A Gutenberg book by its name, "wikitext", or the novels whose paths start with `name`, joined."""
    if name == "wikitext":
        source = "https://huggingface.co/datasets/Salesforce/wikitext"
        return needed(data / "wikitext2/valid.txt", source).read_text("utf-8")
    if "/" not in name:
        file = needed(data / f"gutenberg/{name}.txt", "https://www.gutenberg.org")
        return BODY.search(file.read_text("utf-8"))[1].strip() + "\n"
    with tarfile.open(novels_archive(data)) as novels:
        files = (novels.extractfile(each) for each in novels if each.isfile() and each.name.startswith(name))
        return "\n\n".join(file.read().decode("utf-8-sig") for file in files).replace("\r\n", "\n")


def with_facts(tokenizer, text: str, tokens: int, facts: list[Fact], rng: random.Random) -> list[int]:
    """The first `tokens` ids of `text` with `facts` planted in it. None of them is in the last window."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    ids = encode(text[: 6 * tokens])
    room = tokens - sum(len(encode(f" {fact.statement}")) for fact in facts) - WINDOW - 64
    head, tail = tokenizer.decode(ids[:room]), tokenizer.decode(ids[room:tokens])
    return encode(plant(head, facts, rng) + tail)[:tokens]


def long_stream(data: Path, tokenizer) -> tuple[list[int], list[Fact]]:
    """1M tokens of novels. The first 40 facts are in the first 256K tokens, and 40 more are in the rest."""
    rng, first = random.Random(0), 1 << 18
    facts = make_facts("test", 80, rng)
    text = "\n\n".join(book(data, name) for name in ("test/", "valid/", "katrine", "american_adventures"))
    start = with_facts(tokenizer, text, first, facts[:40], rng)
    rest = text[len(tokenizer.decode(start)) :]
    return start + with_facts(tokenizer, rest, 3 * first, facts[40:], rng), facts


def recorded_model(name: str, folder: Path, dtype: str = "float32", chunk: int = CHUNK):
    """The model `name`. A pass over a whole window is looked up in `folder`, or computed and saved there.

    Only the last chunk's hidden states are saved, as a reader asks for no others. The head is computed anew.
    """
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)
    folder = folder / f"{Path(name).name}-{dtype}-{chunk}"
    folder.mkdir(parents=True, exist_ok=True)
    compute = model.base_model.forward

    def forward(input_ids, **options):
        if input_ids.shape != (1, WINDOW) or options.get("use_cache"):
            return compute(input_ids, **options)
        file = folder / hashlib.sha256(input_ids.numpy().tobytes()).hexdigest()[:24]
        if not file.exists():
            hidden = compute(input_ids, use_cache=False).last_hidden_state
            write_whole(file, save({"hidden": hidden[:, -chunk:].contiguous()}))
        hidden = load(file.read_bytes())["hidden"]
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden, hidden_states=(hidden,))

    model.base_model.forward = forward
    return model
