"""Whether `recall` finds the evidence in a folder of real documents, beside plain searches.

    python benchmarks/document_search.py DATA --out runs/documents

The 184 questions in `questions/` are model-written. The 82 of test.txt are scored, or with --validation the
102 of tuning.txt, which are on other files. A line "# NAME = SOURCE" names a file, from the PEPs in DATA or
from Debian 12's /usr/share; pandoc makes the Word files. Each line under it is a question, and after each |
a quotation. The sources hold the evidence if those from that file have every quotation, by their letters
and digits.

XQuAD's 32 articles are a second folder. The questions on the last 20 are scored, or with --validation those
on the first 12. Vectors are kept in --out, so a second run takes seconds.
"""

import gzip
import json
import math
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from experiments import needed, parser, print_table

import fastweights as fw
from fastweights.data import read_document
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder
from fastweights.store.texts.terms import COMMON, terms

BUDGETS, TUNING_ARTICLES = (1000, 2500, 5000), 12
# Plain chunks overlap by a fifth, as LangChain's do.
CHUNKS = (500, 1000)
Search = Callable[[str], list[tuple[str, str]]]  # From a question to files' names and texts, best first.


@dataclass(frozen=True)
class Question:
    text: str
    file: str
    quotations: tuple[str, ...]

    def is_answered(self, sources: Iterable[tuple[str, str]]) -> bool:
        own = [letters(text) for name, text in sources if name == self.file]
        return all(any(letters(quotation) in text for text in own) for quotation in self.quotations)


def letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()


class CachedEmbedder:
    """The default embedder, run once for each text."""

    def __init__(self, file: Path) -> None:
        self._embedder, self._cache = Embedder.of(DEFAULT_EMBEDDER), sqlite3.connect(file, timeout=60)
        self._cache.execute("CREATE TABLE IF NOT EXISTS vectors (text PRIMARY KEY, vector)")

    def __call__(self, texts: list[str]) -> np.ndarray:
        if new := [text for text in texts if not self._find(text)]:
            rows = list(zip(new, map(np.ndarray.tobytes, self._embedder(new)), strict=True))
            with self._cache:
                self._cache.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
        return np.stack([np.frombuffer(self._find(text)[0], np.float32) for text in texts])

    def _find(self, text: str) -> tuple[bytes]:
        return self._cache.execute("SELECT vector FROM vectors WHERE text = ?", [text]).fetchone()


def real_files(data: Path, folder: Path, validation: bool) -> list[Question]:
    """Fills `folder`, and returns the questions on it."""
    questions = []
    listing = Path(__file__).with_name("questions") / ("tuning.txt" if validation else "test.txt")
    for line in filter(None, listing.read_text("utf-8").splitlines()):
        if line.startswith("# "):
            name, source = line[2:].split(" = ")
            if not (folder / name).exists():
                copy_file(data, source, folder / name)
        else:
            text, *quotations = line.split(" | ")
            questions.append(Question(text, name, tuple(quotations)))
    texts = [(file.name, read_document(file)) for file in folder.iterdir()]
    if lost := [question.text for question in questions if not question.is_answered(texts)]:
        print("These files lack the evidence for:", *lost, sep="\n", file=sys.stderr)
    return questions


def copy_file(data: Path, source: str, file: Path) -> None:
    if file.name.startswith("pep-"):
        with tarfile.open(needed(data / "peps/peps.tar.xz", "https://github.com/python/peps")) as archive:
            member = next(name for name in archive.getnames() if name.endswith(source))
            file.write_bytes(archive.extractfile(member).read())
        return
    original = needed(Path("/usr/share", source), "https://packages.debian.org/bookworm/")
    if file.suffix == ".docx":
        subprocess.run(["pandoc", "--from", "gfm", original, "--output", file], check=True)
    elif original.suffix == ".gz":
        file.write_bytes(gzip.decompress(original.read_bytes()))
    else:
        shutil.copy(original, file)


def xquad(data: Path, folder: Path, validation: bool) -> list[Question]:
    """The files have numbers for names, and no titles, which would give the article away."""
    source = "https://github.com/google-deepmind/xquad (the first 32 articles of xquad.en.json)"
    articles = json.loads(needed(data / "xquad/xquad_en_first32.json", source).read_bytes())["data"]
    questions = []
    for number, article in enumerate(articles):
        paragraphs, name = article["paragraphs"], f"{number:02}.txt"
        (folder / name).write_text("\n\n".join(each["context"] for each in paragraphs), "utf-8")
        if (number < TUNING_ARTICLES) == validation:
            asked = (qa for each in paragraphs for qa in each["qas"])
            questions += [Question(qa["question"], name, (qa["answers"][0]["text"],)) for qa in asked]
    return questions


