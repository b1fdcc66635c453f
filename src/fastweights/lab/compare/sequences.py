"""Tasks that are learned one after another: domains of text, or classes that come a few at a time.

Every task is scored before the training and after each task. `measures` sums up that matrix.
"""

import hashlib
import json
import math
import re
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from safetensors.numpy import load_file, save
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastweights.common.checks import check_sizes
from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.integrity import UNREADABLE
from fastweights.common.terminal import progress_bars
from fastweights.lab.compare.labelled import read_labelled
from fastweights.lab.compare.methods import joined
from fastweights.lab.compare.settings import CLASSES, DOMAINS, PARTS, Entry, Part, Training
from fastweights.lab.compare.tasks import (
    ACCURACY,
    BITS_PER_BYTE,
    READING,
    SEPARATOR,
    TEXT_LENGTH,
    TextLevel,
    predictions,
    read_parts,
    refuse_unknown,
    take,
)
from fastweights.lab.samples.corpus import MAX_UNKNOWN_SHARE, encode_all
from fastweights.lab.samples.probes import Samples
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder

Matrix = list[list[float | None]]
FINAL, LEARNING, FORGETTING, TRANSFER = "final", "learning", "forgetting", "forward transfer"

_PIECE = re.compile(r".{1,65536}[^\n]{0,65536}\n?", re.DOTALL)  # It ends with a line where it can.
_EMBEDDED_AT_ONCE = 2048


class Course:
    """A sequence as one trial meets it. A list of `tasks` holds their places, and `met` counts them."""

    rows: int  # in a batch

    def draw(self, tasks: list[int], rng: Generator, rows: int) -> Samples:
        raise NotImplementedError

    def predict(self, met: int, model: Any, samples: Samples) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def scores(self, met: int, model: Any, part: Part) -> list[float | None]:
        raise NotImplementedError

    def weights(self, part: Part) -> list[int] | None:
        """How much each task counts in the final score. None is alike."""
        return None


class Sequence:
    """`names` and `steps` have an entry for each task. `identity` is all that a result depends on.

    If it `refits`, the test scores are from a second training, on the validation examples too.
    """

    names: list[str]
    steps: list[int]
    training: Training
    metric: str
    levels: tuple[str, ...]
    refits = False

    @property
    def identity(self) -> dict[str, Any]:
        raise NotImplementedError

    def course(self, tokenizer: PreTrainedTokenizerBase | None, seed: int, refit: bool) -> Course:
        raise NotImplementedError

    def measures(self, matrix: Matrix, weights: list[int] | None) -> dict[str, float | None]:
        """`matrix[i][j]` is the score on task j after i tasks. Joint training has the first and last rows.

        Forgetting is positive if a task got worse, and forward transfer if it got better.
        """
        r: Any = matrix
        found, sign = {FINAL: fmean(r[-1], weights)}, 1 if self.metric == ACCURACY else -1
        if len(matrix) > 2:
            tasks = range(len(self.steps))
            found[LEARNING] = fmean(r[j + 1][j] for j in tasks if self.steps[j])
            found[FORGETTING] = fmean(sign * (r[j + 1][j] - r[-1][j]) for j in tasks[:-1])
            if TRANSFER in self.levels and (later := [j for j in tasks if any(self.steps[:j])]):
                found[TRANSFER] = fmean(sign * (r[j][j] - r[0][j]) for j in later)
        return {level: found.get(level) for level in self.levels}

    def _take_training(self, settings: dict[str, Any], training: Training) -> None:
        steps = settings.pop("steps", training.steps)
        self.steps = list(steps) if isinstance(steps, tuple) else [steps] * len(self.names)
        if len(self.steps) != len(self.names):
            raise InputError(f"it has {len(self.names)} tasks; give steps= one number, or one for each")
        for count in self.steps:
            check_sizes(0, steps=count)
        self.training = replace(training, **take(settings, *asdict(training)), steps=sum(self.steps))


