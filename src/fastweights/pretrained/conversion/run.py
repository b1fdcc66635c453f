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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.progress import Progress
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fastweights.common.checks import check_choice, check_flags, check_sizes
from fastweights.common.devices import is_fast_at_bfloat16, process_group
from fastweights.common.errors import InputError
from fastweights.common.files import replacing, write_whole
from fastweights.common.integrity import CONVERSION_WORK, UNREADABLE, Damaged
from fastweights.common.terminal import escaped, progress_bars
from fastweights.memories import MEMORIES
from fastweights.ops import workload
from fastweights.pretrained.adapter.attach import DEFAULT_WINDOW, has_memory, head_settings, make_branches
from fastweights.pretrained.adapter.attention import RULES, HeadBranch
from fastweights.pretrained.adapter.file import AdapterSettings, StoredMemory, holds_adapter
from fastweights.pretrained.adapter.saving import identify_base
from fastweights.pretrained.anatomy import short_text_limit
from fastweights.pretrained.conversion import fitting
from fastweights.pretrained.conversion.blocks import Blocks
from fastweights.pretrained.conversion.choosing import Needs, choose_sizes, measure_needs
from fastweights.pretrained.conversion.report import Report, compare, variants
from fastweights.pretrained.conversion.samples import draw_samples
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


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that decides a conversion's result. A stopped one goes on only under the same plan."""

    weights: str
    samples: str
    window: int
    length: int
    steps: int
    joint_steps: int
    rule: str
    keep_pairs: bool
    dtype: str
    seed: int


def convert(
    base: str | os.PathLike[str],
    texts: Iterable[str],
    out: str | os.PathLike[str],
    *,
    held_out: Iterable[str] = (),
    window: int = DEFAULT_WINDOW,
    length: int | None = None,
    tokens: int = 131_072,
    steps: int = 100,
    joint_steps: int = 32,
    rule: str = "delta",
    keep_pairs: bool = True,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    progress: bool = True,
) -> Report | None:
    """Gives `base` a sliding window, trains memories to stand in for the rest, and saves them in `out`.

    `load_memory` takes that folder. The same call goes on with a conversion that was stopped.

    Args:
        base: the folder or Hugging Face name of a model like Llama, Qwen3, Mistral or Gemma 3.
        texts: the documents themselves. Those shorter than two windows are left out.
        held_out: documents for the report. By default, a few of `texts`.
        window: the tokens that attention still sees. What lies beyond takes about as many bytes.
        length: the most tokens in a sample. By default 4,096, or the model's limit.
        tokens: how much of the texts to use.
        steps: for each block, of one sample each.
        joint_steps: for a last stage, which trains the memories together on the base's predictions.
        rule: as in `attach_memory`.
        keep_pairs: lets the heads that copy keep some keys and values. Otherwise all memory is neural.
        dtype: the base's type. "auto" is bfloat16 where the device is fast at it, and otherwise float32.

    Returns:
        The held-out perplexities of the memory and its controls. Under torchrun, only the first process does.
    """
    out, name = Path(out), str(Path(base).resolve()) if Path(base).is_dir() else os.fspath(base)
    texts, held_out = _documents("texts", texts), _documents("held_out", held_out)
    check_sizes(2, window=window)
    check_sizes(tokens=tokens, steps=steps, length=1 if length is None else length)
    check_sizes(0, joint_steps=joint_steps, seed=seed)
    check_choice("rule", rule, RULES)
    check_flags(keep_pairs=keep_pairs)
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
        model, tokenizer = load_pretrained(name, device="cpu", dtype=(dtype := _dtype(dtype, place)))
        if has_memory(model):
            raise InputError(f"{escaped(name)} has a memory already; give its base")
        limit = short_text_limit(model)
        if not window + 2 < (length := length or min(_LENGTH, limit or _LENGTH)) <= (limit or length):
            raise InputError(
                f"a sample has {length} tokens, but must exceed the window of {window} by 3 or more, and fit "
                f"the model's {limit} positions; change the window or the length"
            )
        blocks = Blocks(model, length, place)
        if all((seen.own_window or length) <= window for seen in blocks.heads):
            raise InputError(
                f"the attention of {escaped(name)} sees no further than {window} tokens; lower the window"
            )
        sizes = dict(window=window, length=length, seed=seed)
        samples, unseen = draw_samples(tokenizer, texts, held_out, tokens=tokens, **sizes)
        identity = identify_base(name, model)
        digest = ids_digest(torch.cat(samples).tolist())
        plan = Plan(
            weights=identity.weights,
            samples=digest,
            steps=steps,
            joint_steps=joint_steps,
            rule=rule,
            keep_pairs=keep_pairs,
            dtype=dtype,
            **sizes,
        )

        with progress_bars(hidden=rank > 0 or not progress) as bars:
            run = Conversion(out / CONVERSION_WORK, plan, blocks, samples, bars, rank, count)
            needs = run.measure()
            settings = run.settings(model, needs)
            both: list[Any] = [settings, settings | {"memory": settings["memory"] | {"writes": False}}]
            fitted = run.fit([partial(make_branches, model, each) for each in both], needs)
            if rank:
                return None
            stored = [StoredMemory(identity, own, _rounded(x)) for own, x in zip(both, fitted, strict=True)]
            stored[0].write(out)
            stored[1].write(out / CONTROL)
            makers = list(variants(model.to(place), tokenizer, *stored).items())
            report = compare((makers[n] for n in run.shown("Scoring", range(len(makers)))), unseen, window)
    about = {"format_version": _FORMAT_VERSION, "base": name, "tokens": sum(map(len, samples))}
    scores = {"scored": report.scored, "scores": {row: x._asdict() for row, x in report.scores.items()}}
    write_whole(out / REPORT_FILE, json.dumps(about | asdict(plan) | scores, indent=2).encode())
    shutil.rmtree(out / CONVERSION_WORK)
    return report