def long_tables(data: Path, folder: Path, validation: bool) -> list[Question]:
    """One table of 30 rows in each format, among the real files. Each has its own towns."""
    real_files(data, folder, validation)
    towns = np.reshape(
        Path(__file__).with_name("questions").joinpath("towns.txt").read_text().split(), (3, 30)
    )
    border = "============ ===== ====== ======\n"
    formats = {
        "north.md": ("| {} | {} | {} | {} |\n", "", "|---|---|---|---|\n", ""),
        "south.csv": ("{},{},{},{}\n", "", "", ""),
        "west.rst": ("{:12} {:<5} {:<6} {}\n", border, border, border),
    }
    questions = []
    for own, (name, (line, top, rule, end)) in zip(towns, formats.items(), strict=True):
        rows = [line.format(town, 20 + n, 90 - n, 1960 + n) for n, town in enumerate(own)]
        header = line.format("Depot", "Staff", "Trucks", "Opened")
        (folder / name).write_text("".join([top, header, rule, *rows, end]), "utf-8")
        for town, row in zip(own, rows, strict=True):
            questions.append(Question(f"How many trucks does the {town} depot have?", name, (row, header)))
    return questions


SETS = {"real-files": real_files, "xquad": xquad, "long-tables": long_tables}


def prepared(name: str, data: Path, out: Path, validation: bool) -> tuple[Path, list[Question]]:
    """The folder of one of the `SETS`, and its questions."""
    (folder := out / (f"{name}-tuning" if validation else name)).mkdir(parents=True, exist_ok=True)
    return folder, SETS[name](data, folder, validation)


def synced(folder: Path, embedder: CachedEmbedder) -> fw.store.Tenant:
    memory = fw.AgentMemory(":memory:", embedder=embedder).tenant("reader")
    memory.sync(folder)
    return memory


def recalled(memory: fw.store.Tenant, question: str) -> list[tuple[str, str]]:
    return [(hit.source, hit.text) for hit in memory.recall(question, 30, strengthen=False)]


class PlainSearch:
    """Chunks of one size, by BM25 (k₁ 1.2, b 0.75, on stems), or by cosine + 0.5 · BM25 / the best BM25."""

    def __init__(self, folder: Path, size: int, embedder: CachedEmbedder) -> None:
        self._embedder = embedder
        self._chunks = [
            (file.name, chunk)
            for file in sorted(folder.iterdir())
            for chunk in chunks(read_document(file), size)
        ]
        self._vectors = embedder([text for _, text in self._chunks])
        self._counts = [Counter(terms(text)) for _, text in self._chunks]
        lengths = np.array([counts.total() for counts in self._counts])
        self._damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())

    def bm25(self, question: str) -> list[tuple[str, str]]:
        return self._best(self._words(question))

    def hybrid(self, question: str) -> list[tuple[str, str]]:
        words = self._words(question)
        return self._best(self._vectors @ self._embedder([question])[0] + 0.5 * words / (words.max() or 1))

    def _words(self, question: str) -> np.ndarray:
        scores = np.zeros(len(self._chunks))
        for term in set(terms(question)) - COMMON:
            having = np.count_nonzero(counts := np.array([each[term] for each in self._counts]))
            scores += (
                math.log(1 + (len(counts) - having + 0.5) / (having + 0.5))
                * counts
                / (counts + self._damping)
            )
        return scores

    def _best(self, scores: np.ndarray) -> list[tuple[str, str]]:
        return [self._chunks[at] for at in np.argsort(-scores, kind="stable")[:30]]


def chunks(text: str, size: int) -> Iterator[str]:
    """Runs of spaces and of a rule's marks would waste the budget, so they are shortened."""
    text = re.sub(r"([-= ])\1{2,}", r"\1", text)
    return (text[start : start + size] for start in range(0, max(1, len(text) - size // 5), size - size // 5))


def scores(search: Search, questions: list[Question]) -> np.ndarray:
    """`[questions, 1 + budgets]`: whether the right file is first, and each budget holds the evidence."""
    rows = []
    for question in questions:
        sources = search(question.text)
        ends = np.array(list(accumulate(len(text) for _, text in sources)))
        held = [question.is_answered(sources[: np.count_nonzero(ends <= budget)]) for budget in BUDGETS]
        rows.append([bool(sources) and sources[0][0] == question.file, *held])
    return np.array(rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only-recall", action="store_true", help="leave out the plain searches")
    arguments = options.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    embedder, rows = CachedEmbedder(arguments.out / "vectors.db"), []
    for name in SETS:
        folder, questions = prepared(name, arguments.data, arguments.out, arguments.validation)
        searches: dict[str, Search] = {"`recall`": partial(recalled, synced(folder, embedder))}
        for size in () if arguments.only_recall else CHUNKS:
            plain = PlainSearch(folder, size, embedder)
            searches |= {f"BM25, chunks of {size}": plain.bm25, f"Hybrid, chunks of {size}": plain.hybrid}
        for way, search in searches.items():
            counts = scores(search, questions).sum(0)
            shares = (f"{count} ({count / len(questions):.1%})" for count in counts)
            rows.append([f"{name}, {len(questions)}", way, *shares])
    print_table(["Questions", "Search", "Right file first", *(f"In {n:,} characters" for n in BUDGETS)], rows)


if __name__ == "__main__":
    main()