class Domains(Sequence):
    """Language modelling on one text after another, in the order given."""

    metric, levels, vocab_size = BITS_PER_BYTE, (FINAL, LEARNING, FORGETTING, TRANSFER), SEPARATOR + 1

    def __init__(self, settings: dict[str, Any], training: Training, out: Path) -> None:
        paths = take(settings, "files", "validation", "test")
        self.names = list(paths.get("files", ()))
        if len(self.names) < 2 or any(len(each) != len(self.names) for each in paths.values()):
            raise InputError(
                "it needs two domains or more; give files=PATH,PATH, and as many in any validation= and test="
            )
        self._take_training(settings, training)
        refuse_unknown(settings, [*READING, "length"])
        self.length = settings.pop("length", TEXT_LENGTH)
        self.texts = [
            read_parts(out, **dict(zip(paths, own, strict=True)), **settings)
            for own in zip(*paths.values(), strict=True)
        ]
        self._courses: dict[PreTrainedTokenizerBase | None, Course] = {}
        self.course(None)

    @cached_property
    def identity(self) -> dict[str, Any]:
        texts = [{part: _checksum(text.data) for part, text in parts.items()} for parts in self.texts]
        settings = {"length": self.length, "steps": self.steps}
        return {"kind": DOMAINS, "training": asdict(self.training), "settings": settings, "text": texts}

    def course(self, tokenizer: PreTrainedTokenizerBase | None, seed: int = 0, refit: bool = False) -> Course:
        if tokenizer not in self._courses:
            self._courses[tokenizer] = _TextCourse(self, tokenizer)
        return self._courses[tokenizer]