class Conversion:
    """The stages. Each keeps its results in the folder `work`, and skips what it finds there."""

    def __init__(
        self,
        work: Path,
        plan: Plan,
        blocks: Blocks,
        samples: list[Tensor],
        bars: Progress,
        rank: int,
        count: int,
    ) -> None:
        self.work, self.plan, self.blocks, self.samples = work, plan, blocks, samples
        self.bars, self.rank, self.count, self._saved_at = bars, rank, count, time.monotonic()
        file, wanted = work / "plan.json", {"format_version": _FORMAT_VERSION} | asdict(plan)
        self._wait()  # No process may find a folder half made.
        if not file.exists():
            work.mkdir(parents=True, exist_ok=True)
            write_whole(file, json.dumps(wanted).encode())
        with _readable(file):
            differing = [
                name for name, value in wanted.items() if json.loads(file.read_bytes())[name] != value
            ]
        if differing:
            raise InputError(
                f"{escaped(work.parent)} holds a stopped conversion that differs in its "
                f"{', '.join(differing)}; repeat its command, or choose another folder"
            )

    def measure(self) -> Needs:
        chosen = self.samples[:_RANKING_SAMPLES]
        for number in self.shown("Ranking the heads", range(self.rank, len(chosen), self.count)):
            if not self._has(f"needs-{number}"):
                self._save(
                    f"needs-{number}", measure_needs(self.blocks, chosen[number], self.plan.window)._asdict()
                )
        self._wait()
        each = [self._load(f"needs-{number}") for number in range(len(chosen))]
        worth, metric = (torch.stack([own[name] for own in each]).sum(0) for name in Needs._fields)
        # A block whose own window is no wider loses nothing itself.
        is_cut = [(seen.own_window or self.plan.length) > self.plan.window for seen in self.blocks.heads]
        return Needs(worth * torch.tensor(is_cut)[:, None], metric)

    def settings(self, model: Any, needs: Needs) -> AdapterSettings:
        window, rule, shape = self.plan.window, self.plan.rule, self.blocks.heads[0].shape
        is_linear = rule not in MEMORIES or "structure" not in MEMORIES[rule].keywords
        key_sizes, capacities = choose_sizes(needs.worth, window, shape, is_linear, self.plan.keep_pairs)
        if not key_sizes or not needs.worth.isfinite().all():
            raise InputError(
                "the window changes none of the model's predictions, or they are not finite; try float32"
            )
        key_sizes = {block: [0] * shape[0] for block in capacities} | key_sizes
        settings = head_settings(model, shape, key_sizes, window, {"rule": rule})
        if capacities:
            settings["capacities"] = [capacities.get(block, [0] * shape[1]) for block in settings["layers"]]
            seen = (self.blocks.heads[block].own_window or self.plan.length for block in capacities)
            settings["reach"] = min(_REACH * window, min(self.plan.length, *seen) - 1)
        return settings

    def fit(self, makers: list[Callable[[], list[HeadBranch]]], needs: Needs) -> list[nn.ModuleDict]:
        """The trained memories and their controls, each by block, from what makes their new branches."""
        both = []
        for make in makers:
            torch.manual_seed(self.plan.seed)
            both.append(
                nn.ModuleDict({str(branch.block): branch for branch in make()}).to(self.blocks.device)
            )
        targets = self._fit_each_block(both, needs)
        below = needs.worth.abs().sum(1).cumsum(0) / needs.worth.abs().sum()
        for name, branches in zip(("memory", "control"), both, strict=True):
            for block, branch in list(branches.items())[:-1]:
                branch.requires_grad_(bool(below[int(block)] > _FROZEN_WORTH))
            self._fit_together(name, branches, targets)
        return both

    def _fit_each_block(self, both: list[nn.ModuleDict], needs: Needs) -> list[Tensor]:
        """Returns the base's last hidden states for each sample."""
        plan, blocks, own = self.plan, self.blocks, list(both[0])[self.rank :: self.count]
        pairs = {block: nn.ModuleList([branches[block] for branches in both]) for block in both[0]}
        missing = [int(block) for block in own if not self._has(f"block-{block}")]
        first, hidden = 0, []
        if self._has("hidden"):
            stored = self._load("hidden")
            # The first process saves them, and may have been ahead of this one.
            if (reached := int(stored["block"])) <= min(missing, default=reached):
                first, hidden = reached, [stored[str(index)] for index in range(len(self.samples))]
        hidden = hidden or [blocks.embed(ids) for ids in self.samples]

        for number in self.shown("Fitting the blocks", range(first, len(blocks)), done=first):
            pair: Any = pairs[str(number)] if number in missing else None
            lessons = fitting.Lessons(plan.window, keeps_pairs=bool(pair and pair[0].kept))
            observe = lessons.add if pair else None
            with torch.no_grad():
                for index, x in enumerate(hidden):
                    hidden[index] = blocks.run(number, x, plan.length, observe=observe).cpu()
            if pair:
                fitting.fit_gates(pair[0], lessons, needs.worth[number], plan.seed)
                pair[1].kept.load_state_dict(pair[0].kept.state_dict())
                lessons.attend_to_kept(pair[0])
                for branch in pair:
                    fitting.fit_block(branch, lessons, needs.metric[number], plan.steps, plan.seed + number)
                self._save(f"block-{number}", pair.state_dict())
            if self._is_time_to_save(number + 1 == len(blocks)):
                named = {str(index): x for index, x in enumerate(hidden)}
                self._save("hidden", named | {"block": torch.tensor(number + 1)})
        self._wait()
        for block, pair in pairs.items():
            pair.load_state_dict(self._load(f"block-{block}"))
        return hidden

    def _fit_together(self, name: str, branches: Any, targets: list[Tensor]) -> None:
        steps, optimizer, first = self.plan.joint_steps, fitting.adam(branches.parameters()), 0
        if not steps:
            return
        if self._has(name):
            stored = self._load(name)
            first = int(stored["step"])
            branches.load_state_dict(_under("weights.", stored))
            saved = optimizer.state_dict()
            moments = {n: _under(f"adam.{n}.", stored) for n in saved["param_groups"][0]["params"]}
            optimizer.load_state_dict(saved | {"state": {n: own for n, own in moments.items() if own}})
        self._wait()  # All must have read the same step before the first process saves a later one.

        order = fitting.shuffled(len(self.samples), self.plan.seed)
        own = islice(order, first * self.count + self.rank, None, self.count)
        by_block = {int(block): branch for block, branch in branches.items()}
        for step in self.shown(f"Training the {name} as a whole", range(first, steps), done=first):
            index = next(own)
            fitting.pull_together(
                self.blocks, by_block, self.samples[index], targets[index], self.plan.window
            )
            for parameter in branches.parameters() if self.count > 1 else ():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(self.count))
            fitting.take_step(optimizer, fitting.JOINT_RATE, step, steps)
            if self._is_time_to_save(step + 1 == steps):
                state = optimizer.state_dict()["state"]
                tensors = {f"adam.{n}.{key}": x for n, own in state.items() for key, x in own.items()}
                self._save(
                    name, tensors | branches.state_dict(prefix="weights.") | {"step": torch.tensor(step + 1)}
                )

    def shown(self, label: str, numbers: range, done: int = 0) -> Iterator[int]:
        """`numbers`, with a progress bar. A log file cannot show one, so it gets a line for each tenth."""
        total = done + len(numbers)
        bar = self.bars.add_task(label, total=total, completed=done)
        for count, number in enumerate(numbers, done + 1):
            yield number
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

    def _save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        with replacing(self.work / f"{name}.safetensors") as draft:
            save_file({key: x.detach().cpu().contiguous() for key, x in tensors.items()}, draft)

    def _load(self, name: str) -> dict[str, Tensor]:
        with _readable(file := self.work / f"{name}.safetensors"):
            return load_file(file)


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except UNREADABLE:
        raise Damaged(file, "delete it, and repeat the command") from None


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _rounded(branches: nn.Module) -> dict[str, Tensor]:
    """The weights in bfloat16, which halves the file and moves a perplexity by less than 0.1%."""
    tensors = {name: x.cpu() for name, x in branches.state_dict().items()}
    if not all(x.isfinite().all() for x in tensors.values()):
        raise InputError(
            "the memories have diverged; start again in another folder, with float32 or another rule"
        )
    return {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}


def _documents(name: str, texts: Iterable[str]) -> list[str]:
    documents = None if isinstance(texts, str | os.PathLike) else list(texts)
    if documents is None or not all(isinstance(text, str) for text in documents):
        raise TypeError(
            f"{name} must be a list of the documents' texts, as in [Path('book.txt').read_text()]"
        )
    if documents and all(len(text) < 256 and os.path.isfile(text) for text in documents):  # noqa: PTH113
        raise InputError(
            f"{name} holds the names of files; give their texts, as fw.data.read_document reads them"
        )
    return documents


def _dtype(name: str, device: torch.device) -> str:
    return name if name != "auto" else "bfloat16" if is_fast_at_bfloat16(device) else "float32"
