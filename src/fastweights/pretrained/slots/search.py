"""Finding the slots that bear on a prediction, and the evidence by which the mixer weighs them.

Every slot is scored against every query in three ways:

    cosine    of the two keys: does the model expect the same here as it did there?
    order     Σ weightⱼ · [the j-th term before both is the same], for the nearest three
    overlap   the share of the query's terms that are near the slot, by rarity² and by closeness to each

Two lists of candidates are drawn. The best mainly by cosine and order continue familiar phrases. The best
mainly by overlap and cosine are the tokens of the sentences about the same thing, whatever their wording.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.pretrained.slots.table import BEFORE, PAST_SENTENCE, Slots, Vocabulary, key_scale

_BY_PHRASE, _BY_TOPIC = 40, 48
_ORDER = (0.1, 0.05, 0.05)
_PHRASE_OVERLAP, _TOPIC_COSINE = 0.4, 0.35
# The search leaves out of `overlap` the terms that are less rare than this. They are most of the work.
_LEAST_RARITY = 0.55
_RARITY_TOKENS, _RARITY_PRIOR = 30_000, 3_000
_GROUP = 32
# With more queries at a time, each temporary would be new memory from the system, which doubles the cost.
_QUERIES_AT_ONCE = 64
_ROWS_IN_CACHE = 4
_BESIDE = [0, 1, BEFORE]  # Of a slot's terms, the two before its value and the one after.


@dataclass(frozen=True)
class Queries:
    """The places at which the next token is wanted: the last few of a window."""

    keys: Tensor  # `[time, key size]`, int8
    log_probs: Tensor  # `[time, vocabulary]`, the model's own prediction
    text: Tensor  # the window's tokens up to the last of these places
    reach: int | None = None  # how many of those the model sees from each place, if not all

    @classmethod
    def of(cls, keys: Tensor, logits: Tensor, text: Tensor, reach: int | None) -> Self:
        """From the model's `logits` `[time, vocabulary]`, of any type."""
        if logits.requires_grad:
            return cls(keys, logits.float().log_softmax(1), text, reach)
        log_probs = torch.empty_like(logits, dtype=torch.float32)
        for rows, out in zip(_in_blocks(logits), _in_blocks(log_probs), strict=True):
            torch.log_softmax(rows.float(), 1, out=out)
        return cls(keys, log_probs, text, reach)

    @cached_property
    def entropy(self) -> Tensor:
        return torch.cat([_entropy(rows) for rows in _in_blocks(self.log_probs)])

    def losses(self, tokens: Tensor) -> Tensor:
        """`Slots.losses` `[time, 2]`, if `tokens` `[time]` come next at these places."""
        return torch.stack([-self.log_probs.gather(1, tokens[:, None])[:, 0], self.entropy], 1)


def surprises(logits: Tensor, tokens: Tensor) -> Tensor:
    """`Queries.losses` straight from `logits` `[time, vocabulary]`, where no search is wanted."""
    parts = []
    for rows, own in zip(_in_blocks(logits), _in_blocks(tokens), strict=True):
        log_probs = rows.float().log_softmax(1)
        parts.append(torch.stack([-log_probs.gather(1, own[:, None])[:, 0], _entropy(log_probs)], 1))
    return torch.cat(parts)


