"""`convert`: its stages in order, and the files from which a stopped conversion goes on.

Beside each memory, the same branch is trained for as long without its neural writes. It is the report's
control.

Under torchrun, each process fits every n-th block, and the others read its file. In the last stage each takes
its own samples. So the processes must share the folder.
"""

import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from rich.progress import Progress
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.common.checks import check
from fastweights.common.devices import is_fast_at_bfloat16, process_group
from fastweights.common.errors import InputError
from fastweights.common.files import replacing, write_whole
from fastweights.common.integrity import CONVERSION_WORK, UNREADABLE, Damaged
from fastweights.common.terminal import escaped, progress_bars
from fastweights.memories import MEMORIES
from fastweights.ops import workload
from fastweights.pretrained.adapter.attach import has_memory, head_settings, make_branches
from fastweights.pretrained.adapter.attention import RULES, HeadBranch
from fastweights.pretrained.adapter.file import AdapterSettings, StoredMemory, holds_adapter
from fastweights.pretrained.adapter.saving import identify_base
from fastweights.pretrained.anatomy import short_text_limit
from fastweights.pretrained.conversion import fitting
from fastweights.pretrained.conversion.blocks import Blocks
from fastweights.pretrained.conversion.choosing import Needs, choose_sizes, measure_needs
from fastweights.pretrained.conversion.report import Report, compare, variants
from fastweights.pretrained.conversion.samples import draw_samples
from fastweights.pretrained.conversion.settings import ConversionSettings
from fastweights.pretrained.identity import ids_digest
from fastweights.pretrained.loading import load_pretrained

REPORT_FILE, CONTROL = "conversion.json", "without-writes"
_FORMAT_VERSION = 1
_LENGTH, _RANKING_SAMPLES = 4096, 6
# The last stage leaves out the lowest blocks, up to this share of the heads' worth, which halves its cost.
_FROZEN_WORTH = 0.25
# Kept pairs are seen from at most this many windows away. That scored better than their true distance.
_REACH = 8
_SECONDS_BETWEEN_SAVES = 60

_Branches = dict[int, HeadBranch]  # by block
_Tensors = dict[str, Tensor]
T = TypeVar("T")


