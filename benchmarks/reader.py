"""What a `Reader` gains on books, beside the frozen model at the same window.

    python benchmarks/reader.py DATA --out runs/reader --books katrine --cases frozen slots both

A finished case is kept, and printed again. Time it on one thread: OMP_NUM_THREADS=1.
"""

import json
import math
import resource
import shutil
import time
from pathlib import Path

import torch
from experiments import TEST_BOOK, VALIDATION_BOOK, copy_books, needed, parser, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweights as fw

CASES = {
    "bare": {},
    "frozen": {},
    "slots": {},
    "both": dict(kind="both"),
    "mlps": dict(kind="mlps"),
    "top-third": dict(kind="mlps", layers=range(-10, 0), rate=2.8e-3),
    "frozen-1k": dict(window=1024),
    "mlps-1k": dict(window=1024, kind="mlps"),
    "frozen-8k": dict(window=8192, kind="mlps", periods=(4096,)),
}
UNRELATED_TOKENS = 2048


@torch.no_grad()
def bare_pass(model, ids: torch.Tensor) -> dict:
    """The least that reading can cost: each token through the model once, in windows that do not overlap."""
    start, losses = time.process_time(), []
    for inputs, targets in zip(ids[:-1].split(512), ids[1:].split(512), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        losses += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none").tolist()
    return {"seconds": time.process_time() - start, "peak_mb": "", "losses": losses, "verdict": ""}


def measure(folder: Path, model, case: str, ids: list[int], unrelated: list[int]) -> dict:
    if case == "bare":
        return bare_pass(model, torch.tensor(ids))
    shutil.rmtree(folder, ignore_errors=True)
    with fw.Reader.open(folder, model, **CASES[case]) as reader:
        frozen, start = case.startswith("frozen"), time.process_time()
        reading = reader.score(ids, memory=False) if frozen else reader.read(ids)
        result = {
            "seconds": time.process_time() - start,
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "losses": reading.losses.tolist(),
            "verdict": reading.verdict,
        }
        if not frozen:
            after, before = (reader.score(unrelated, memory=memory).loss for memory in (True, False))
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            result |= {"unrelated": [before, after], "probe": reader.log()[-1].probe, "bytes": size}
        return result


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options.add_argument("--dtype", default="float32")
    options.add_argument("--books", nargs="+")
    options.add_argument("--cases", nargs="+", choices=CASES, default=["frozen", "slots"])
    options.add_argument("--tokens", type=int, default=32768, help="0 is the whole book")
    arguments = options.parse_args()
    books = copy_books(arguments.data, arguments.out / "books")
    wikitext = needed(
        arguments.data / "wikitext2" / ("valid.txt" if arguments.validation else "test.txt"),
        "https://huggingface.co/datasets/Salesforce/wikitext",
    )
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def encode(file: Path, count: int) -> list[int]:
        text = file.read_text("utf-8")[: 10 * count or None]
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)[: count or None]

    rows = []
    for book in arguments.books or [VALIDATION_BOOK if arguments.validation else TEST_BOOK]:
        for case in arguments.cases:
            name = f"{Path(arguments.model).name}-{book}-{arguments.tokens}-{arguments.dtype}-{case}"
            if not (file := arguments.out / f"{name}.json").exists():
                texts = encode(books[book], arguments.tokens), encode(wikitext, UNRELATED_TOKENS)
                file.write_text(json.dumps(measure(arguments.out / name, model, case, *texts)))
            result = json.loads(file.read_bytes())
            losses, (before, after) = result["losses"], result.get("unrelated", (1, 1))
            rows.append(
                [
                    *(book, case, len(losses), f"{math.exp(sum(losses) / len(losses)):.3f}"),
                    *(f"{result['seconds']:.0f}", result["peak_mb"], f"{after / before - 1:+.2%}"),
                    *(f"{result.get('probe') or 0:+.3f}", result.get("bytes", 0) // 10**6, result["verdict"]),
                ]
            )
    header = ["Book", "Case", "Tokens", "Perplexity", "Seconds", "Peak MB", "Unrelated loss", "Probe"]
    print_table([*header, "Revision MB", "Verdict"], rows)


if __name__ == "__main__":
    main()
