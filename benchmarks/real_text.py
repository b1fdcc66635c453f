"""Held-out bits per byte on Project Gutenberg books, for Titans and for controls trained alike.

    python benchmarks/real_text.py BOOKS --held-out katrine.txt --out runs/books

Other options, such as --steps, go to `fastweights train`. Run it again to resume.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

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
    arguments, options = parser.parse_known_args()
    text = arguments.out / "books"
    copy_bodies(arguments.books, text)

    rows = [f"{'model':20}{'parameters':>12}{'tokens':>12}{'bits/byte':>11}{'writes off':>12}"]
    for name in arguments.models:
        run = arguments.out / name
        command = ["train", text, "--held-out", text / arguments.held_out, "--out", run, "--resume"]
        subprocess.run(
            [sys.executable, "-m", "fastweights", *command, *MODELS[name].split(), *options], check=True
        )
        metrics = json.loads((run / "metrics.json").read_bytes())
        off = metrics["bits_per_byte_without_writes"]
        rows.append(
            f"{name:20}{metrics['parameters']:12,}{metrics['training_tokens']:12,}"
            f"{metrics['bits_per_byte']:11.4f}{'' if off is None else f'{off:12.4f}'}"
        )
    print("", *rows, sep="\n")


if __name__ == "__main__":
    main()
