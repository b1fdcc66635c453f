"""Held-out bits per byte on Project Gutenberg books, for Titans, Hope and controls trained alike.

    python benchmarks/real_text.py BOOKS --held-out katrine.txt --out runs/books

Other options, such as --steps, go to `fastweights train`. Run it again to resume.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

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
    "hope": "--model hope",
    "hope-without-writes": "--model hope --set memory_writes=false",
    "hope-without-self-modification": "--model hope --set self_modifying=false",
    "hope-without-continuum": "--model hope --set continuum_periods=[]",
    "hope-one-level": "--model hope --set continuum_periods=[64]",
    "hope-two-levels": "--model hope --set continuum_periods=[64,128]",
    "hope-attention": "--model hope --variant attention",
}
# The licence before and after a book is the same in all of them, so it would leak into the held-out one.
BODY = re.compile(r"^\*\*\* ?START OF .*?\*\*\*$(.*?)^\*\*\* ?END OF", re.DOTALL | re.MULTILINE)


def copy_bodies(books: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for book in books.glob("*.txt"):
        if body := BODY.search(book.read_text("utf-8")):
            (folder / book.name).write_text(body[1].strip() + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("books", type=Path, help="a folder of Project Gutenberg text files")
    parser.add_argument("--held-out", required=True, help="the file name of the book to score")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--seeds", nargs="+", default=["0"])
    arguments, options = parser.parse_known_args()
    text = arguments.out / "books"
    copy_bodies(arguments.books, text)

    def train(name: str, seed: str) -> dict:
        run = arguments.out / f"{name}-{seed}"
        if not (run / "metrics.json").exists():
            command = ["train", text, "--held-out", text / arguments.held_out, "--out", run, "--resume"]
            command += ["--seed", seed, *MODELS[name].split(), *options]
            subprocess.run([sys.executable, "-m", "fastweights", *command], check=True)
        return json.loads((run / "metrics.json").read_bytes())

    rows = [f"{'model':32}{'parameters':>12}{'tokens':>12}{'bits/byte':>11}{'spread':>8}{'writes off':>12}"]
    for name in arguments.models:
        runs = [train(name, seed) for seed in arguments.seeds]
        bits, off = ([run[key] for run in runs] for key in ("bits_per_byte", "bits_per_byte_without_writes"))
        rows.append(
            f"{name:32}{runs[0]['parameters']:12,}{runs[0]['training_tokens']:12,}{fmean(bits):11.4f}"
            f"{max(bits) - min(bits):8.4f}{'' if None in off else f'{fmean(off):12.4f}'}"
        )
    print("", *rows, sep="\n")


if __name__ == "__main__":
    main()