def convert(
    base: str | os.PathLike[str],
    texts: Iterable[str],
    out: str | os.PathLike[str],
    *,
    held_out: Iterable[str] = (),
    device: str = "auto",
    progress: bool = True,
    **options: Any,
) -> Report | None:
    """Gives `base` a sliding window, trains memories to stand in for the rest, and saves them in `out`.

    `load_memory` takes that folder. The same call goes on with a conversion that was stopped.

    Args:
        base: the folder or Hugging Face name of a model like Llama, Qwen3, Mistral or Gemma 3.
        texts: the documents themselves. Those shorter than two windows are left out.
        held_out: documents for the report. By default, a few of `texts`.
        options: `window`, `length`, `tokens`, `steps`, `joint_steps`, `rule`, `keep_pairs`, `seed` and
            `dtype`, as in `fastweights convert --help`. The memory takes about as many bytes as the window.

    Returns:
        The held-out perplexities of the memory and its controls. Under torchrun, only the first process does.
    """
    if not isinstance(base, str | os.PathLike):
        raise InputError(f"base is a {type(base).__name__}; give the model's name or folder")
    out, name = Path(out), str(Path(base).resolve()) if Path(base).is_dir() else os.fspath(base)
    texts, held_out = _documents("texts", texts), _documents("held_out", held_out)
    plan = ConversionSettings(**options)
    check(RULES, rule=plan.rule)
    if out.exists() and not (out / CONVERSION_WORK).is_dir() and (out.is_file() or any(out.iterdir())):
        state = "holds a finished conversion" if (out / REPORT_FILE).exists() else "is not an empty folder"
        raise InputError(f"{escaped(out)} {state}; choose another for the result")
    if holds_adapter(Path(name)):
        raise InputError(f"{escaped(name)} is a memory already; give its base")

    with (
        # One process may fit a block for long while the others wait.
        process_group(device, timeout=timedelta(days=1)) as (place, rank, count),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        workload.planned(math.inf),  # A conversion is long, and must compute the same when it is resumed.
    ):
        if plan.dtype == "auto":
            plan = replace(plan, dtype="bfloat16" if is_fast_at_bfloat16(place) else "float32")
        model, tokenizer = load_pretrained(name, device="cpu", dtype=plan.dtype)
        blocks = _open_blocks(name, model, plan, place)
        plan = replace(plan, length=blocks.length)
        samples, unseen = draw_samples(tokenizer, texts, held_out, plan)
        identity = identify_base(name, model)
        # All that decides the result. The samples stand for `tokens`.
        record = {"format_version": _FORMAT_VERSION, **asdict(plan)}
        record |= {"weights": identity.weights, "samples": ids_digest(torch.cat(samples).tolist())}
        del record["tokens"]

        with progress_bars(hidden=rank > 0 or not progress) as bars:
            run = Conversion(out / CONVERSION_WORK, plan, blocks, samples, bars, rank, count)
            run.begin(record)
            needs = run.measure()
            settings = _chosen_settings(blocks, plan, needs)
            both: list[Any] = [settings, settings | {"memory": settings["memory"] | {"writes": False}}]
            fitted = run.fit(model, both, needs)
            if rank:
                return None
            memory, control = (StoredMemory(identity, *own) for own in zip(both, fitted, strict=True))
            memory.write(out)
            control.write(out / CONTROL)
            makers = variants(model.to(place), tokenizer, memory, control)
            report = compare(run.shown("Scoring", list(makers.items())), unseen, plan.window)
    record |= {"base": name, "tokens": sum(map(len, samples)), "scored": report.scored}
    record["scores"] = {row: score._asdict() for row, score in report.scores.items()}
    write_whole(out / REPORT_FILE, json.dumps(record, indent=2, default=int).encode())
    shutil.rmtree(out / CONVERSION_WORK)
    return report


def _open_blocks(name: str, model: PreTrainedModel, plan: ConversionSettings, device: torch.device) -> Blocks:
    """Raises unless the model can be converted under this plan."""
    if has_memory(model):
        raise InputError(f"{escaped(name)} has a memory already; give its base")
    window, limit = plan.window, short_text_limit(model)
    length = plan.length or min(_LENGTH, limit or _LENGTH)
    if not window + 2 < length <= (limit or length):
        raise InputError(
            f"a sample has {length} tokens, but must exceed the window of {window} by 3 or more, and fit "
            f"the model's {limit} positions; change the window or the length"
        )
    blocks = Blocks(model, length, device)
    if max(blocks.own_windows) <= window:
        raise InputError(f"{escaped(name)} attends no further than {window} tokens; lower the window")
    return blocks


def _chosen_settings(blocks: Blocks, plan: ConversionSettings, needs: Needs) -> AdapterSettings:
    (query_heads, key_heads, _), rule = blocks.shape, plan.rule
    is_linear = rule not in MEMORIES or "structure" not in MEMORIES[rule].keywords
    key_sizes, capacities = choose_sizes(needs.worth, plan.window, blocks.shape, is_linear, plan.keep_pairs)
    if not key_sizes or not needs.worth.isfinite().all():
        raise InputError("the window changes no prediction, or the predictions are not finite; try float32")
    key_sizes = {block: [0] * query_heads for block in capacities} | key_sizes
    settings = head_settings(blocks.shape, key_sizes, plan.window, {"rule": rule})
    if capacities:
        settings["capacities"] = [capacities.get(block, [0] * key_heads) for block in settings["layers"]]
        settings["reach"] = min(_REACH * plan.window, *(blocks.own_windows[n] - 1 for n in capacities))
    return settings


