"""What a training run was asked to do.

`TrainingSettings` is stored in `run.json` under its field names, so those cannot change. This module imports
no torch, as the command line takes its defaults from here.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweights.common.errors import InputError
from fastweights.common.plugins import names_code
from fastweights.data.documents import FileSplit, Texts
from fastweights.lab.samples.tasks import BABI_TASKS, NEEDLES

if TYPE_CHECKING:
    from fastweights.ops.backends import Backend

BYTES = "bytes"  # the name of the byte tokenizer
_BPE, _BPE_SIZES = "bpe:", range(258, 2**20 + 1)  # The bytes and the separator take 257 tokens.
TEXT = "text"  # the name of the language-modelling task
ADAPTER = "adapter"  # the variant of a run that has a base
# A base settles all of these.
_NOT_WITH_BASE = ("tokenizer", "preset", "model", "variant", "memory", "rule", "mixers")
# And a model to start from settles these.
NOT_WITH_INIT = ("tokenizer", "preset", "model", "variant", "changes")
TASKS = (TEXT, *NEEDLES, *BABI_TASKS)
# For each optimizer whose default is not the paper's setting, the name of the one that is.
PAPERS_OPTIMIZERS = {"delta-gd": "delta-gd-paper", "deep-momentum": "deep-momentum-paper"}
OPTIMIZERS = (
    *("adamw", "sgd", "muon", "delta-gd", "delta-momentum", "deep-momentum", "m3"),
    *PAPERS_OPTIMIZERS.values(),
)
SCHEDULES = ("wsd", "cosine", "linear", "constant")
TRACKERS = ("tensorboard", "wandb")
# As in the configs, which cannot be imported without torch. A test holds the two together.
_DEFAULT_VARIANTS = {"titans": "mag", "hope": "hope"}


@dataclass(frozen=True)
class Compute:
    """The options that a resumed run may change, as it may be on another machine.

    Attributes:
        trackers: some of `TRACKERS`, or None for those that the run began with.
        accept_edits: whether the user's code may differ from what the run has trained with.
    """

    backend: "Backend" = "auto"
    device: str = "auto"
    dtype: str = "auto"
    trackers: tuple[str, ...] | None = None
    accept_edits: bool = False

    def after(self, dtype: str, trackers: list[str]) -> "Compute":
        """For a run that began with this `dtype` and `trackers`. It keeps each, unless given another."""
        return replace(
            self,
            dtype=dtype if self.dtype == "auto" else self.dtype,
            trackers=tuple(trackers) if self.trackers is None else self.trackers,
        )


AUTOMATIC = Compute()


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The options of `fastweights train` that stay fixed for a whole run. docs/training.md explains each.

    A field has its option's name, but for `texts` (TEXT), `changes` (`--set`), `tasks` (`--task`) and
    `mixers` (`--mixer`). Paths are absolute, except in the names of code. `extended_at` is no option: it
    lists the steps at which the run finished and was then given more.
    """

    texts: list[str] = field(default_factory=list)
    dataset: str | None = None
    subset: str | None = None
    held_out: list[str] = field(default_factory=list)
    held_out_share: float = 0.05
    glob: str = "*"
    encoding: str = "utf-8"
    text_key: str = "text"
    plain: bool = False
    init_from: str | None = None
    dreams: float = 0.0
    base: str | None = None
    tokenizer: str = BYTES
    preset: str = "tiny"
    model: str = "titans"
    variant: str | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    memory: str | None = None
    rule: str | None = None
    mixers: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=lambda: [TEXT])
    babi: str | None = None
    guide: float = 0.03
    guide_all: bool = False
    write_cost: float = 0.0
    steps: int = 1000
    length: int = 512
    curriculum: list[int] = field(default_factory=list)
    carry: int = 1
    batch_size: int = 4
    accumulate: int = 1
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float | None = None
    schedule: str = "wsd"
    warmup: int | None = None
    validate_every: int = 100
    validation_tokens: int = 16384
    save_every: int = 100
    seed: int = 0
    parallel: str = "ddp"
    gradient_checkpointing: bool = False
    extended_at: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_option("model", self.model, _DEFAULT_VARIANTS)
        check_option("optimizer", self.optimizer, OPTIMIZERS)
        check_option("parallel", self.parallel, ("ddp", "fsdp"))
        check_option("schedule", self.schedule, SCHEDULES)
        for task in self.tasks:
            if task not in TASKS and not names_code(task):
                raise InputError(f"--task is {task!r}; choose from {', '.join(TASKS)}, or give FILE.py:NAME")
        if self.variant is None:
            object.__setattr__(self, "variant", ADAPTER if self.base else _DEFAULT_VARIANTS[self.model])
        minimums = {"steps": 1, "length": 2, "batch_size": 1, "accumulate": 1, "carry": 1, "save_every": 1}
        minimums |= {"validate_every": 0, "validation_tokens": 1}
        for name, minimum in minimums.items():
            if getattr(self, name) < minimum:
                raise InputError(f"{option(name)} is {getattr(self, name)}; use {minimum} or more")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed is {self.seed}; use a number from 0 to {2**32 - 1}")
        if not 0 < self.held_out_share < 1:
            raise InputError(f"--held-out-share is {self.held_out_share}; use a number between 0 and 1")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate is {self.learning_rate}; use a positive number")
        for name in ("dreams", "guide", "write_cost", "weight_decay"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"{option(name)} is {getattr(self, name)}; use 0 or a positive number")
        if not 0 <= (self.warmup or 0) < self.steps:
            raise InputError(f"--warmup is {self.warmup}; use 0 or more, and fewer than --steps {self.steps}")
        if self.bpe_size is not None and self.bpe_size not in _BPE_SIZES:
            raise InputError(
                f"--tokenizer is {self.tokenizer!r}; give a size from {_BPE_SIZES[0]} to {_BPE_SIZES[-1]}, "
                "as in bpe:4096"
            )
        self._check_combinations()

    @property
    def bpe_size(self) -> int | None:
        """The size of the tokenizer to train, or None if there is none. It is 0 if it is no number."""
        if not self.tokenizer.startswith(_BPE):
            return None
        return int(size) if (size := self.tokenizer.removeprefix(_BPE)).isdecimal() else 0

    @property
    def held_out_texts(self) -> Texts:
        return Texts(self.held_out, self.glob, self.encoding, self.text_key, self.plain)

    def split_texts(self, out: Path) -> FileSplit:
        """Reads `texts`, without any files in the folder `out`, and decides which part is held out."""
        texts = Texts(self.texts, self.glob, self.encoding, self.text_key, self.plain)
        return FileSplit.plan(texts, self.held_out_texts, self.held_out_share, out)

    @property
    def shipped_memory(self) -> str | None:
        """`memory`, unless that is a user's own."""
        return None if self.memory is None or names_code(self.memory) else self.memory

    @property
    def recall_tasks(self) -> list[str]:
        return [task for task in dict.fromkeys(self.tasks) if task != TEXT]

    @property
    def babi_tasks(self) -> list[str]:
        return [task for task in self.recall_tasks if task in BABI_TASKS]

    @property
    def training_tokens(self) -> int:
        return self.tokens_by_step()[-1]

    @property
    def first_step(self) -> int:
        """The step at which the latest extension began, or 0."""
        return max(self.extended_at, default=0)

    def tokens_by_step(self) -> list[int]:
        """How many tokens have been trained on after 0 steps, after 1, and so on."""

        def tokens(step: int) -> int:
            # All `carry` batches of a sample have the length of its first.
            batches = range(first := self.batch_after(step), first + self.accumulate)
            return self.batch_size * sum(self.length_at(n - n % self.carry) for n in batches)

        return list(accumulate(map(tokens, range(self.steps)), initial=0))

    def batch_after(self, step: int) -> int:
        """The number of the batch that follows `step` steps. An extension skips a sample's unread batches."""
        skipped = 0
        for end in self.extended_at:
            if end <= step:
                skipped += -(end * self.accumulate + skipped) % self.carry
        return step * self.accumulate + skipped

    def validates_at(self, step: int) -> bool:
        return 0 < self.validate_every <= step and (step % self.validate_every == 0 or step == self.steps)

    def write_cost_at(self, step: int) -> float:
        """It rises from 0 over the second quarter of the steps, and stays whole in an extension.

        A closed gate gets no gradient from an answer, so the model must learn to recall before writes cost.
        """
        return self.write_cost * min(1, max(0, 4 * step / min(self.extended_at, default=self.steps) - 1))

    def length_at(self, batch: int) -> int:
        """The tokens in a row of batch number `batch`. Each stage of the curriculum lasts equally long.

        An extension stays at the last stage.
        """
        stages, steps = [*self.curriculum, self.length], min(self.extended_at, default=self.steps)
        return stages[min(batch * len(stages) // (steps * self.accumulate), len(stages) - 1)]

    def check_applicable(self, given: Collection[str]) -> None:
        """Refuses any of the settings that were `given` which this run would ignore."""
        if self.base and (names := [option(name) for name in _NOT_WITH_BASE if name in given]):
            raise InputError(
                f"a run with --base takes no {' or '.join(names)}, as the base brings its own model and "
                "tokenizer; leave that out, and shape the memory with --set"
            )

    def check_new(self, given: Collection[str]) -> None:
        """The same for a new run. A stored one may have been given these."""
        self.check_applicable(given)
        settled = [option(name) for name in NOT_WITH_INIT if name in given and name != "tokenizer"]
        if self.init_from and (names := settled + ["--memory"] * bool(self.shipped_memory)):
            raise InputError(f"--init-from brings its own model; leave out {' and '.join(names)}")
        if "held_out_share" in given and self.held_out:
            raise InputError("there are both --held-out and --held-out-share; give one of the two")
        if "guide" in given and self.guide and not self.recall_tasks:
            raise InputError("--guide acts only on a recall task; give one with --task, or leave it out")

    def check_processes(self, count: int) -> None:
        """Refuses settings that cannot run in `count` processes under `torchrun`."""
        if self.batch_size % count:
            raise InputError(
                f"--batch-size {self.batch_size} does not divide among {count} processes; "
                f"use a multiple of {count}"
            )
        if self.optimizer.startswith("delta-gd"):
            raise InputError(
                "delta-gd learns from the inputs of one process; choose another --optimizer, or run alone"
            )

    def _check_combinations(self) -> None:
        if self.texts and self.dataset:
            raise InputError("there are both TEXT and --dataset; give one of the two")
        if self.base == "":
            raise InputError("--base is empty; give a model's folder, or its Hugging Face name")
        if self.dreams and (self.base or not self.init_from):
            raise InputError("--dreams keeps what a Titans or Hope model knows; give one with --init-from")
        if self.base and self.parallel == "fsdp":
            raise InputError("with --base only the memory trains, and nothing is sharded; use --parallel ddp")
        if self.base and self.carry > 1 and self.gradient_checkpointing:
            raise InputError(
                "a base keeps no cache under --gradient-checkpointing, and --carry needs one; leave one out"
            )
        if self.model == "hope" and (self.memory is not None or self.rule is not None or self.mixers):
            raise InputError("Hope takes no --memory, --rule or --mixer; use --model titans")
        if self.memory is not None and self.rule is not None:
            raise InputError("there are both --memory and --rule; set the rule in a memory of your own")
        if self.memory is not None and "memory_type" in self.changes:
            raise InputError("there are both --memory and --set memory_type; give one of the two")
        if self.subset and not self.dataset:
            raise InputError("--subset names a part of a dataset; give --dataset too")
        if self.babi and not self.babi_tasks:
            raise InputError("no task reads --babi; add one, as in --task qa1")
        if self.guide_all and not (self.guide and self.recall_tasks):
            raise InputError("--guide-all widens the guide; give a recall --task, and a --guide above 0")
        if (stages := [2, *self.curriculum, self.length]) != sorted(stages):
            raise InputError(
                f"--curriculum is {self.curriculum}; give lengths that rise from 2 to --length {self.length}"
            )
        if (batches := self.steps * self.accumulate) < self.carry * (len(self.curriculum) + 1):
            raise InputError(
                f"the run has {batches} batches, too few for its --carry and --curriculum; raise --steps"
            )
        if self.parallel == "fsdp" and self.optimizer not in ("adamw", "sgd"):
            raise InputError(f"{self.optimizer} needs whole tensors; use --parallel ddp, or adamw or sgd")


def check_option(name: str, value: str, choices: Collection[str]) -> None:
    """Refuses a `value` that is not among `choices`, and calls the setting by its command-line name."""
    if value not in choices:
        raise InputError(f"{option(name)} is {value!r}; choose from {', '.join(choices)}")


def option(name: str) -> str:
    """A setting's name on the command line."""
    return {"texts": "TEXT", "changes": "--set", "tasks": "--task", "mixers": "--mixer"}.get(
        name, "--" + name.replace("_", "-")
    )
