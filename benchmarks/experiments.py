"""What the long experiments share: their data, and runs of `fastweights` that are skipped once done.

DATA is a folder that holds `gutenberg/`, and `babi/`, `lambada/` and `piqa/` where they are needed.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

TRAINING_BOOKS = ("american_adventures", "moby_dick", "pride_and_prejudice", "war_and_peace")
# Settings are tuned on the validation book, and every published figure is from the test book.
VALIDATION_BOOK, TEST_BOOK = "log_school_house", "katrine"
_BOOK_NUMBERS = dict(
    zip((*TRAINING_BOOKS, VALIDATION_BOOK, TEST_BOOK), (18304, 2701, 1342, 2600, 14881, 14263), strict=True)
)
# The licence before and after a book is the same in all of them, so it would leak into the held-out one.
BODY = re.compile(r"^\*\*\* ?START OF .*?\*\*\*$(.*?)^\*\*\* ?END OF", re.DOTALL | re.MULTILINE)


def needed(file: Path, source: str) -> Path:
    if not file.exists():
        sys.exit(f"error: {file} is missing; a public copy is at {source}")
    return file


def novels_archive(data: Path) -> Path:
    """Novels in the folders `train`, `valid` and `test`, which share no author."""
    return needed(
        data / "novels/novels.tar.xz", "https://github.com/computationalstylistics/100_english_novels"
    )


def copy_books(data: Path, folder: Path) -> dict[str, Path]:
    """Each book's file in `folder`, without Project Gutenberg's licence."""
    copies = {name: folder / f"{name}.txt" for name in _BOOK_NUMBERS}
    for name, copy in copies.items():
        if copy.exists():
            continue
        book = needed(
            data / "gutenberg" / copy.name, f"https://www.gutenberg.org/ebooks/{_BOOK_NUMBERS[name]}"
        )
        if not (body := BODY.search(book.read_text("utf-8"))):
            sys.exit(f"error: {book} lacks Project Gutenberg's START and END lines; use it as published")
        folder.mkdir(parents=True, exist_ok=True)
        (draft := folder / f".{name}").write_text(body[1].strip() + "\n", "utf-8")
        draft.replace(copy)
    return copies


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data", type=Path, metavar="DATA")
    options.add_argument("--out", type=Path, required=True)
    options.add_argument("--validation", action="store_true", help="score the validation book")
    return options


def settings(**values: object) -> str:
    """The `--set` options of `fastweights train` for these fields of a model's config."""
    return " ".join(f"--set {name}={value}" for name, value in values.items())


def fastweights(*arguments: object) -> int:
    """Runs the command, and returns its peak memory in MB (on Linux)."""
    command = list(map(str, arguments))
    print("fastweights", shlex.join(command), file=sys.stderr, flush=True)
    with subprocess.Popen([sys.executable, "-m", "fastweights", *command]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    return usage.ru_maxrss // 1024


class Experiments:
    """Runs under one folder. Call a script again to resume it, or to print its table."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.out, self.validating = arguments.out, arguments.validation
        self.books = copy_books(arguments.data, self.out / "books")
        self.scored_book = self.books[VALIDATION_BOOK if self.validating else TEST_BOOK]

    def train(self, name: str, options: str, books: tuple[str, ...] = TRAINING_BOOKS) -> dict:
        """The run's metrics, with its `seconds` if it was never interrupted."""
        run, texts = self.out / name, [self.books[book] for book in books]
        start, fresh = time.perf_counter(), not run.exists()
        # A finished run returns at once, or refuses options that have changed.
        held_out = self.books[VALIDATION_BOOK]
        fastweights("train", *texts, "--held-out", held_out, "--out", run, "--resume", *shlex.split(options))
        if fresh:
            (run / "seconds.txt").write_text(f"{time.perf_counter() - start:.0f}")
        seconds = int((run / "seconds.txt").read_text()) if (run / "seconds.txt").exists() else None
        return json.loads((run / "metrics.json").read_bytes()) | {"seconds": seconds}

    def evaluate(self, name: str, task: str, options: str = "", label: str = "eval") -> dict:
        """The results of `fastweights eval TASK` on the scored book. `label` tells a run's calls apart."""
        out = self.out / name / f"{label}-{self.scored_book.stem}"
        if not (file := out / f"{task}.json").exists():
            book = [self.scored_book] if task == "perplexity" else ["--haystack", self.scored_book]
            seed = [] if task == "perplexity" else ["--seed", int(self.validating)]
            peak = fastweights(
                "eval", task, self.out / name, *book, *seed, "--out", out, *shlex.split(options)
            )
            print(f"Peak memory: {peak} MB")
        return json.loads(file.read_bytes())


def print_table(header: list[str], rows: list[list[object]]) -> None:
    """Prints a Markdown table, to paste into docs/results.md."""
    print(
        "", *(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)), sep="\n"
    )


def correct(score: dict) -> str:
    """One of the `scores` in `needle.json` or `babilong.json`, as in "97/100"."""
    return f"{score['answered'].count('1')}/{score['samples']}"