@dataclass
class Conversion:
    """The stages. Each keeps its results in the folder `work`, and skips what it finds there."""

    work: Path
    plan: ConversionSettings
    blocks: Blocks
    samples: list[Tensor]
    bars: Progress
    rank: int
    count: int  # of processes
    _saved_at: float = field(default_factory=time.monotonic)

    def begin(self, record: dict[str, Any]) -> None:
        """Starts the folder. A stopped conversion goes on only if it has the same `record`."""
        self._wait()  # No process may find a folder half made.
        if not (file := self.work / "plan.json").exists():
            self.work.mkdir(parents=True, exist_ok=True)
            write_whole(file, json.dumps(record, default=int).encode())
        with _readable(file):
            stored = json.loads(file.read_bytes())
            differing = ", ".join(name for name, value in record.items() if stored[name] != value)
        if differing:
            raise InputError(
                f"{escaped(self.work.parent)} holds a stopped conversion that differs in its {differing}; "
                "repeat its command, or choose another folder"
            )

    def measure(self) -> Needs:
        chosen, window = self.samples[:_RANKING_SAMPLES], self.plan.window
        for number in self.shown("Ranking the heads", range(self.rank, len(chosen), self.count)):
            if not self._has(name := f"needs-{number}"):
                self._save(name, measure_needs(self.blocks, chosen[number], window)._asdict())
        self._wait()
        each = [self._load(f"needs-{number}") for number in range(len(chosen))]
        worth, metric = (torch.stack([own[name] for own in each]).sum(0) for name in Needs._fields)
        # A block whose own window is no wider loses nothing itself.
        return Needs(worth * (torch.tensor(self.blocks.own_windows) > window)[:, None], metric)

    def fit(self, model: PreTrainedModel, both: list[AdapterSettings], needs: Needs) -> list[_Tensors]:
        """The trained weights of the memory and of its control, from the settings of `both`."""
        memory, control = (self._new_branches(model, settings) for settings in both)
        targets = self._fit_each_block({n: nn.ModuleList([memory[n], control[n]]) for n in memory}, needs)
        below = needs.worth.abs().sum(1).cumsum(0) / needs.worth.abs().sum()
        for name, branches in (("memory", memory), ("control", control)):
            for block in list(branches)[:-1]:
                branches[block].requires_grad_(bool(below[block] > _FROZEN_WORTH))
            if self.plan.joint_steps:
                self._fit_together(name, branches, targets)
        return [_rounded(memory), _rounded(control)]

    def _new_branches(self, model: PreTrainedModel, settings: AdapterSettings) -> _Branches:
        torch.manual_seed(self.plan.seed)
        return {branch.block: branch.to(self.blocks.device) for branch in make_branches(model, settings)}

    def _fit_each_block(self, pairs: dict[int, Any], needs: Needs) -> list[Tensor]:
        """Fits each block's memory and control. Returns the base's last hidden states for each sample."""
        plan, blocks = self.plan, self.blocks
        missing = [block for block in list(pairs)[self.rank :: self.count] if not self._has(f"block-{block}")]
        stored = self._load("hidden") if self._has("hidden") else {}
        first = int(stored.get("block", 0))
        # The first process saves the hidden states, and may have been ahead of this one.
        if stored and all(block >= first for block in missing):
            hidden = [stored[str(index)] for index in range(len(self.samples))]
        else:
            first, hidden = 0, [blocks.embed(ids) for ids in self.samples]

        for number in self.shown("Fitting the blocks", range(first, len(blocks)), done=first):
            lessons = fitting.Lessons(plan.window, bool(pairs[number][0].kept)) if number in missing else None
            for index, x in enumerate(hidden):
                hidden[index] = blocks.run_base(number, x, lessons.add if lessons else None).cpu()
            if lessons:
                memory, control = pairs[number]
                fitting.fit_gates(memory, lessons, needs.worth[number], plan.seed)
                control.kept.load_state_dict(memory.kept.state_dict())
                lessons.attend_to_kept(memory)
                for branch in (memory, control):
                    fitting.fit_block(branch, lessons, needs.metric[number], plan.steps, plan.seed + number)
                self._save(f"block-{number}", pairs[number].state_dict())
            if self._is_time_to_save(number + 1 == len(blocks)):
                named = {str(index): x for index, x in enumerate(hidden)}
                self._save("hidden", named | {"block": torch.tensor(number + 1)})
        self._wait()
        for block, pair in pairs.items():
            pair.load_state_dict(self._load(f"block-{block}"))
        return hidden

    def _fit_together(self, name: str, by_block: _Branches, targets: list[Tensor]) -> None:
        branches, plan = _as_module(by_block), self.plan
        steps, optimizer, first = plan.joint_steps, fitting.adam(branches.parameters()), 0
        if self._has(name):
            stored = self._load(name)
            first = int(stored["step"])
            branches.load_state_dict(_under("weights.", stored))
            saved = optimizer.state_dict()
            moments = {n: _under(f"adam.{n}.", stored) for n in saved["param_groups"][0]["params"]}
            optimizer.load_state_dict(saved | {"state": {n: own for n, own in moments.items() if own}})
        self._wait()  # All must have read the same step before the first process saves a later one.

        order = fitting.shuffled(len(self.samples), plan.seed)
        own = islice(order, first * self.count + self.rank, None, self.count)
        for step in self.shown(f"Training the {name} as a whole", range(first, steps), done=first):
            index = next(own)
            fitting.pull_together(self.blocks, by_block, self.samples[index], targets[index], plan.window)
            for parameter in branches.parameters() if self.count > 1 else ():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(self.count))
            fitting.take_step(optimizer, fitting.JOINT_RATE, step, steps)
            if self._is_time_to_save(step + 1 == steps):
                state = optimizer.state_dict()["state"]
                tensors = {f"adam.{n}.{key}": x for n, own in state.items() for key, x in own.items()}
                tensors |= branches.state_dict(prefix="weights.")
                self._save(name, tensors | {"step": torch.tensor(step + 1)})

    def shown(self, label: str, items: Sequence[T], done: int = 0) -> Iterator[T]:
        """`items`, with a progress bar. A log file cannot show one, so it gets a line for each tenth."""
        total = done + len(items)
        bar = self.bars.add_task(label, total=total, completed=done)
        for count, item in enumerate(items, done + 1):
            yield item
            self.bars.advance(bar)
            if not self.bars.console.is_terminal and 10 * count // total > 10 * (count - 1) // total:
                self.bars.console.print(f"{label}: {count}/{total}")

    def _is_time_to_save(self, is_last: bool) -> bool:
        is_due = is_last or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        self._saved_at = time.monotonic() if is_due else self._saved_at
        return is_due and not self.rank

    def _wait(self) -> None:
        if self.count > 1:
            dist.barrier()

    def _has(self, name: str) -> bool:
        return (self.work / f"{name}.safetensors").exists()

    def _save(self, name: str, tensors: _Tensors) -> None:
        with replacing(self.work / f"{name}.safetensors") as draft:
            save_file({key: x.detach().cpu().contiguous() for key, x in tensors.items()}, draft)

    def _load(self, name: str) -> _Tensors:
        with _readable(file := self.work / f"{name}.safetensors"):
            return load_file(file)


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except UNREADABLE:
        raise Damaged(file, "delete it, and repeat the command") from None


def _under(prefix: str, tensors: _Tensors) -> _Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _as_module(branches: _Branches) -> nn.Module:
    return nn.ModuleDict({str(block): branch for block, branch in branches.items()})


def _rounded(branches: _Branches) -> _Tensors:
    """The weights in bfloat16, which halves the file and moves a perplexity by less than 0.1%."""
    tensors = {name: x.cpu() for name, x in _as_module(branches).state_dict().items()}
    if not all(x.isfinite().all() for x in tensors.values()):
        raise InputError("the memories have diverged; try float32 or another rule, in another folder")
    return {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}


def _documents(name: str, texts: Iterable[str]) -> list[str]:
    documents = None if isinstance(texts, str | os.PathLike) else list(texts)
    if documents is None or not all(isinstance(text, str) for text in documents):
        raise TypeError(f"{name} must be a list of the documents' texts, as in [Path('a.txt').read_text()]")
    if documents and all(len(text) < 256 and os.path.isfile(text) for text in documents):  # noqa: PTH113
        raise InputError(f"{name} holds the names of files; give their texts, from fw.data.read_document")
    return documents
