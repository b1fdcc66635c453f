"""Tasks that are learned one after another: domains of text, or classes that come a few at a time.

A sequence's `course` is how one trial meets it. That can `draw` samples of some tasks, given by their places.
Once so many tasks are `met`, it can `predict` samples, and give the `scores` of every task.
"""

import json
import math
import re
from contextlib import suppress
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

from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.integrity import UNREADABLE
from fastweights.common.terminal import progress_bars
from fastweights.lab.compare import tasks
from fastweights.lab.compare.labelled import read_labelled
from fastweights.lab.compare.methods import joined
from fastweights.lab.compare.settings import CLASSES, DOMAINS, PARTS, Entry, Part, Training
from fastweights.lab.compare.tasks import ACCURACY, BITS_PER_BYTE, SEPARATOR, checksum, refuse_unknown, take
from fastweights.lab.samples.corpus import MAX_UNKNOWN_SHARE, encode_all
from fastweights.lab.samples.probes import Samples, at_least
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder

FINAL, LEARNING, FORGETTING, TRANSFER = "final", "learning", "forgetting", "forward transfer"
_PIECE = re.compile(r".{1,65536}[^\n]{0,65536}\n?", re.DOTALL)  # It ends with a line where it can.
_EMBEDDED_AT_ONCE = 2048


class _InTurn:
    """`names` and `steps` have an entry for each task."""

    metric: str
    levels: tuple[str, ...]
    refits = False  # whether the test scores are from a second training, on the validation examples too

    def __init__(self, names: list[str], settings: dict[str, Any], training: Training) -> None:
        steps = settings.pop("steps", training.steps)
        self.names, self.steps = names, list(steps) if isinstance(steps, tuple) else [steps] * len(names)
        if len(self.steps) != len(names):
            raise InputError(f"it has {len(names)} tasks; give steps= one number, or one for each")
        for count in self.steps:
            at_least(int(self.metric == ACCURACY), steps=count)  # A trained model may know a domain already.
        self.training = replace(training, **take(settings, *asdict(training)), steps=sum(self.steps))

    def measures(self, r: Any, weights: list[int] | None) -> dict[str, float | None]:
        """`r[i][j]` is the score on task j after i tasks. Joint training has only the first and last rows.

        Forgetting is positive if a task got worse, and forward transfer if it got better.
        """
        found, sign = {FINAL: fmean(r[-1], weights)}, 1 if self.metric == ACCURACY else -1
        if len(r) > 2:
            places = range(len(self.steps))
            found[LEARNING] = fmean(r[j + 1][j] for j in places if self.steps[j])
            found[FORGETTING] = fmean(sign * (r[j + 1][j] - r[-1][j]) for j in places[:-1])
            if TRANSFER in self.levels and (later := [j for j in places if any(self.steps[:j])]):
                found[TRANSFER] = fmean(sign * (r[j][j] - r[0][j]) for j in later)
        return {level: found.get(level) for level in self.levels}


class Domains(_InTurn):
    """Language modelling on one text after another, in the order given."""

    metric, levels, vocab_size = BITS_PER_BYTE, (FINAL, LEARNING, FORGETTING, TRANSFER), SEPARATOR + 1

    def __init__(self, entry: Entry, training: Training, out: Path) -> None:
        paths = take(settings := dict(entry.settings), "files", "validation", "test")
        if len(names := paths.get("files", ())) < 2 or any(len(x) != len(names) for x in paths.values()):
            remedy = "give files=PATH,PATH, and as many in any validation= and test="
            raise InputError(f"it needs two domains or more; {remedy}")
        super().__init__(list(names), settings, training)
        refuse_unknown(settings, *tasks.READING, "length")
        self.length = settings.pop("length", tasks.TEXT_LENGTH)
        domains = (dict(zip(paths, own, strict=True)) for own in zip(*paths.values(), strict=True))
        self.texts = [tasks.read_parts(out, **own, **settings) for own in domains]
        self.identity = {
            "kind": DOMAINS,
            "training": asdict(self.training),
            "settings": {"length": self.length, "steps": self.steps},
            "text": [{part: checksum(text) for part, text in parts.items()} for parts in self.texts],
        }
        self._courses: dict[Any, _TextCourse] = {None: _TextCourse(self, None)}

    def course(self, tokenizer: PreTrainedTokenizerBase | None, *_: object) -> "_TextCourse":
        if tokenizer not in self._courses:
            self._courses[tokenizer] = _TextCourse(self, tokenizer)
        return self._courses[tokenizer]


