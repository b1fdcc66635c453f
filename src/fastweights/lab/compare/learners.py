"""From a `--model` to all that its trials need: the model, the settings to search, and a sequence's method.

Language models come from `models.py`. The classifiers of a frozen encoder's vectors are here.
"""

import inspect
import math
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Count, Positive, check
from fastweights.common.errors import InputError
from fastweights.common.plugins import load_object, names_code
from fastweights.common.sources import code_checksums
from fastweights.lab.compare.methods import JOINT, METHODS, Dreaming, Method
from fastweights.lab.compare.models import TRAINED, Model, make_model, trained_model
from fastweights.lab.compare.sequences import Classes, Domains, Sequence
from fastweights.lab.compare.settings import CLASSES, DOMAINS, RATE, Entry, Settings
from fastweights.lab.compare.tasks import Task, take
from fastweights.layers import LeastSquaresMemory
from fastweights.models.presets import count_parameters


class Head(nn.Module):
    """A linear classifier of unit vectors, or with a `hidden_size` an MLP. Its last layer starts at zero."""

    def __init__(self, size: int, classes: int, hidden_size: int = 0) -> None:
        super().__init__()
        check(Count, hidden_size=hidden_size)
        self.scale = math.sqrt(size)  # With inputs of variance 1, the usual rates suit it.
        self.hidden = nn.Sequential(*([nn.Linear(size, hidden_size), nn.ReLU()] if hidden_size else []))
        self.output = nn.Linear(hidden_size or size, classes, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.output(self.hidden(self.scale * vectors))

    def get_output_embeddings(self) -> None:
        """Muon would leave that layer to AdamW, and a linear head has no other."""


class ClassMeans(nn.Module):
    """The cosine with each class's mean."""

    sums: Tensor

    def __init__(self, size: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(classes, size))

    def write(self, vectors: Tensor, labels: Tensor) -> None:
        self.sums.index_add_(0, labels, vectors)

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors @ F.normalize(self.sums).T


class LeastSquares(nn.Module):
    def __init__(self, size: int, classes: int, **settings: Any) -> None:
        super().__init__()
        self.memory = LeastSquaresMemory(size, classes, **settings)
        self.state: Any = None

    def write(self, vectors: Tensor, labels: Tensor) -> None:
        self.state = self.memory.write(vectors, labels, self.state)
        self(vectors[:1])  # The first read solves the system, and that belongs in the seconds of training.

    def forward(self, vectors: Tensor) -> Tensor:
        return self.memory.read(vectors, self.state)


# These take each example once, and no steps.
_WRITTEN: dict[str, Any] = {"least-squares": LeastSquares, "class-means": ClassMeans}
_CLASSIFIERS = (*_WRITTEN, "head")


def make_learner(entry: Entry, settings: Settings, task: Task | Sequence) -> Model:
    """Runs the code that `entry` names, and checks every setting that will be tried."""
    own, shared = dict(entry.settings), settings.learning_rates
    if isinstance(task, Classes) != (entry.kind in _CLASSIFIERS):
        raise InputError(f"{CLASSES} takes {', '.join(_CLASSIFIERS)}, and no other task does; run it apart")
    if isinstance(task, Task) and "method" in own:
        raise InputError(f"method= is for a sequence; give only the tasks {DOMAINS} and {CLASSES}")
    name = own.pop("method", "fine-tune")
    identity = {"method": name.rpartition(":")[2]} if isinstance(task, Sequence) else {}

    if isinstance(task, Classes) and entry.kind in _WRITTEN:
        if METHODS.get(name) is not Method:
            raise InputError(f"it takes no steps, so {name} cannot act; use method={JOINT}, or head")
        make = partial(_WRITTEN[entry.kind], task.size, len(task.labels))
        axes = _axes(make, own)
        return Model(make, {"kind": entry.kind, "parameters": 0, **identity}, 0, axes=axes, method=None)

    method = load_object(name) if names_code(name) else METHODS.get(name)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{name} is no method; choose from {', '.join(METHODS)}, or give FILE.py:NAME")
    if isinstance(task, Classes) and issubclass(method, Dreaming):
        raise InputError("only a language model can write dreams; use method=replay or method=ewc")
    if names_code(name):
        identity["method_code"] = code_checksums(name)
    defaults = {x.name: x.default for x in inspect.signature(method).parameters.values()}
    chosen = {setting: x for setting, x in defaults.items() if isinstance(x, tuple)} | take(own, *defaults)
    check(tuple[Positive, ...], learning_rates=(rates := _values(own.pop("learning_rates", shared))))
    axes = {RATE: tuple(map(float, rates)), **_axes(method, chosen)}
    training = take(own, "optimizer", "weight_decay")
    replace(settings.training, **training)  # This checks them.

    if isinstance(task, Classes):
        count = count_parameters(make := partial(Head, task.size, len(task.labels), **own))
        model = Model(make, {"kind": entry.kind, "settings": own, "parameters": count}, count)
    elif entry.kind != TRAINED:
        model = make_model(replace(entry, settings=own), settings, task.vocab_size)
    elif isinstance(task, Domains):
        task.course((model := trained_model(own)).tokenizer)  # This checks that it can read the text.
    else:
        raise InputError(f"it goes on only through {DOMAINS}; give that task alone")
    identity = model.identity | training | identity
    return replace(model, identity=identity, training=training, axes=axes, method=method)


def _values(setting: Any) -> tuple[Any, ...]:
    return setting if isinstance(setting, tuple) else (setting,)


def _axes(make: Any, settings: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The values to try for each of `settings`. `make` is called at every point, to check it."""
    axes = {name: _values(setting) for name, setting in settings.items()}
    for values in product(*axes.values()):
        make(**dict(zip(axes, values, strict=True)))
    return axes
