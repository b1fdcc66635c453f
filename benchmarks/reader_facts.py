"""Whether a `Reader` can state facts that it read once, long ago, in a book.

    python benchmarks/reader_facts.py DATA --out runs/slots --cases all quarter latest random
    python benchmarks/reader_facts.py DATA --out runs/slots --long 1048576 --chunk 448

A sentence is completed right if the likeliest tokens spell the value, and do not run on into a longer word.
"""

import copy
import json
import random
import resource
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from experiments import VALIDATION_BOOK, parser, print_table
from planted_facts import Fact, make_facts
from recorded import CHUNK, book, long_stream, with_facts
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweights as fw
from fastweights.reader.frozen_model import DEFAULT_MODEL

FACTS, TOKENS = 40, 32768
TEST_BOOKS = ["katrine", "american_adventures"]
CASES = ("all", "quarter", "latest", "random", "reversed")


class Unlearned(torch.nn.Module):
    """A stand-in for the gate. If all slots are of one worth, the latest stay."""

    def __init__(self, spread: float) -> None:
        super().__init__()
        self.spread = spread

    def forward(self, signals: torch.Tensor) -> torch.Tensor:
        return self.spread * torch.rand(len(signals))


def completed(reader: fw.Reader, facts: list[Fact], wording: str, memory: bool = True) -> str:
    """How many of the facts it completes, next in the stream. The window's cache is shared among them."""
    model, state, right = reader._model, reader._state(), 0
    learned, asked = state.learned if memory else {}, [fact for fact in facts if getattr(fact, wording)]
    with model.computing():
        unread, cache = model.memory.resume(state)
        _, cache = model.memory.predict({}, unread, 1, cache)
        for fact in asked:
            prompt, answer = model.base.ids(f" {getattr(fact, wording)}"), model.base.ids(fact.answer)
            logits, _ = model.memory.predict(
                learned, torch.cat([prompt, answer]), len(answer) + 1, copy.deepcopy(cache)
            )
            *made, following = logits.argmax(1).tolist()
            right += made == answer.tolist() and not reader.tokenizer.decode([following])[:1].isalnum()
    return f"{right}/{len(asked)}"


def planted(folder: Path, opened: Callable, ids: list[int], facts: list[Fact], case: str) -> list[str]:
    shutil.rmtree(folder, ignore_errors=True)
    slots = len(ids) // 4 if case in ("quarter", "latest", "random") else None
    with opened(folder, slots=slots) as reader:
        if case in ("latest", "random"):
            torch.manual_seed(0)
            reader._model.memory._slots.networks.gate = Unlearned(1000 * (case == "random"))
        reading = reader.read(ids)
        scores = [completed(reader, facts, wording) for wording in ("same", "other")]
        control = completed(reader, facts, "same", memory=False) if case == "all" else ""
        return [*scores, control, f"{reading.perplexity:.2f}"]


def long_run(out: Path, opened: Callable, ids: list[int], facts: list[Fact]) -> list[list[object]]:
    """Reads `TOKENS` at a time, so it can be resumed. It asks at 256K tokens, and at the end."""
    folder, file = out / "long", out / "long.json"
    rows = json.loads(file.read_bytes()) if file.exists() else []
    with opened(folder, keep=2) as reader:
        reader.rollback(rows[-1][0] if rows else 0)
        for end in range((len(rows) + 1) * TOKENS, len(ids) + 1, TOKENS):
            start = time.process_time()
            reader.read(ids[end - TOKENS : end])
            seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            size = max(file.stat().st_size for file in folder.glob("*.safetensors"))
            groups = {8: [facts[:FACTS]], 32: [facts[:FACTS], facts[FACTS:]]}.get(end // TOKENS, [])
            scores = [completed(reader, group, wording) for group in groups for wording in ("same", "other")]
            rows.append([reader.revision, end, round(seconds), peak // 1024, size // 10**6, *scores])
            file.write_text(json.dumps(rows))
    return [row[1:] for row in rows]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default=DEFAULT_MODEL)
    options.add_argument("--dtype", default="float32")
    options.add_argument("--chunk", type=int, default=CHUNK, help="tokens that are written together")
    options.add_argument("--books", nargs="+", help="by default, the test books")
    options.add_argument("--cases", nargs="+", choices=CASES, default=["all"])
    options.add_argument(
        "--long", type=int, metavar="TOKENS", help="read this much of one long text, up to 1048576"
    )
    arguments = options.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    opened = partial(fw.Reader.open, model=model, kind="slots", periods=[arguments.chunk], passages=False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    out = arguments.out / f"{Path(arguments.model).name}-{arguments.chunk}"
    out.mkdir(parents=True, exist_ok=True)
    if arguments.long:
        ids, facts = long_stream(arguments.data, tokenizer)
        header = ["Tokens", "Seconds", "Peak MB", "Revision MB", "Same", "Other"]
        rows = long_run(out, opened, ids[: arguments.long], facts)
        print_table([*header, "Later, same", "Later, other"], rows)
        return
    rows = []
    for name in arguments.books or ([VALIDATION_BOOK] if arguments.validation else TEST_BOOKS):
        for case in arguments.cases:
            split, rng = "valid" if arguments.validation else "test", random.Random(name)
            if not (file := out / f"{Path(name).name}-{split}-{case}.json").exists():
                facts = make_facts(split, FACTS, rng, reversed_share=case == "reversed")
                ids = with_facts(tokenizer, book(arguments.data, name), TOKENS, facts, rng)
                file.write_text(json.dumps(planted(out / file.stem, opened, ids, facts, case)))
            rows.append([name, case, *json.loads(file.read_bytes())])
    print_table(["Book", "Slots", "Same words", "Other words", "Without memory", "Perplexity"], rows)


if __name__ == "__main__":
    main()