def _in_blocks(x: Tensor) -> list[Tensor]:
    """`x` in blocks of rows. On a CPU they are small, so that their temporaries stay in its cache."""
    groups = x.split(_QUERIES_AT_ONCE)
    if not x.is_cpu:
        return list(groups)
    # Threads would share a block of one row, which changes the last bits of its sum.
    return [rows for group in groups for rows in group.tensor_split(max(1, len(group) // _ROWS_IN_CACHE))]


def _entropy(log_probs: Tensor) -> Tensor:
    # Some models rule a token out with −∞, and 0 · ∞ would be NaN.
    return -torch.linalg.vecdot(log_probs.exp(), log_probs.clamp(min=-1e4))


class Search:
    """One search of `slots`, which may not be empty."""

    def __init__(self, slots: Slots, queries: Queries, vocabulary: Vocabulary) -> None:
        self.slots, self.queries, self.vocabulary = slots, queries, vocabulary
        self.rarity = rarity(slots.terms, vocabulary)
        # All that describes the queries' terms is `[time, BEFORE]`, the nearest first.
        self.tokens = vocabulary.before(queries.text, len(queries.keys))
        self.terms, self.closeness = vocabulary.context(self.tokens)
        self.weights = self.rarity[self.terms] ** 2 * self.closeness
        self.name_weights = self.weights * self.closeness * vocabulary.in_names(self.tokens)
        # The queries have few distinct terms. Each gets a row in small tables, and row 0 is for all others.
        distinct = self.terms.unique()
        self._row_of = torch.zeros_like(vocabulary.terms)
        self._row_of[distinct] = torch.arange(1, len(distinct) + 1, device=distinct.device)
        self._rows = len(distinct) + 1

    def candidates(self) -> Tensor:
        """The indices `[time, candidates]` of each query's best slots. Only a small table's are repeated."""
        if self.slots.size <= (count := _BY_PHRASE + _BY_TOPIC):
            every = torch.arange(count, device=self.terms.device) % self.slots.size
            return every.expand(len(self.terms), -1)
        lists = []
        for cosine, order, overlap in self.scores():
            by_phrase = _best(order.add_(cosine).add_(overlap, alpha=_PHRASE_OVERLAP), _BY_PHRASE)
            topic = overlap.add_(cosine, alpha=_TOPIC_COSINE).scatter_(0, by_phrase, -math.inf)
            lists.append(torch.cat([by_phrase, _best(topic, _BY_TOPIC)]).T)
        return torch.cat(lists)

    def scores(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Cosine, order and overlap, each `[slots, queries]`, for a few of the queries at a time."""
        slots, keys = self.slots, self.queries.keys
        lags = torch.arange(BEFORE, device=keys.device)
        by_order = torch.cat([self._table((lags == j) * weight) for j, weight in enumerate(_ORDER)])
        nearest = self._row_of[slots.terms[:, : len(_ORDER)]] + lags[: len(_ORDER)] * self._rows

        by_term = self._table(_shares(self.weights + self.name_weights))
        rows = (self._row_of * (self.rarity >= _LEAST_RARITY)).int()[slots.terms]
        slot, place = rows.nonzero(as_tuple=True)
        shared, near = rows[slot, place].long(), slots.closeness[slot, place] / 255
        starts = torch.searchsorted(slot, torch.arange(slots.size, device=keys.device))

        for some in torch.arange(len(keys), device=keys.device).split(_QUERIES_AT_ONCE):
            cosine = _products(slots.keys, keys[some]).mul_(key_scale(keys) ** -2)
            order = F.embedding_bag(nearest, by_order[:, some], mode="sum")
            overlap = F.embedding_bag(shared, by_term[:, some], starts, mode="sum", per_sample_weights=near)
            yield cosine, order, overlap

    def evidence(self, chosen: Tensor) -> Tensor:
        """What the mixer knows about each of the `chosen` slots: `[time, candidates, features]`.

        No feature is a token's identity or depends on the model's size, so one mixer serves every model.
        The factors only bring the features to a like size.
        """
        found = self.slots.take(chosen)
        # For each term near a slot, how far back the query has it, from 1. It is 0 if the query lacks it.
        lag_of = self._table(torch.arange(1, BEFORE + 1, device=chosen.device) * (self.closeness > 0)).T
        lags = lag_of.gather(1, self._row_of[found.terms].flatten(1)).view_as(found.terms)
        mentioned = lag_of.gather(1, self._row_of[self.vocabulary.terms[found.values]])
        features = [
            *self._likeness(found),
            *self._overlaps(found, lags),
            # A sentence's answer is the part of it that the query lacks.
            *(F.pad(self.closeness, (1, 0)).gather(1, x) for x in (mentioned, *lags[..., _BESIDE].unbind(2))),
            *self._about_slots(found),
            (self.queries.entropy / 3)[:, None],
            self.queries.log_probs.amax(1, keepdim=True) / 2,
            self.weights.sum(1, keepdim=True).log1p(),
            self.name_weights.sum(1, keepdim=True).log1p(),
            self.weights.new_tensor(math.log1p(256 / self.slots.size)),
        ]
        return torch.stack(torch.broadcast_tensors(*features)).permute(1, 2, 0)

    def _likeness(self, found: Slots) -> list[Tensor]:
        """How alike the two places are: by their keys, by the model's forecast, and by the last terms."""
        keys, vocabulary = self.queries.keys, self.vocabulary
        pairs = zip(_in_blocks(found.keys), _in_blocks(keys), strict=True)
        products = torch.cat([a.float() @ b.float()[:, :, None] for a, b in pairs])[..., 0]
        is_term = self.terms != vocabulary.nothing
        same = (found.terms[..., :BEFORE] == self.terms[:, None]) & is_term[:, None]
        run = same.float().cumprod(2)  # The exact match that ends at the slot.
        spaced = vocabulary.traits[self.tokens][..., 3]
        word_length = (spaced.cumsum(1) == 0).sum(1, keepdim=True) + 1
        return [
            3 * (products / key_scale(keys) ** 2),
            self.queries.log_probs.gather(1, found.values.long()).clamp(min=-25) / 5,
            run.sum(2).log1p(),
            (run @ self.rarity[self.terms][:, :, None] ** 2)[..., 0].log1p(),
            (run.sum(2) - word_length).clamp(-2, 1) / 2,  # From 0, it goes on with the same word or number.
            *same[..., :3].float().unbind(2),
        ]

    def _overlaps(self, found: Slots, lags: Tensor) -> list[Tensor]:
        """How much of the query is near the slot, in any order. `lags` are as in `evidence`."""

        def by_query_term(amounts: Tensor, side: slice) -> Tensor:
            """`amounts`, one for each of a slot's terms, at the places that those have in the query."""
            gathered = amounts.new_zeros(*lags.shape[:2], BEFORE + 1)
            return gathered.scatter_add_(2, lags[..., side], amounts[..., side])[..., 1:]

        close = found.closeness / 255
        in_sentence = (close > PAST_SENTENCE + 0.01).float()
        # Two terms that are side by side in both, such as a full name, say more than the two apart.
        steps = lags.diff(dim=2) * (lags[..., 1:] > 0) * (lags[..., :-1] > 0)
        paired = F.pad(torch.cat([steps[..., :BEFORE] == 1, steps[..., BEFORE:] == -1], 2), (0, 1))
        left, right, both = slice(BEFORE), slice(BEFORE, None), slice(None)
        before, after = by_query_term(close, left), by_query_term(close, right)
        present, pairs = (by_query_term(x, both).clamp(max=1) for x in (in_sentence, paired * in_sentence))

        weights, names, nearest = self.weights, self.name_weights, self.weights * self.closeness**4
        sums = [
            (before, [2 * _shares(weights), 2 * _shares(names)]),
            (before.square().square(), [3 * _shares(nearest), 2 * _shares(names)]),
            (after, [2 * _shares(weights), 2 * _shares(names)]),
            (present, [3 * _shares(weights), 3 * _shares(weights - names), 3 * _shares(names), names]),
            (1 - present, [-2 * names]),
            (pairs, [3 * _shares(weights), 2 * names]),
        ]
        overlaps = [x for matches, by in sums for x in (matches @ torch.stack(by, 2)).unbind(2)]
        unasked = self.rarity[found.terms] ** 2 * in_sentence * (lags == 0)
        return [*overlaps, -unasked[..., left].sum(2).log1p(), -unasked[..., right].sum(2).log1p()]

    def _about_slots(self, found: Slots) -> list[Tensor]:
        """What each slot is like, whatever it is asked."""
        vocabulary, values = self.vocabulary, found.values.long()
        age = self.slots.positions.max() - found.positions
        return [
            *(found.losses / 5).unbind(2),
            2 * self.rarity[vocabulary.terms[values]],
            *(2 * self.rarity[found.terms[..., _BESIDE]]).unbind(2),
            *vocabulary.traits[values].unbind(2),
            *vocabulary.traits[found.terms[..., 0]][..., [0, 2]].unbind(2),
            *(found.closeness[..., [0, BEFORE]] / 255).unbind(2),
            (values[:, :, None] == values[:, None, :]).sum(2).log() / 2,
            self._in_window(values),
            (age / 256).log1p().clamp(max=4) / 4,
        ]

    def _table(self, weights: Tensor) -> Tensor:
        """`[rows, time]`, each distinct term's weight in each query, from `weights` `[time, BEFORE]`."""
        weights = weights * (self.terms != self.vocabulary.nothing)
        table = weights.new_zeros(self._rows, len(self.terms))
        return table.scatter_add_(0, self._row_of[self.terms].T, weights.T)

    def _in_window(self, values: Tensor) -> Tensor:
        """Whether the model can see each of `values` `[time, candidates]`, and so could copy it by itself."""
        text, size = self.queries.text, len(self.queries.text) + 1
        places = torch.arange(size, device=text.device)
        # Sorted by token and then by place, the places that a token has within a range are side by side.
        codes, ends = (text * size + places[:-1]).sort().values, places[-len(values) :, None]
        starts = (ends - (self.queries.reach or size)).clamp(min=0)
        first, last = (torch.searchsorted(codes, values * size + bound) for bound in (starts, ends))
        return (last > first).float()


def rarity(terms: Tensor, vocabulary: Vocabulary) -> Tensor:
    """`[terms]`, from 0 to 1: a scaled −log of each term's frequency in the slots' `terms`. 1 is never."""
    # The values lean toward rare terms, as those are what is kept. The third term before them leans less.
    counts = torch.bincount(terms[:, 2], minlength=len(vocabulary.terms))
    # Counts are scaled to a text of one length. A short text counts as longer, or all in it would be common.
    return 1 - (counts * (_RARITY_TOKENS / (len(terms) + _RARITY_PRIOR))).log1p() / math.log(_RARITY_TOKENS)


def _shares(weights: Tensor) -> Tensor:
    """Each row of `weights` over its sum, and less than that if the row says little."""
    return weights / (weights.sum(1, keepdim=True) + 0.5)


def _products(slots: Tensor, queries: Tensor) -> Tensor:
    """`slots @ queries.T` of int8 keys. The sums stay below 2²⁴, so both ways give them exactly."""
    if slots.is_cpu and torch.cpu.get_capabilities().get("avx512_vnni"):
        return torch._int_mm(slots, queries.T).float()  # Four times as fast here, and slow elsewhere.
    return torch.cat([block.float() @ queries.float().T for block in slots.split(4096)])


def _best(scores: Tensor, count: int) -> Tensor:
    """As `scores.topk(count, dim=0).indices`, which is slow down a long column.

    The best rows are all in the `count` groups of rows that have the highest maxima.
    """
    groups = len(scores) // _GROUP
    if groups <= count:
        return scores.topk(count, dim=0).indices
    whole, steps = groups * _GROUP, torch.arange(_GROUP, device=scores.device)
    maxima = scores[:whole].unflatten(0, (groups, _GROUP)).amax(1)
    best = maxima.T.contiguous().topk(count, sorted=False).indices
    rest = torch.arange(whole, len(scores), device=scores.device).expand(len(best), -1)
    rows = torch.cat([(best[:, :, None] * _GROUP + steps).flatten(1), rest], 1)
    return rows.gather(1, scores.T.gather(1, rows).topk(count).indices).T
