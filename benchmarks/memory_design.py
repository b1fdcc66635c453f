"""What momentum, forgetting, depth and a larger key each give a memory on real text, at equal bytes.

    python benchmarks/memory_design.py DATA --out runs/design

In SmolLM2-135M, the block that copies most gets a window, and the others keep full attention. Its four
neediest heads get each kind of memory in turn, fitted as `convert` fits them. The score is the share of the
window's KL divergence from the base that the memory removes, on unseen texts.
"""

from contextlib import nullcontext
from functools import cache, partial

import torch
from converted import documents, kept
from experiments import parser, print_table

from fastweights.layers import writes_disabled
from fastweights.pretrained.adapter.attach import head_settings
from fastweights.pretrained.adapter.attention import HeadBranch
from fastweights.pretrained.conversion.blocks import Blocks
from fastweights.pretrained.conversion.choosing import measure_needs
from fastweights.pretrained.conversion.fitting import Lessons, fit_block
from fastweights.pretrained.conversion.samples import draw_samples
from fastweights.pretrained.conversion.settings import ConversionSettings
from fastweights.pretrained.loading import load_named

BLOCK, HEADS, WINDOW, LENGTH, STEPS, SAMPLES = 23, 4, 256, 4096, 200, 24
KINDS = ("novels", "PEPs")
# Each design's key size and options, and the numbers that a head must keep. Momentum is a second matrix, and
# so is a deep memory's anchor.
DESIGNS = {
    "no writes": (512, {}, 0),
    "keys of 64": (64, {}, 4096),
    "keys of 256": (256, {}, 16384),
    "keys of 512": (512, {}, 32768),
    "keys of 512, no forgetting": (512, {"decay": False}, 32768),
    "keys of 256, momentum": (256, {"momentum": True}, 32768),
    "depth 2": (64, {"depth": 2}, 32768),
}


@cache
def prepared(data, split):
    """The block's lessons and its heads' needs, and for each unseen text its input and the last states."""
    base, tokenizer = load_named("HuggingFaceTB/SmolLM2-135M", "cpu", "bfloat16")
    blocks, lessons = Blocks(base, LENGTH, torch.device("cpu")), Lessons(WINDOW)
    plan = ConversionSettings(window=WINDOW, length=LENGTH, tokens=SAMPLES * LENGTH // 2)
    draw = partial(draw_samples, tokenizer, plan=plan)
    drawn = [draw(*(list(documents(data, kind, s).values()) for s in ("train", split))) for kind in KINDS]

    @torch.no_grad()
    def through(hidden, numbers, observe=None):
        for number in numbers:
            hidden = blocks.run(number, hidden, LENGTH, observe=observe)
        return hidden

    unseen = {}
    for kind, (samples, held_out) in zip(KINDS, drawn, strict=True):
        for ids in samples:
            through(through(blocks.embed(ids), range(BLOCK)), [BLOCK], lessons.add)
        inputs = [through(blocks.embed(ids), range(BLOCK)) for ids in held_out]
        unseen[kind] = [(x, through(x, range(BLOCK, len(blocks)))) for x in inputs]
    needs = [measure_needs(blocks, samples[0], WINDOW) for samples, _ in drawn]
    worth, metric = (sum(parts)[BLOCK] for parts in zip(*needs, strict=True))
    return blocks, lessons, worth, metric, unseen, through


def divergences(data, split, name):
    blocks, lessons, worth, metric, unseen, through = prepared(data, split)
    branch = None
    if name in DESIGNS:
        torch.manual_seed(0)
        key_size, options, _ = DESIGNS[name]
        best = worth.abs().topk(HEADS).indices
        sizes = [key_size * (head in best) for head in range(len(worth))]
        branch = HeadBranch(BLOCK, head_settings(blocks.shape, {BLOCK: sizes}, WINDOW, options))
    with writes_disabled(branch) if name == "no writes" else nullcontext():
        if branch is not None:
            fit_block(branch, lessons, metric, STEPS, seed=0)
        totals = dict.fromkeys(KINDS, 0.0)
        for kind, texts in unseen.items():
            for x, target in texts:
                with torch.no_grad():
                    hidden = through(blocks.run(BLOCK, x, WINDOW, branch), range(BLOCK + 1, len(blocks)))
                totals[kind] += blocks.pull_toward(hidden.requires_grad_(), target, WINDOW) / len(texts)
    return totals


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    split = "valid" if arguments.validation else "test"
    results = {
        name: kept(arguments.out / split, name, partial(divergences, arguments.data, split, name))
        for name in ("window", *DESIGNS)
    }
    print("The window's divergence:", results["window"])
    rows = [
        [name, numbers, *(f"{1 - results[name][kind] / results['window'][kind]:.1%}" for kind in KINDS)]
        for name, (_, _, numbers) in DESIGNS.items()
    ]
    print_table(["memory", "numbers a head", *KINDS], rows)
