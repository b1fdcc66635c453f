"""What a training run was asked to do.

`TrainingSettings` is stored in `run.json` under its field names, so those cannot change. This module imports
no torch, as the command line takes its defaults from here.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastweights.common import options
from fastweights.common.checks import Amount, Count, Positive, Size, Within, check, check_fields
from fastweights.common.errors import InputError
from fastweights.common.options import CodeOptions, Seed, flag_of, option, parse_change, parse_lengths
from fastweights.common.plugins import names_code
from fastweights.data.documents import FileSplit, TextOptions
from fastweights.lab.samples.tasks import BABI_TASKS, NEEDLES

BYTES = "bytes"  # the name of the byte tokenizer
TEXT = "text"  # the name of the language-modelling task
TASKS = (TEXT, *NEEDLES, *BABI_TASKS)
_BPE_SIZES = range(258, 2**20 + 1)  # The bytes and the separator take 257 tokens.
# What a base settles, and what a model to start from does.
_NOT_WITH_BASE = ("tokenizer", "preset", "model", "variant", "memory", "rule", "mixers")
NOT_WITH_INIT = ("tokenizer", "preset", "model", "variant", "changes")
# For each optimizer whose default is not the paper's setting, the name of the one that is.
PAPERS_OPTIMIZERS = {"delta-gd": "delta-gd-paper", "deep-momentum": "deep-momentum-paper"}
_Papers = Literal["delta-gd-paper", "deep-momentum-paper"]
OptimizerName = Literal["adamw", "sgd", "muon", "delta-gd", "delta-momentum", "deep-momentum", "m3", _Papers]
OPTIMIZERS = get_args(OptimizerName)
TRACKERS = ("tensorboard", "wandb")
# As in the configs, which cannot be imported without torch. A test holds the two together.
_DEFAULT_VARIANTS = {"titans": "mag", "hope": "hope"}

AS_SET = {"flag": "--set", "metavar": "NAME=VALUE", "parse": parse_change}
# Options, by their panel in --help.
_text, _model, _tasks, _training, _watching, _machine = (
    partial(option, panel=panel)
    for panel in ("Text", "Model", "Tasks", "Training", "Watching the run", "The machine")
)


@dataclass(frozen=True)
class Compute:
    """The options that a resumed run may change, as it may be on another machine."""

    backend: options.BackendName = _machine("auto", "How the memory runs. It does not change the model.")
    device: str = options.device_option(panel="The machine")
    dtype: options.TrainingDtypeName = _machine("auto", "For activations. auto is bfloat16 on most GPUs.")
    # Not --log, which torchrun would take for an abbreviation of its own options.
    trackers: list[str] | None = _watching(None, "tensorboard, wandb or none. May repeat.", flag="--tracker")
    accept_edits: bool = option(False, "With --resume, go on although your own code has changed.")

    def __post_init__(self) -> None:
        if self.trackers == ["none"]:
            object.__setattr__(self, "trackers", [])
        for name in self.trackers or ():
            check(TRACKERS, **{"--tracker": name})


AUTOMATIC = Compute()


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """`fastweights compare` has these too."""

    optimizer: OptimizerName = _training("adamw", f"One of {', '.join(OPTIMIZERS)}.", metavar="NAME")
    weight_decay: Amount | None = _training(
        None, "Biases and norms have none.", shown="0.1 for adamw and muon, else 0"
    )
    schedule: Literal["wsd", "cosine", "linear", "constant"] = _training(
        "wsd", "wsd (it holds, then falls over the second half), cosine, linear or constant.", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(OptimizerOptions, CodeOptions, TextOptions):
    """The options that stay fixed for a whole run. Paths are absolute, except in the names of code."""

    texts: list[str] = option([], "Text files, JSON Lines files or folders.", flag="TEXT...", path=True)
    dataset: str | None = _text(None, "Stream this Hugging Face dataset, in place of TEXT.", path=True)
    subset: str | None = _text(None, "The dataset's subset.")
    held_out: list[str] = _text([], "A file or folder to score, and never train on. May repeat.", path=True)
    held_out_share: Annotated[float, Within(0, 1, above=True, below=True)] = _text(
        0.05, "Otherwise hold out this share of the end, up to 1 MB."
    )
    tokenizer: str = _text(BYTES, "bytes, bpe:SIZE (trained), a Hugging Face name or a folder.", path=True)

    init_from: str | None = _model(None, "Start from the model in this folder.", metavar="DIR", path=True)
    dreams: Amount = _model(0.0, "With --init-from, the weight of a loss against forgetting. Try 1.")
    base: str | None = _model(None, "Train only a memory, for this frozen model.", metavar="NAME", path=True)
    preset: str = _model("tiny", "tiny, small, base, 170m, 340m, 400m or 760m.")
    model: Literal["titans", "hope"] = _model("titans", "The architecture.")
    variant: str | None = _model(
        None, "Titans: mag (the default), mac, mal, lmm; or a control, window or full. Hope: hope, attention."
    )
    changes: dict[str, Any] = _model(
        {}, "Change a setting, as in memory_depth=3, or window=256 with --base. May repeat.", **AS_SET
    )
    memory: str | None = _model(None, "A shipped memory, such as gated-deltanet or lact; or FILE.py:NAME.")

    tasks: list[str] = _tasks(
        [TEXT], f"One of {', '.join(TASKS)}; or FILE.py:NAME. May repeat.", flag="--task", shown=TEXT
    )
    babi: str | None = _tasks(None, "bAbI's folder, for qa1 to qa5.", metavar="DIR", path=True)
    guide: Amount = _tasks(0.03, "The weight of a loss that teaches the last memory to write only values.")
    guide_all: bool = _tasks(False, "Teach every memory so, for questions that chain several facts.")
    write_cost: Amount = _tasks(0.0, "The weight of a loss on every write, which knows nothing of values.")

    steps: Size = _training(1000, "Optimizer steps.")
    length: Annotated[int, Within(2)] = _training(512, "Tokens in a row of a batch.")
    curriculum: Sequence[int] = _training(
        [], "Shorter lengths to train at first, as in 128,256.", metavar="LENGTHS", parse=parse_lengths
    )
    carry: Size = _training(1, "Batches in a sample. State passes between them, and gradients do not.")
    batch_size: Size = _training(4, "Rows in a batch, over all processes.")
    accumulate: Size = _training(1, "Batches in a step.")
    learning_rate: Positive | None = _training(None, "The peak rate.", shown="by optimizer and width")
    warmup: Count | None = _training(None, "Steps in which the rate rises to its peak.", shown="5% of all")
    save_every: Size = _training(100, "Steps between checkpoints.")
    seed: Seed = _training(0, "Seeds the weights and the order of samples.")

    validate_every: Count = _watching(100, "Steps between scores on a part of the held-out text. 0 is never.")
    validation_tokens: Size = _watching(16384, "The size of that part, for each task.")

    parallel: Literal["ddp", "fsdp"] = _machine("ddp", "How the processes of torchrun share the model.")
    gradient_checkpointing: bool = _machine(
        False,
        "Save memory by running each block twice.",
        flag="--gradient-checkpointing/--no-gradient-checkpointing",
    )

    extended_at: list[int] = field(default_factory=list)  # the steps at which it finished, and was given more

    def __post_init__(self) -> None:
        check_fields(self, flag)
        for task in self.tasks:
            if task not in TASKS and not names_code(task):
                raise InputError(f"--task is {task!r}; choose from {', '.join(TASKS)}, or give FILE.py:NAME")
        if self.variant is None:
            object.__setattr__(self, "variant", "adapter" if self.base else _DEFAULT_VARIANTS[self.model])
        if (self.warmup or 0) >= self.steps:
            raise InputError(f"--warmup is {self.warmup}; use fewer than --steps {self.steps}")
        if self.bpe_size is not None and self.bpe_size not in _BPE_SIZES:
            sizes = f"from {_BPE_SIZES[0]} to {_BPE_SIZES[-1]}"
            raise InputError(f"--tokenizer is {self.tokenizer!r}; give a size {sizes}, as in bpe:4096")
        self._check_combinations()

    @property
    def bpe_size(self) -> int | None:
        """The size of the tokenizer to train, or None if there is none. It is 0 if it is no number."""
        if (size := self.tokenizer.removeprefix("bpe:")) == self.tokenizer:
            return None
        return int(size) if size.isdecimal() else 0

    def split_texts(self, out: Path) -> FileSplit:
        """Reads `texts`, without any files in the folder `out`, and decides which part is held out."""
        texts, held_out = self.texts_at(self.texts), self.texts_at(self.held_out)
        return FileSplit.plan(texts, held_out, self.held_out_share, out)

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
    def streams(self) -> bool:
        """Whether the samples of text come from a dataset as it arrives."""
        return bool(self.dataset) and TEXT in self.tasks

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

    def write_cost_at(self, step: int) -> float:
        """It rises from 0 over the second quarter of the steps, and stays whole in an extension.

        A closed gate gets no gradient from an answer, so the model must learn to recall before writes cost.
        """
        return self.write_cost * min(1, max(0, 4 * step / min(self.extended_at, default=self.steps) - 1))

    def length_at(self, batch: int) -> int:
        """The curriculum's stages last equally long, and an extension stays at the last."""
        stages, steps = [*self.curriculum, self.length], min(self.extended_at, default=self.steps)
        return stages[min(batch * len(stages) // (steps * self.accumulate), len(stages) - 1)]

    def check_applicable(self, given: Collection[str]) -> None:
        """Refuses any of the settings that were `given` which this run would ignore."""
        if self.base and (names := [flag(name) for name in _NOT_WITH_BASE if name in given]):
            raise InputError(f"a run with --base takes no {' or '.join(names)}; shape its memory with --set")

    def check_new(self, given: Collection[str]) -> None:
        """The same for a new run. A stored one may have been given these."""
        self.check_applicable(given)
        settled = [flag(name) for name in NOT_WITH_INIT if name in given and name != "tokenizer"]
        if self.init_from and (names := settled + ["--memory"] * bool(self.shipped_memory)):
            raise InputError(f"--init-from brings its own model; leave out {' and '.join(names)}")
        if "held_out_share" in given and self.held_out:
            raise InputError("there are both --held-out and --held-out-share; give one of the two")
        if "guide" in given and self.guide and not self.recall_tasks:
            raise InputError("--guide acts only on a recall task; give one with --task, or leave it out")

    def check_processes(self, count: int) -> None:
        """Refuses settings that cannot run in `count` processes under `torchrun`."""
        if self.batch_size % count:
            cause = f"--batch-size {self.batch_size} does not divide among {count} processes"
            raise InputError(f"{cause}; use a multiple of {count}")
        if self.optimizer.startswith("delta-gd"):
            raise InputError("delta-gd learns from the inputs of one process; choose another --optimizer")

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
            raise InputError("--gradient-checkpointing leaves a base no cache to --carry; leave one out")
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
            raise InputError(f"--curriculum is {stages[1:-1]}; it must rise from 2 to --length {self.length}")
        if self.steps * self.accumulate < self.carry * (len(self.curriculum) + 1):
            raise InputError("this run's --steps are too few for its --carry and --curriculum; add more")
        if self.parallel == "fsdp" and self.optimizer not in ("adamw", "sgd"):
            raise InputError(f"{self.optimizer} needs whole tensors; use --parallel ddp, or adamw or sgd")


flag = partial(flag_of, TrainingSettings)  # a setting's name on the command line