class _TextCourse(Course):
    """The text is cut into its parts as bytes, so that models with any tokenizer meet the same parts."""

    def __init__(self, domains: Domains, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.training, self.levels, self.tokens_a_byte = domains.training, [], []
        separator = SEPARATOR if tokenizer is None else tokenizer.eos_token_id
        for name, texts in zip(domains.names, domains.texts, strict=True):
            try:
                ids = texts if tokenizer is None else {x: _tokenized(texts[x], tokenizer) for x in PARTS}
                self.levels.append(TextLevel(ids, domains.length, separator))
            except InputError as error:
                raise InputError(f"in {name}, {error}") from None
            self.tokens_a_byte.append(
                {x: float((ids[x] != separator).sum() / (texts[x] != SEPARATOR).sum()) for x in PARTS}
            )
        self.rows = self.levels[0].rows(self.training.batch_tokens)

    def draw(self, tasks: list[int], rng: Generator, rows: int) -> Samples:
        counts = rng.multinomial(rows, [1 / len(tasks)] * len(tasks))
        return joined([self.levels[x].draw(rng, n, "train") for x, n in zip(tasks, counts, strict=True)])

    def predict(self, met: int, model: Any, samples: Samples) -> tuple[Tensor, Tensor]:
        return predictions(model, *samples)

    def scores(self, met: int, model: Any, part: Part) -> list[float | None]:
        pairs = zip(self.levels, self.tokens_a_byte, strict=True)
        return [level.score(model, part, self.training)[1] * scale[part] for level, scale in pairs]


def _tokenized(text: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """From the byte tokenizer's ids to those of `tokenizer`."""
    documents = np.split(text, np.flatnonzero(text == SEPARATOR))
    parts = []
    for document in filter(len, documents):
        pieces = _PIECE.findall(
            document[document != SEPARATOR].astype(np.uint8).tobytes().decode(errors="ignore")
        )
        parts.append(np.array([tokenizer.eos_token_id] * int(document[0] == SEPARATOR), np.int32))
        for start in range(0, len(pieces), 16):
            parts += [np.array(row, np.int32) for row in encode_all(tokenizer, pieces[start : start + 16])]
    ids = np.concatenate(parts)
    if (
        tokenizer.unk_token_id != tokenizer.eos_token_id
        and np.mean(ids == tokenizer.unk_token_id) > MAX_UNKNOWN_SHARE
    ):
        raise InputError("the model's tokenizer cannot spell the text; choose another model")
    return ids


class Classes(Sequence):
    """Texts to classify, as a frozen encoder's vectors. A task brings new classes, in an order for each seed.

    A model is never told the task, so it chooses among all the classes that it has met.
    """

    metric, levels = ACCURACY, (FINAL, LEARNING, FORGETTING)

    def __init__(self, settings: dict[str, Any], training: Training, out: Path) -> None:
        reading = ("files", "validation", "test", "encoding", "text_key", "label_key")
        refuse_unknown(settings, [*reading, "encoder", "tasks", "batch_size", *asdict(training)])
        count, self.rows = settings.pop("tasks", 10), settings.pop("batch_size", 32)
        check_sizes(2, tasks=count)
        check_sizes(batch_size=self.rows)
        self.examples, self.refits = read_labelled(**take(settings, *reading))
        self.labels = sorted({label for _, label in self.examples["train"]})
        if len(self.labels) < count:
            raise InputError(f"there are {len(self.labels)} labels for {count} tasks; lower tasks=")
        if unused := take(settings, "batch_tokens", "scored_tokens"):
            raise InputError(f"it has no use for {next(iter(unused))}; give batch_size=")
        self.names, self.out = [str(number + 1) for number in range(count)], out
        self._take_training(settings, training)
        if not all(self.steps):
            raise InputError("a task has no steps; give each 1 or more")
        self.encoders = [Embedder.of(name) for name in settings.get("encoder", [DEFAULT_EMBEDDER])]
        self.size = sum(len(encoder.identity["probe"]) for encoder in self.encoders)

    @cached_property
    def vectors(self) -> dict[Part, np.ndarray]:
        """Of unit length. Several encoders' vectors stand side by side."""
        texts = sorted({text for examples in self.examples.values() for text, _ in examples})
        vectors = np.hstack([_embedded(texts, x, self.out) for x in self.encoders]) / math.sqrt(
            len(self.encoders)
        )
        rows = {text: row for row, text in enumerate(texts)}
        return {part: vectors[[rows[text] for text, _ in own]] for part, own in self.examples.items()}

    @cached_property
    def identity(self) -> dict[str, Any]:
        training = {name: x for name, x in asdict(self.training).items() if not name.endswith("_tokens")}
        settings = {"steps": self.steps, "batch_size": self.rows, "refits": self.refits}
        texts = {
            x: _checksum(self.vectors[x].tobytes() + json.dumps(self.examples[x]).encode()) for x in PARTS
        }
        return {"kind": CLASSES, "training": training, "settings": settings, "text": texts}

    def course(self, tokenizer: PreTrainedTokenizerBase | None, seed: int, refit: bool) -> Course:
        return _ClassCourse(self, seed, refit)


class _ClassCourse(Course):
    """Classes are numbered in the order in which they come, so those that have been met are the first."""

    def __init__(self, classes: Classes, seed: int, refit: bool) -> None:
        order = np.random.default_rng(seed).permutation(len(classes.labels))
        numbers = dict(zip(classes.labels, order, strict=True))
        self.rows = classes.rows
        self.ends = np.cumsum([0, *map(len, np.array_split(order, len(classes.names)))])
        parts = {
            x: (classes.vectors[x], np.array([numbers[y] for _, y in classes.examples[x]])) for x in PARTS
        }
        if refit:
            parts["train"] = joined([parts["train"], parts["validation"]])
        self.parts = {part: (x[np.argsort(y, kind="stable")], np.sort(y)) for part, (x, y) in parts.items()}
        self.starts = {part: np.searchsorted(labels, self.ends) for part, (_, labels) in self.parts.items()}

    def draw(self, tasks: list[int], rng: Generator, rows: int) -> Samples:
        """No example comes twice, so there may be fewer than `rows`."""
        start, end = self.starts["train"][[tasks[0], tasks[-1] + 1]]
        chosen = start + rng.choice(end - start, min(rows, end - start), replace=False)
        return self.parts["train"][0][chosen], self.parts["train"][1][chosen]

    def predict(self, met: int, model: nn.Module, samples: Samples) -> tuple[Tensor, Tensor]:
        device = next(model.buffers()).device
        vectors, labels = (torch.from_numpy(x).to(device) for x in samples)
        return model(vectors)[:, : self.ends[met]], labels

    @torch.no_grad()
    def scores(self, met: int, model: nn.Module, part: Part) -> list[float | None]:
        found: list[float | None] = [None] * (len(self.ends) - 1)
        vectors, labels = (np.split(x, self.starts[part][1:-1]) for x in self.parts[part])
        for task in range(met):
            logits, targets = self.predict(met, model, (vectors[task], labels[task]))
            right = (logits.argmax(1) == targets).sum().item()
            found[task] = right / len(targets) if logits.isfinite().all() else math.nan
        return found

    def weights(self, part: Part) -> list[int]:
        return np.diff(self.starts[part]).tolist()


def _embedded(texts: list[str], encoder: Embedder, out: Path) -> np.ndarray:
    """The vectors are kept in `out`, with that of one fixed sentence, which shows if the encoder changes."""
    file = out / "vectors" / f"{_checksum(json.dumps([encoder.name, texts]).encode())[:24]}.safetensors"
    probe = np.array(encoder.identity["probe"], np.float32)
    try:
        if np.allclose((stored := load_file(file))["probe"], probe, atol=1e-4):
            return stored["vectors"]
    except UNREADABLE:
        pass
    with progress_bars(transient=True) as bars:
        starts = bars.track(range(0, len(texts), _EMBEDDED_AT_ONCE), description="Embedding")
        vectors = np.vstack([encoder(texts[start : start + _EMBEDDED_AT_ONCE]) for start in starts])
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, save({"vectors": vectors, "probe": probe}))
    return vectors


def _checksum(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def make_sequence(entry: Entry, training: Training, out: Path) -> Sequence:
    """Reads the text. That of classes is embedded only when it is needed, so all checks come first."""
    return (Domains if entry.kind == DOMAINS else Classes)(dict(entry.settings), training, out)
