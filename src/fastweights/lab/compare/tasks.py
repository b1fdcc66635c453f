"""From a `--task` to samples. A task has one or more levels, such as MQAR's loads, and each is scored apart.

Training samples depend on the seed and the step. Those for validation and for the test depend on nothing, so
every model and seed meets the same ones.
"""

import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fastweights.common.errors import InputError
from fastweights.common.plugins import load_object, names_code
from fastweights.common.sources import code_checksums
from fastweights.data.documents import FileSplit, Texts
from fastweights.lab.compare.settings import CLASSES, DOMAINS, PARTS, Entry, Part, Training
from fastweights.lab.samples.corpus import TokenFile, write_corpus
from fastweights.lab.samples.haystack import Haystack, Role, join
from fastweights.lab.samples.probes import IGNORED, PROBES, Probe, Samples, at_least
from fastweights.lab.samples.tasks import NEEDLES, needle_task
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.lab.scoring import Scorer
from fastweights.lab.training.settings import TEXT
from fastweights.ops.losses import cross_entropies

ACCURACY, BITS_PER_BYTE = "accuracy", "bits_per_byte"
READING = ("files", "validation", "test", "glob", "encoding", "text_key")
SEPARATOR = 256  # in the byte tokenizer
TEXT_LENGTH = 256
_HELD_OUT_SHARE = 0.1
_SCORING_BATCHES = 4  # Scoring keeps no activations, so it reads this many training batches at once.


