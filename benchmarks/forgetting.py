"""Read from book A, then from book B, then more of A: what is left of the first reading?

    python benchmarks/forgetting.py A.txt B.txt RUN...

Each RUN is a byte model from `fastweights train`. Its loss is taken on the return to A. The gain is that
loss's distance below the loss of a reader who saw another part of B in place of the first reading.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import fastweights.models  # noqa: F401 (registers the Auto classes)

PLACES, FIRST, INTERRUPTIONS, RETURN, SETTLING = 24, 2048, (0, 256, 1024, 4096), 512, 16


def passages(book: Path, length: int) -> torch.Tensor:
    text = torch.tensor(list(book.read_bytes()))
    starts = torch.linspace(0, len(text) - length, PLACES + 2).long()[1:-1]
    return text[starts[:, None] + torch.arange(length)]


@torch.inference_mode()
def bits_on_return(model, first, between, back) -> torch.Tensor:
    """`[interruptions, places]`. The bytes just after the switch are left out: they only show a cut word."""
    cache, done, rows = model(first, logits_to_keep=1).cache, 0, []
    for length in INTERRUPTIONS:
        if length > done:
            cache, done = model(between[:, done:length], cache=cache, logits_to_keep=1).cache, length
        losses = F.cross_entropy(model(back[:, :-1], cache=cache).logits.mT, back[:, 1:], reduction="none")
        rows.append(losses[:, SETTLING:].mean(1) / math.log(2))
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("a", type=Path)
    parser.add_argument("b", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    arguments = parser.parse_args()
    first, back = passages(arguments.a, FIRST + RETURN).split([FIRST, RETURN], 1)
    instead, between = passages(arguments.b, FIRST + max(INTERRUPTIONS)).tensor_split([FIRST], 1)

    print(f"Bits per byte on the return (gain ± its standard error), after {INTERRUPTIONS} bytes of B")
    for run in arguments.runs:
        model = AutoModelForCausalLM.from_pretrained(run).eval()
        bits, control = (bits_on_return(model, start, between, back) for start in (first, instead))
        cells = (
            f"{b.mean():.4f} ({gain.mean():+.4f} ± {gain.std() / PLACES**0.5:.4f})"
            for b, gain in zip(bits, control - bits, strict=True)
        )
        print(f"{run.name:28}", *cells, flush=True)


if __name__ == "__main__":
    main()
