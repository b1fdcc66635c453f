"""The table that ends a conversion: the memory beside its controls, on held-out text."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.terminal import table_lines
from fastweights.pretrained.adapter.calls import MemoryStates
from fastweights.pretrained.adapter.file import StoredMemory
from fastweights.pretrained.adapter.saving import attach_stored
from fastweights.pretrained.anatomy import weight_sharing_copy
from fastweights.pretrained.sliding import SPAN
from fastweights.pretrained.slots.memory import DEFAULT_CAPACITY

WINDOW, FULL = "The window alone", "Full attention"
NO_WRITES, WIDER = "The same branch, trained without neural writes", "A wider window, of as many bytes"
PAIRS = "Kept pairs alone, of as many bytes"
MEMORY, SLOTS, BOTH = "The memory", "Slots", "The memory and slots"


class Score(NamedTuple):
    perplexity: float
    cache_bytes: int  # after the longest text


@dataclass(frozen=True)
class Report:
    """Each variant's `Score`, by name, over the `scored` tokens that lie beyond a text's first window."""

    scores: dict[str, Score]
    scored: int

    def closed(self, name: str) -> float:
        """The share that a variant closes of the gap in loss between the window and full attention."""
        own, window, full = (math.log(self.scores[each].perplexity) for each in (name, WINDOW, FULL))
        return (window - own) / (window - full) if window > full else math.nan

    def __str__(self) -> str:
        rows = [(f"On {self.scored:,} held-out tokens", "Perplexity", "Gap closed", "Cache")]
        for name, (perplexity, size) in self.scores.items():
            closed = "" if math.isnan(share := self.closed(name)) else f"{share:.0%}"
            rows.append((name, f"{perplexity:.2f}", closed, f"{size / 1e6:.1f} MB"))
        return "\n".join(table_lines(rows, right=[1, 2, 3]))


def variants(
    base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, memory: StoredMemory, control: StoredMemory
) -> dict[str, Callable[[], Any]]:
    """What makes each row's model. They share the weights of `base`, which stays as it is."""
    window, capacities = memory.settings["window"], memory.settings["capacities"]
    assert window is not None
    largest = max((size for sizes in capacities for size in sizes), default=0)

    def make(stored: StoredMemory, slots: bool = False) -> Any:
        options: Any = dict(slots=DEFAULT_CAPACITY, tokenizer=tokenizer) if slots else {}
        return attach_stored(weight_sharing_copy(base), stored, **options)

    def bare(size: int) -> StoredMemory:
        changes: Any = {"layers": [], "key_sizes": [], "capacities": [], "window": size}
        return memory._replace(settings=memory.settings | changes)

    def pairs_alone(factor: float) -> StoredMemory:
        """The control's tables, `factor` times as large."""
        own = {n: sizes for n, sizes in zip(memory.settings["layers"], capacities, strict=True) if any(sizes)}
        larger = [[math.ceil(factor * size) for size in sizes] for sizes in own.values()]
        changes: Any = {"layers": list(own), "key_sizes": [[]] * len(own), "capacities": larger}
        # The biases were trained beside a branch, so these start again from zero.
        tensors = {name: x * (not name.endswith(".bias")) for name, x in control.tensors.items()}
        return control._replace(settings=control.settings | changes, tensors=tensors)

    def most_bytes(stored: StoredMemory) -> int:
        full = window + 2 + largest
        return losses(make(stored), torch.zeros(full, dtype=torch.long))[1]

    ours, plain = (cache(partial(most_bytes, stored)) for stored in (memory, bare(window)))

    def more_pairs() -> Any:
        return make(pairs_alone((ours() - plain()) / (most_bytes(pairs_alone(1)) - plain())))

    return {
        WINDOW: partial(make, bare(window)),
        NO_WRITES: partial(make, control),
        WIDER: lambda: make(bare(math.ceil((window + 1) * ours() / plain()) - 1)),
        **({PAIRS: more_pairs} if largest else {}),
        MEMORY: partial(make, memory),
        SLOTS: partial(make, bare(window), slots=True),
        BOTH: partial(make, memory, slots=True),
        FULL: lambda: base,
    }


def compare(
    models: Iterable[tuple[str, Callable[[], Any]]], samples: Sequence[Tensor], window: int
) -> Report:
    """`models` are items of `variants`, and each sample is `[time]`."""
    scores = {}
    for name, make in models:
        each, sizes = zip(*map(partial(losses, make()), samples), strict=True)
        beyond = torch.cat([own[window:] for own in each])
        scores[name] = Score(beyond.double().mean().exp().item(), max(sizes))
    return Report(scores, len(beyond))


@torch.no_grad()
def losses(model: Any, ids: Tensor) -> tuple[Tensor, int]:
    """The loss on each of `ids` `[time]` but the first, and the bytes in the cache after them."""
    ids, cache, parts = ids.to(model.device), None, []
    for start in range(0, len(ids), SPAN):
        output = model(ids[None, start : start + SPAN], cache=cache, use_cache=True)
        targets, cache = ids[start + 1 : start + SPAN + 1], output.cache
        parts.append(F.cross_entropy(output.logits[0, : len(targets)].float(), targets, reduction="none"))
    return torch.cat(parts).cpu(), cache_bytes(cache)


def cache_bytes(cache: Any) -> int:
    """Of a base's own cache, or of one whose attention slides."""
    tensors: list[Any] = []
    for layer in cache.layers:
        tensors += [layer.keys, layer.values]
        for state in layer.states.values() if isinstance(layer, MemoryStates) else ():
            state._map(tensors.append)
    return sum(x.nbytes for x in tensors if x is not None)