class Level:
    """Samples of about `length` ids below `vocab_size`. A subclass can `draw` them."""

    length: int
    vocab_size: int
    draw: Callable[..., Samples]
    metric = ACCURACY

    def rows(self, tokens: int) -> int:
        return max(1, tokens // self.length)

    @torch.no_grad()
    def score(self, model: Any, part: Part, training: Training) -> tuple[float, float]:
        """The mean loss of the targets in nats, and the `metric`."""
        rng = np.random.default_rng([0, 0, PARTS.index(part)])  # Training's seeds have 0 in the last place.
        samples = self.draw(rng, self.rows(training.scored_tokens), part)
        rows = self.rows(_SCORING_BATCHES * training.batch_tokens)
        nats = right = count = 0.0
        for first in range(0, len(samples[0]), rows):
            logits, targets = predictions(model, *(x[first : first + rows] for x in samples))
            nats += cross_entropies(logits, targets).sum().item()
            right += (logits.argmax(-1) == targets).sum().item()
            count += len(targets)
        return nats / count, right / count if self.metric == ACCURACY else nats / count / math.log(2)


def predictions(model: Any, ids: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """The logits `[targets, vocabulary]` where something is asked, and those targets."""
    inputs, wanted = (torch.from_numpy(x.astype(np.int64)).to(model.device) for x in (ids, targets))
    asked = wanted != IGNORED
    hidden = model.base_model(inputs, use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden[asked]), wanted[asked]


class _ProbeLevel(Level):
    def __init__(self, probe: Probe, /, **settings: Any) -> None:
        defaults = {x.name: x.default for x in list(inspect.signature(probe).parameters.values())[3:]}
        if "vocab_size" not in defaults:
            raise InputError("a probe takes (rng, rows, training, vocab_size); a needle task needs files=")
        refuse_unknown(settings, *defaults)
        self.probe, self.vocab_size = partial(probe, **settings), (defaults | settings)["vocab_size"]
        at_least(1, vocab_size=self.vocab_size)
        self.length = self.draw(np.random.default_rng(0), 2, "train")[0].shape[1]

    def draw(self, rng: Generator, rows: int, part: Part) -> Samples:
        ids, targets = map(np.asarray, self.probe(rng, rows, part == "train"))
        whole = ids.dtype.kind in "iu" and targets.dtype.kind in "iu"
        if not whole or ids.ndim != 2 or ids.shape != targets.shape or len(ids) != rows:
            raise InputError(
                f"asked for {rows} rows, the probe gave {ids.dtype} {ids.shape} and {targets.dtype} "
                f"{targets.shape}; return ids and targets as whole numbers, both [rows, time]"
            )
        asked = targets[targets != IGNORED]
        if not asked.size or any(x.min() < 0 or x.max() >= self.vocab_size for x in (ids, asked)):
            raise InputError(
                f"the probe gave no target, or a token outside 0 to {self.vocab_size - 1}; check its "
                f"vocab_size, and mark places without a target with {IGNORED}"
            )
        return ids, targets


class TextLevel(Level):
    """Windows of tokens, each read from a fresh state. Held-out ones are spread evenly, and never overlap."""

    vocab_size, metric = SEPARATOR + 1, BITS_PER_BYTE

    def __init__(self, texts: dict[Part, np.ndarray], length: int, separator: int = SEPARATOR) -> None:
        at_least(2, length=length)
        for part, text in texts.items():
            if (size := len(text)) <= length:
                raise InputError(f"the {part} text has {size} tokens; add text, or lower length={length}")
        self.texts, self.length, self.separator = texts, length, separator

    def draw(self, rng: Generator, rows: int, part: Part) -> Samples:
        text = self.texts[part]
        if part == "train":
            starts = rng.integers(len(text) - self.length, size=rows)
        else:
            rows = min(rows, windows := (len(text) - 1) // self.length)
            starts = (2 * np.arange(rows) + 1) * windows // (2 * rows) * self.length
        ids = text[starts[:, None] + np.arange(self.length + 1)].astype(np.int64)
        return ids[:, :-1], np.where(ids == self.separator, IGNORED, ids)[:, 1:]


class _NeedleLevel(TextLevel):
    """A needle task in each part's own text. Only answers are trained on. It is scored like `eval needle`."""

    metric = ACCURACY

    def __init__(self, name: str, texts: dict[Part, np.ndarray], length: int) -> None:
        super().__init__(texts, length)
        tokenizer, self.task = byte_tokenizer(), needle_task(name)
        self.haystacks = {part: Haystack(text, tokenizer) for part, text in texts.items()}
        self.haystacks["train"].check_fits(name, self.task, length)

    def draw(self, rng: Generator, rows: int, part: Part) -> Samples:
        drawn = [self.haystacks[part].sample(self.task, rng, self.length, rng.random()) for _ in range(rows)]
        ids, roles = np.stack([join(sample.spans) for sample in drawn], 1)
        return ids[:, :-1], np.where(roles == Role.ANSWER, ids, IGNORED)[:, 1:]

    def score(self, model: Any, part: Part, training: Training) -> tuple[float, float]:
        rows = self.rows(_SCORING_BATCHES * training.batch_tokens)
        scorer = Scorer(model, self.haystacks[part], PARTS.index(part), rows)
        scores = scorer.score(self.task, self.length, self.rows(training.scored_tokens))
        return super().score(model, part, training)[0], float(np.mean(scores))


class Task:
    """Making one runs the code that `entry` names, and reads its text, less any files in the folder `out`.

    `levels` are keyed by the settings that tell them apart. `identity` is all that a result depends on.
    """

    def __init__(self, entry: Entry, training: Training, out: Path) -> None:
        kind, settings = entry.kind, dict(entry.settings)
        self.training = replace(training, **take(settings, *asdict(training)))
        self.identity = dict[str, Any](kind=kind.rpartition(":")[2], training=asdict(self.training))
        make: Callable[..., Level]
        if kind in (TEXT, *NEEDLES) or (names_code(kind) and "files" in settings):
            refuse_unknown(settings, *READING, "length")
            texts = read_parts(out, **take(settings, *READING))
            self.identity["text"] = {part: checksum(text) for part, text in texts.items()}
            settings.setdefault("length", TEXT_LENGTH)
            make = partial(TextLevel, texts) if kind == TEXT else partial(_NeedleLevel, kind, texts)
        elif kind in PROBES or names_code(kind):
            make = partial(_ProbeLevel, PROBES.get(kind) or load_object(kind))
        else:
            kinds = ", ".join([*PROBES, TEXT, *NEEDLES, DOMAINS, CLASSES])
            raise InputError(f"there is no such task; choose from {kinds}, or FILE.py:NAME")
        self.identity |= {"settings": settings, "code": code_checksums(kind) if names_code(kind) else None}
        self.levels = {label: make(**settings | own) for label, own in _level_settings(settings).items()}
        self.metric = next(iter(self.levels.values())).metric
        self.vocab_size = max(level.vocab_size for level in self.levels.values())
        self.length = min(level.length for level in self.levels.values())

    def batch(self, seed: int, step: int) -> Samples:
        """The levels join one by one over the first half of the steps, and those that have joined take turns.

        Attention finds how to recall far sooner in short samples, and then carries it to long ones.
        """
        joined = 1 + 2 * (len(self.levels) - 1) * step // self.training.steps
        level = list(self.levels.values())[step % min(joined, len(self.levels))]
        rows = level.rows(self.training.batch_tokens)
        return level.draw(np.random.default_rng([seed, step, 0]), rows, "train")


def _level_settings(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each level's own settings, by its label. Without lists there is one level, whose label is empty."""
    lists = {name: values for name, values in settings.items() if isinstance(values, tuple)}
    if len(set(map(len, lists.values()))) > 1:
        raise InputError(f"{' and '.join(lists)} have different numbers of values; give one for each level")
    levels = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)] or [{}]
    labelled = {" ".join(f"{name}={value}" for name, value in own.items()): own for own in levels}
    if len(labelled) < len(levels):
        raise InputError("a level is there twice; leave one out")
    return labelled


def read_parts(out: Path, files: str = "", validation: str = "", test: str = "", **reading: Any) -> dict:
    """Each part's bytes. Without `validation` and `test`, they are the two halves of the end of `files`."""
    if not files:
        raise InputError("it has no text; name a file or a folder with files=PATH")
    if bool(validation) != bool(test):
        raise InputError("it has only one of validation= and test=; give both, or neither")
    held_out = Texts([validation, test] if test else [], **reading)
    first, second = held_out.only(held_out.paths[:1]), held_out.only(held_out.paths[1:])
    if len(held_out.files) < len(first.files) + len(second.files):
        raise InputError("a file is in both validation and test; keep the two apart")
    split = FileSplit.plan(Texts([files], **reading), held_out, _HELD_OUT_SHARE, out)
    tokenizer = byte_tokenizer()
    with TemporaryDirectory() as folder:
        write_corpus(split, tokenizer, Path(folder), as_bytes=True)
        train, rest = (np.fromfile(file.path, file.dtype) for file in TokenFile.pair(Path(folder), tokenizer))
    cut = sum(len(text.encode()) + starts for text, starts in first.pieces()) if test else len(rest) // 2
    return {"train": train, "validation": rest[:cut], "test": rest[cut:]}


def checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def take(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: settings.pop(name) for name in names if name in settings}


def refuse_unknown(settings: dict[str, Any], *known: str) -> None:
    if unknown := [name for name in settings if name not in known]:
        choices = ", ".join(dict.fromkeys([*known, *asdict(Training())]))
        raise InputError(f"it has no setting {unknown[0]!r}; choose from {choices}")
