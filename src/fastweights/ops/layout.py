"""Where each token stands in its document and its chunk, once padding and resets are accounted for.

A *position* `[batch]` counts each row's real tokens in its unfinished chunk. Reading one from a GPU would
make Python wait, so its value is noted on the side where all rows are known to agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fastweights.ops.fusing import wrapper_misfit

# For a position on a device: the value in all its rows, and the tensor's version when that was noted.
_NOTED = WeakTensorKeyDictionary()


def checked_flags(
    x: Tensor, mask: Tensor | None, reset: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """`mask` and `reset` as booleans that fit `x` `[batch, time, ...]`. Padding cannot start a document."""
    for name, flags in (("mask", mask), ("reset", reset)):
        if flags is not None and flags.shape != x.shape[:2]:
            raise ValueError(f"{name} must be [batch, time] = {list(x.shape[:2])}, got {list(flags.shape)}")
    mask = None if mask is None else mask.bool()
    if reset is not None:
        reset = reset.bool() if mask is None else reset.bool() & mask
    return mask, reset


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` with zeros where `mask`, which covers its leading dimensions, is False. NaN goes too."""
    return x if mask is None else torch.where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), x, 0)


def free_to_read(x: Tensor) -> bool:
    """Whether Python can look at `x` without waiting for a device or breaking a compiled graph."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def known(condition: Tensor) -> bool:
    """True only if `condition` holds and is free to read. It guards shortcuts."""
    return free_to_read(condition) and bool(condition)


def note_position(position: Tensor, value: int) -> Tensor:
    """Notes that all of `position` `[batch]` equals `value`, so that nobody need wait for it. Returns it."""
    # An inference tensor has no version, so a change to it would go unnoticed.
    if not (torch.compiler.is_compiling() or free_to_read(position) or position.is_inference()):
        _NOTED[position] = value, position._version
    return position


def noted_position(position: Tensor) -> int | None:
    if torch.compiler.is_compiling() or position not in _NOTED:
        return None
    value, version = _NOTED[position]
    return value if version == position._version else None


def first_position(batch: int, device: torch.device) -> Tensor:
    """The position `[batch]` of rows that have read nothing."""
    return note_position(torch.zeros(batch, dtype=torch.long, device=device), 0)


def span_size(x: Tensor, chunk_size: int) -> int:
    """Long inputs go in spans of this many tokens, so that the working memory does not grow with length.

    A CPU is fastest when a span fits its cache, and a GPU when there are few launches.
    """
    return chunk_size * (16 if x.device.type == "cpu" else 512)


def split_time(size: int, *xs: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """`xs`, each `[batch, time, ...]` or None, in pieces of at most `size` tokens."""
    time = max(x.shape[1] for x in xs if x is not None)
    if time <= size:  # Splitting into one piece would copy every gradient.
        return iter([xs])
    return zip(*(repeat(None) if x is None else x.split(size, 1) for x in xs), strict=False)


def join_time(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), 1)


def take(x: Tensor, index: Tensor) -> Tensor:
    """`x[row, index[row]]` for each row: `[batch, time, ...]` and `[batch, n]` give `[batch, n, ...]`."""
    offsets = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, (index + offsets).flatten()).unflatten(0, index.shape)


def token_ages(start: Tensor, time: int, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, Tensor]:
    """The real tokens of its document before each token `[batch, time]`, and after the last `[batch]`.

    `start` `[batch]` is that count at the first token.
    """
    real = start.new_ones(len(start), time) if mask is None else mask.long()
    seen = real.cumsum(1) - real
    origin = -start[:, None]
    if reset is not None and time:
        origin = torch.where(reset, seen, origin).cummax(1).values
    return seen - origin, real.sum(1) - origin[:, -1]


def at_first_token(rows: Tensor | None, time: int) -> Tensor | None:
    """A `reset` `[batch, time]` that restarts `rows` `[batch]`."""
    return None if rows is None or known(~rows.any()) else F.pad(rows[:, None], (0, time - 1))


def each_memory(x: Tensor, heads: int) -> Tensor:
    """`[batch, blocks, ...]` to `[blocks, batch × heads, ...]`."""
    return x.transpose(0, 1).repeat_interleave(heads, 1)


@dataclass(frozen=True)
class Blocks:
    """A batch's real tokens, dealt into blocks (chunks or segments) that restart with each document.

    Rows may have their edges in different places. A block fills from the left, and block 0 is what
    remains of the one that the previous call left unfinished. Blocks after a row's last are empty.
    """

    time: int
    mask: Tensor | None
    filled: Tensor  # [batch, blocks, width]: the slot holds a token
    restarts: Tensor | None  # [batch, blocks]: the block starts a document
    end_position: Tensor  # [batch]: tokens in the block left unfinished
    last: Tensor  # [batch]: the block of the row's last token
    token_of_slot: Tensor  # [batch, blocks × width]; 0 in an empty slot
    slot_of_token: Tensor  # [batch, time]
    in_place: bool  # the blocks are a plain reshape

    @classmethod
    def deal(
        cls,
        position: Tensor,
        time: int,
        size: int,
        mask: Tensor | None,
        reset: Tensor | None,
        single: bool = False,
    ) -> "Blocks":
        """Blocks of `size` for `time` tokens, in rows that are `position` `[batch]` tokens into a block.

        `single` promises that no row's real tokens go past the end of its first block.
        """
        batch, steps = len(position), torch.arange(time, device=position.device)
        real = torch.ones(batch, time, dtype=torch.bool, device=position.device) if mask is None else mask
        ages, end_age = token_ages(position, time, mask, reset)
        seen = real.cumsum(1) - real.long()
        block = (real & (ages % size == 0) & (seen > 0)).cumsum(1)
        slot = torch.where(block == 0, seen, ages % size) * real
        start = noted_position(position)
        if free_to_read(position) or (reset is not None and time > 1):
            count, width = int(block.max()) + 1, int(slot.max()) + 1
        else:  # the most that the rows can need
            furthest = size - 1 if start is None else start % size
            count, width = 1 if single else (furthest + time + size - 1) // size, min(size, time)
        slot_of_token = block * width + slot

        # Padding lands in one spare slot, which is dropped.
        token_of_slot = position.new_full((batch, count * width + 1), -1)
        token_of_slot.scatter_(1, torch.where(real, slot_of_token, count * width), steps.expand(batch, -1))
        token_of_slot = token_of_slot[:, :-1]
        filled = (token_of_slot >= 0).view(batch, count, width)
        token_of_slot = token_of_slot.clamp(min=0)

        restarts = None if reset is None else filled[:, :, 0] & take(reset, token_of_slot[:, ::width])
        in_place = known((real & (slot_of_token == steps)).all())
        ends = end_age % size, block[:, -1]
        if start is not None and mask is None and reset is None:
            in_place = start % size == 0 or count == 1
            note_position(ends[0], (start + time) % size)
        return cls(time, mask, filled, restarts, *ends, token_of_slot, slot_of_token, in_place)

    def split(self, x: Tensor) -> Tensor:
        """`[batch, time, ...]` to `[batch, blocks, width, ...]`, with zeros in empty slots."""
        _, count, width = self.filled.shape
        if not self.in_place:
            return zero_padding(take(x, self.token_of_slot).unflatten(1, (count, width)), self.filled)
        if spare := count * width - self.time:
            x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
        return x.unflatten(1, (count, width))

    def each(self, *xs: Tensor) -> Iterator[tuple[Any, ...]]:
        """Block by block: its `mask` `[batch, width]`, the rows `[batch]` that start a document with it, and
        its part of each of `xs`. The first two are None where they are known to change nothing.
        """
        restarts = repeat(None) if self.restarts is None else self.restarts.unbind(1)
        pieces = (self.split(x).unbind(1) for x in xs)
        known_full = self.time // self.filled.shape[2] if self.in_place else 0
        for i, (filled, rows, *parts) in enumerate(
            zip(self.filled.unbind(1), restarts, *pieces, strict=False)
        ):
            mask = None if i < known_full or known(filled.all()) else filled
            yield mask, None if rows is None or known(~rows.any()) else rows, *parts

    def gather(self, pieces: Sequence[Tensor]) -> Tensor:
        """`[batch, time, ...]`, from a result `[batch, width, ...]` for each block."""
        return self.join(torch.stack(list(pieces), 1))

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`, with zeros for padding."""
        x = x.flatten(1, 2)
        if not self.in_place:
            return zero_padding(take(x, self.slot_of_token), self.mask)
        return x if x.shape[1] == self.time else x[:, : self.time]

    def split_heads(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies `[batch, time, heads, dim]` to `[blocks, batch × heads, width, dim]`. A gate's dim is 1."""
        x = self.split(x if x.ndim == 4 else x[..., None]).permute(1, 0, 3, 2, 4)
        return x.to(dtype or x.dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)

    def join_heads(self, x: Tensor) -> Tensor:
        """`[blocks, batch × heads, width, ...]` to `[batch, time, heads, ...]`."""
        return self.join(x.unflatten(1, (len(self.filled), -1)).transpose(0, 1).transpose(2, 3))


class Lookback:
    """Looks back a few tokens: across calls, over padding, and never past a document's start.

    It moves a call's real tokens to the front of each row, so that a distance is a difference of indices.

    Attributes:
        ages: `[batch, time]`, how far back each moved token may look.
        end_age: `[batch]`, the same for the token that comes next.
    """

    def __init__(self, age: Tensor, time: int, mask: Tensor | None, reset: Tensor | None) -> None:
        self._order = None if mask is None else mask.argsort(dim=1, descending=True, stable=True)
        self._counts = None if mask is None else mask.sum(1, keepdim=True)
        ages, self.end_age = token_ages(age, time, mask, reset)
        self.ages = self.compact(ages)

    def compact(self, x: Tensor) -> Tensor:
        """`[batch, time, ...]`, with padding moved to the end."""
        return x if self._order is None else take(x, self._order)

    def restore(self, x: Tensor) -> Tensor:
        """The inverse of `compact`."""
        return x if self._order is None else take(x, self._order.argsort(1))

    def tail(self, stream: Tensor, keep: int) -> Tensor:
        """The last `keep` real tokens of `stream` (history, then this call), zero before the document."""
        if not stream.shape[1]:
            return stream.new_zeros(len(stream), keep, *stream.shape[2:])
        time = self.ages.shape[1]
        end = stream.shape[1] - time + (time if self._counts is None else self._counts)
        back = torch.arange(keep, 0, -1, device=stream.device).expand(len(stream), -1)
        return zero_padding(take(stream, (end - back).clamp(min=0)), back <= self.end_age[:, None])


# A matrix product hides later tokens behind zeros, and 0 × NaN is NaN. So a token that is not finite is
# replaced before the products, and whatever depends on it is made NaN afterwards. On a CPU, a clean call only
# pays for looking. Another device always takes both steps, as looking would wait for it.


def lengths(x: Tensor) -> Tensor:
    """Along the last dimension. They are finite only if `x` is, and its products with itself too."""
    return torch.linalg.vector_norm(x.detach(), dim=-1, dtype=torch.promote_types(x.dtype, torch.float32))


def none_of(flags: Tensor) -> bool:
    """True only if no flag is set, and that is free to see."""
    return not wrapper_misfit(flags) and known(~flags.any())


def latest(flags: Tensor) -> Tensor:
    """For each token of `flags` `[batch, time, ...]`, the time of the last one so far that is set, or −1."""
    times = torch.arange(flags.shape[1], device=flags.device).view(-1, *[1] * (flags.ndim - 2))
    return torch.where(flags, times, -1).cummax(1).values


def spoil(x: Tensor, flags: Tensor) -> Tensor:
    """`x` with NaN where `flags`, which covers its leading dimensions, is set."""
    flags = flags.view(*flags.shape, *[1] * (x.ndim - flags.ndim))
    return x + torch.where(flags, torch.nan, 0).to(x.dtype)
