"""Held-out bits per byte on Project Gutenberg books, for Titans, Hope and controls trained alike.

    python benchmarks/real_text.py DATA --out runs/books

Other options, such as --steps, go to `fastweights train`. Run it again to resume.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from experiments import TEST_BOOK, copy_books, fastweights, print_table

PAPERS_HOPE = "--model hope --set continuum_gated=false"
MODELS = {
    "mag": "--variant mag",
    "window": "--variant window",
    # It has the memory's convolutions and gates, so it shows what the writes alone are worth.
    "mag-without-writes": "--variant mag --set memory_writes=false",
    "mag-minibatch": "--variant mag --set memory_rule=minibatch",
    "mac": "--variant mac",
    "mal": "--variant mal",
    "lmm": "--variant lmm",
    "full": "--variant full",
    "hope-gated": "--model hope",
    "hope": PAPERS_HOPE,
    "hope-without-writes": f"{PAPERS_HOPE} --set memory_writes=false",
    "hope-without-self-modification": f"{PAPERS_HOPE} --set self_modifying=false",
    "hope-without-continuum": "--model hope --set continuum_periods=[]",
    "hope-one-level": f"{PAPERS_HOPE} --set continuum_periods=[64]",
    "hope-two-levels": f"{PAPERS_HOPE} --set continuum_periods=[64,128]",
    "hope-attention": "--model hope --variant attention",
    # The paper's ablation, which is of the memory alone.
    "lmm-linear": "--variant lmm --set memory_depth=1",
    "lmm-without-momentum": "--variant lmm --set memory_momentum=false",
    "lmm-without-decay": "--variant lmm --set memory_decay=false",
    "lmm-without-convolution": "--variant lmm --set convolution_size=0",
    "lmm-without-persistent-memory": "--variant lmm --set persistent_tokens=0",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--seeds", nargs="+", default=["0"])
    arguments, options = parser.parse_known_args()
    text = arguments.out / "books"
    held_out = copy_books(arguments.data, text)[TEST_BOOK]

    def train(name: str, seed: str) -> dict:
        run = arguments.out / f"{name}-{seed}"
        if not (run / "metrics.json").exists():
            command = ["train", text, "--held-out", held_out, "--out", run, "--resume"]
            fastweights(*command, "--seed", seed, *MODELS[name].split(), *options)
        return json.loads((run / "metrics.json").read_bytes())

    rows = []
    for name in arguments.models:
        runs = [train(name, seed) for seed in arguments.seeds]
        bits, off = ([run[key] for run in runs] for key in ("bits_per_byte", "bits_per_byte_without_writes"))
        sizes = f"{runs[0]['parameters']:,}", f"{runs[0]['training_tokens']:,}"
        without_writes = "" if None in off else f"{fmean(off):.4f}"
        rows.append([name, *sizes, f"{fmean(bits):.4f}", f"{max(bits) - min(bits):.4f}", without_writes])
    print_table(["model", "parameters", "tokens", "bits/byte", "spread", "writes off"], rows)


if __name__ == "__main__":
    main()