class _TextCourse:
    """The text is cut into its parts as bytes, so that models with any tokenizer meet the same parts."""

    def __init__(self, domains: Domains, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.training, self.levels, self.tokens_a_byte = domains.training, [], []
        separator = SEPARATOR if tokenizer is None else tokenizer.eos_token_id
        for name, texts in zip(domains.names, domains.texts, strict=True):
            try:
                ids = texts if tokenizer is None else {x: _tokenized(texts[x], tokenizer) for x in PARTS}
                self.levels.append(tasks.TextLevel(ids, domains.length, separator))
            except InputError as error:
                raise InputError(f"in {name}, {error}") from None
            ratios = {x: float((ids[x] != separator).sum() / (texts[x] != SEPARATOR).sum()) for x in PARTS}
            self.tokens_a_byte.append(ratios)
        self.rows, self.weights = self.levels[0].rows(self.training.batch_tokens), dict.fromkeys(PARTS)

    def draw(self, places: list[int], rng: Generator, rows: int) -> Samples:
        counts = rng.multinomial(rows, [1 / len(places)] * len(places))
        return joined([self.levels[x].draw(rng, n, "train") for x, n in zip(places, counts, strict=True)])

    def predict(self, met: int, model: nn.Module, samples: Samples) -> tuple[Tensor, Tensor]:
        return tasks.predictions(model, *samples)

    def scores(self, met: int, model: nn.Module, part: Part) -> list[float | None]:
        pairs = zip(self.levels, self.tokens_a_byte, strict=True)
        return [level.score(model, part, self.training)[1] * scale[part] for level, scale in pairs]


def _tokenized(text: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """From the byte tokenizer's ids to those of `tokenizer`."""
    parts, unknown = [], tokenizer.unk_token_id
    for document in filter(len, np.split(text, np.flatnonzero(text == SEPARATOR))):
        parts.append(np.array([tokenizer.eos_token_id] * int(document[0] == SEPARATOR), np.int32))
        data = document[document != SEPARATOR].astype(np.uint8).tobytes()
        pieces = _PIECE.findall(data.decode(errors="ignore"))
        for start in range(0, len(pieces), 16):
            parts += [np.array(row, np.int32) for row in encode_all(tokenizer, pieces[start : start + 16])]
    ids = np.concatenate(parts)
    if unknown != tokenizer.eos_token_id and np.mean(ids == unknown) > MAX_UNKNOWN_SHARE:
        raise InputError("the model's tokenizer cannot spell the text; choose another model")
    return ids


class Classes(_InTurn):
    """Texts to classify, as a frozen encoder's vectors. A task brings new classes, in an order for each seed.

    A model is never told the task, so it chooses among all the classes that it has met.
    """

    metric, levels = ACCURACY, (FINAL, LEARNING, FORGETTING)

    def __init__(self, entry: Entry, training: Training, out: Path) -> None:
        settings, self.out = dict(entry.settings), out
        reading = ("files", "validation", "test", "encoding", "text_key", "label_key")
        refuse_unknown(settings, *reading, "encoder", "tasks", "batch_size", *asdict(training))
        if unused := take(settings, "batch_tokens", "scored_tokens"):
            raise InputError(f"it has no use for {next(iter(unused))}; give batch_size=")
        at_least(2, tasks=(count := settings.get("tasks", 10)))
        at_least(1, batch_size=(rows := settings.get("batch_size", 32)))
        self.examples, self.refits = read_labelled(**take(settings, *reading))
        self.labels, self.rows = sorted({label for _, label in self.examples["train"]}), rows
        if len(self.labels) < count:
            raise InputError(f"there are {len(self.labels)} labels for {count} tasks; lower tasks=")
        super().__init__([str(number + 1) for number in range(count)], settings, training)
        self.encoders = [Embedder.of(name) for name in settings.get("encoder", [DEFAULT_EMBEDDER])]
        self.size = sum(len(encoder.identity["probe"]) for encoder in self.encoders)

    @cached_property
    def vectors(self) -> dict[Part, np.ndarray]:
        """Of unit length, with several encoders' side by side. They are made late, after all checks."""
        texts = sorted({text for examples in self.examples.values() for text, _ in examples})
        vectors = np.hstack([_embedded(texts, encoder, self.out) for encoder in self.encoders])
        vectors, rows = vectors / math.sqrt(len(self.encoders)), {text: row for row, text in enumerate(texts)}
        return {part: vectors[[rows[text] for text, _ in own]] for part, own in self.examples.items()}

    @cached_property
    def identity(self) -> dict[str, Any]:
        training = {name: x for name, x in asdict(self.training).items() if not name.endswith("_tokens")}
        settings = {"steps": self.steps, "batch_size": self.rows, "refits": self.refits}
        sums = {x: checksum(self.vectors[x].tobytes() + json.dumps(self.examples[x]).encode()) for x in PARTS}
        return {"kind": CLASSES, "training": training, "settings": settings, "text": sums}

    def course(self, _: object, seed: int, refit: bool, device: torch.device) -> "_ClassCourse":
        return _ClassCourse(self, seed, refit, device)


class _ClassCourse:
    """Classes are numbered in the order in which they come, so those that have been met are the first."""

    def __init__(self, classes: Classes, seed: int, refit: bool, device: torch.device) -> None:
        order = np.random.default_rng(seed).permutation(len(classes.labels))
        self.rows, self.device, place = classes.rows, device, dict(zip(classes.labels, order, strict=True))
        self.ends = np.cumsum([0, *map(len, np.array_split(order, len(classes.names)))])
        parts = {x: (classes.vectors[x], np.array([place[y] for _, y in classes.examples[x]])) for x in PARTS}
        if refit:
            parts["train"] = joined([parts["train"], parts["validation"]])
        self.parts = {part: (x[np.argsort(y, kind="stable")], np.sort(y)) for part, (x, y) in parts.items()}
        self.starts = {part: np.searchsorted(labels, self.ends) for part, (_, labels) in self.parts.items()}
        # In the final score, each task counts by its examples.
        self.weights = {part: np.diff(starts).tolist() for part, starts in self.starts.items()}

    def draw(self, places: list[int], rng: Generator, rows: int) -> Samples:
        """No example comes twice, so there may be fewer than `rows`."""
        start, end = self.starts["train"][[places[0], places[-1] + 1]]
        chosen = start + rng.choice(end - start, min(rows, end - start), replace=False)
        return self.parts["train"][0][chosen], self.parts["train"][1][chosen]

    def predict(self, met: int, model: nn.Module, samples: Samples) -> tuple[Tensor, Tensor]:
        vectors, labels = (torch.from_numpy(x).to(self.device) for x in samples)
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


def _embedded(texts: list[str], encoder: Embedder, out: Path) -> np.ndarray:
    """The vectors are kept in `out`, with that of one fixed sentence, which shows if the encoder changes."""
    file = out / "vectors" / f"{checksum(json.dumps([encoder.name, texts]).encode())[:24]}.safetensors"
    probe = np.array(encoder.identity["probe"], np.float32)
    with suppress(*UNREADABLE):
        if np.allclose((stored := load_file(file))["probe"], probe, atol=1e-4):
            return stored["vectors"]
    with progress_bars(transient=True) as bars:
        starts = bars.track(range(0, len(texts), _EMBEDDED_AT_ONCE), description="Embedding")
        vectors = np.vstack([encoder(texts[start : start + _EMBEDDED_AT_ONCE]) for start in starts])
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, save({"vectors": vectors, "probe": probe}))
    return vectors


Sequence = Domains | Classes
