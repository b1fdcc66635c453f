"""The write gate: what becomes of a text that is offered to `Tenant.remember`.

`write`, in the last section, takes these steps:

1. If the tenant already holds the text, that item is strengthened, and nothing is stored.
2. The text gets a surprise from 0 to 1, from signals that compare it with the latest items. As in Titans,
   surprise has momentum: part of it carries over to the next text.
3. Untrusted text goes to quarantine. Under a budget, a text that is not surprising enough is refused, and a
   further line of a log has no surprise at all.
4. Otherwise it is stored, if its tier has room, and it supersedes the item that it corrects.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.embedding import Background
from fastweights.store.index.mirror import QUARANTINED, Mirror
from fastweights.store.items import (
    DAY,
    HOUR,
    PAUSE,
    TIERS,
    Record,
    Remembered,
    TierName,
    Trust,
    aged_from,
    check_may_change,
    may_change,
    new_id,
)
from fastweights.store.labels import labels_of
from fastweights.store.lifecycle import Records, make_room, promote, reading_before_step_back
from fastweights.store.search.pool import Pool
from fastweights.store.texts.credentials import mask_warnings
from fastweights.store.texts.terms import asks, wording
from fastweights.store.writing.repeats import conflicts, copies, is_routine
from fastweights.store.writing.surprise import memory_error, text_signals

# A text is compared with this many of the latest visible items. The gate keeps no model of its own, so an
# erased item leaves no trace in it.
_WINDOW = 128

_WEIGHTS = {"words": 0.15, "memory": 0.45, "details": 0.4}
_RECENT_SCORES = 100
_MOST_EXCESS = 10
# In a full quarantine, a text that has waited this long gives up its room.
_MOST_QUARANTINED, _LONG_WAIT = 1000, 30 * DAY


@dataclass(frozen=True)
class Gate:
    """The gate's settings.

    Attributes:
        budget: the share of new texts to keep. None keeps them all.
        weights: of the gate's own signals, by name. They sum to 1.
        momentum: the share of a text's surprise that the next text has at least.
    """

    budget: float | None = None
    weights: Mapping[str, float] = field(default_factory=lambda: _WEIGHTS)
    momentum: float = 0.5

    def surprise(self, own: dict[str, float], callers: dict[str, float], before: float) -> float:
        """`max(1 − (1 − Σ weight · own) · Π (1 − caller's), momentum · before)`, from 0 to 1.

        `before` is the previous text's surprise. Any one of the caller's signals can make the result 1.
        """
        score = sum(weight * own[name] for name, weight in self.weights.items())
        expected = (1 - score) * math.prod(1 - signal for signal in callers.values())
        return min(1.0, max(1 - expected, self.momentum * before))


@dataclass
class GateState:
    """What the gate carries from one write to the next. It holds no words, and an erasure resets it.

    Attributes:
        time, surprise, asked: when the previous text came, its surprise, and whether it was a question.
        scores: the latest surprises under a budget.
        excess: how many more texts were kept than the budget allows.
    """

    time: float = 0.0
    surprise: float = 0.0
    asked: bool = False
    scores: list[float] = field(default_factory=list)
    excess: float = 0.0

    def resume(self, now: float) -> None:
        """After a pause, the previous text no longer counts."""
        if abs(now - self.time) > PAUSE:
            self.surprise, self.asked = 0.0, False
        self.time = now

    def admits(self, surprise: float, budget: float, needed: bool) -> bool:
        """Whether to keep a text under a budget. One that is `needed` is always kept, and counts against it.

        Another is kept if its surprise is in the top `share` of the latest 100, where

            share = clip(budget · (1 − excess / 10), budget / 4, 1)

        So the gate gets stricter while it is over its budget, and more lenient while it is under.
        """
        self.scores = [*self.scores, surprise][-_RECENT_SCORES:]
        # Without the lower limit, a run of needed texts would shut out every new one.
        share = np.clip(budget * (1 - self.excess / _MOST_EXCESS), budget / 4, 1)
        ranks = share > 0 and surprise > 0 and surprise >= np.quantile(self.scores, 1 - share)
        kept = bool(needed or ranks or budget == 1)
        self.excess = float(np.clip(self.excess + kept - budget, -_MOST_EXCESS, _MOST_EXCESS))
        return kept


# Deciding


_STORED = ("new", "correction", "changed", "quarantined")


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A text that is offered, with the checked arguments of `remember` and the caller's signals.

    Attributes:
        labels: those of the session, tags and metadata that were given. A correction inherits the others.
        id: for the new item, if it is not to have a random one.
    """

    text: str
    tier: TierName | None
    source: str
    trust: Trust
    supersedes: str | None
    amends: str | None
    time: float | None
    labels: dict[str, Any]
    signals: dict[str, float]
    id: str | None = None


def write(
    records: Records, gate: Gate, offer: Offer, vector: np.ndarray, background: Background
) -> Remembered:
    """Decides what becomes of `offer`, and carries that out. The module's docstring lists the steps."""
    mirror = records.mirror()
    promote(records, mirror)
    corrected = _corrected(records, offer)
    new = _record(offer, corrected, records.now)
    # An item that the writer may not supersede stays current, beside its amendment.
    tier, old = new.tier, corrected if corrected and may_change(new.trust, corrected) else None

    visible, state = mirror.visible(records.now), GateState(**records.gate())
    state.resume(new.created)
    said = gate.budget is not None and any(copies(records, new))
    alike = copies(records, new, near=new.created if _is_event(new) else None)
    held = [copy for copy in alike if not (records.lapse(copy) or _recurs(records, copy, new))]
    pool = Pool(records, mirror, visible, background)
    near, reworded = conflicts(pool, new, vector, corrected.text if corrected else None)
    same = None if corrected else next((copy for copy in held if _is_repeat(copy, new)), None)
    if same:
        reason, signals = _count_repeat(records, mirror, same, new), {}
    else:
        window = pool.latest(_WINDOW)
        signals = _own_signals(pool, window, offer.text, vector, state.asked)
        if routine := gate.budget is not None and not said and is_routine(records, mirror, window, new):
            signals = dict.fromkeys(signals, 0.0)
        new.surprise = gate.surprise(signals, offer.signals, 0 if routine else state.surprise)
        if not corrected and (old := _less_trusted(held, new)):
            new.tier = max(new.tier, old.tier, key=TIERS.index)
        # A budget never drops a correction, a changed fact, another occurrence or a procedure.
        needed = bool(corrected or old or (near and not routine) or said) or tier == "procedural"
        if offer.trust == "untrusted":
            reason = _quarantine(records, mirror)
        elif gate.budget is not None and not state.admits(new.surprise, gate.budget, needed):
            reason = "budget"
        # A correction within a tier takes the old item's place, so it needs no room.
        elif (old and old.tier == new.tier) or make_room(records, mirror, new.tier, new.trust):
            reason = "correction" if corrected or old else "changed" if near or reworded else "new"
        else:
            reason = "full"

    if stored := reason in _STORED:
        if old:
            _replace(records, old, new)
        records.backdate(new, reading_before_step_back(records, mirror))
        records.insert(new, vector)
        records.log("quarantined" if reason == "quarantined" else "stored", new, offer.source)
    else:
        records.count_refusal(tier, reason)
    # Untrusted text must not steer what is kept after it.
    if offer.trust != "untrusted":
        state.surprise, state.asked = new.surprise, asks(offer.text)
        records.save_gate(vars(state))
    return Remembered(
        stored=stored,
        id=new.id if stored else same.id if same and reason == "repeat" else None,
        reason=reason,
        surprise=new.surprise,
        signals=signals | offer.signals,
        conflicts=(*near, *reworded),
        warnings=mask_warnings(offer.text, offer.source, offer.labels),
    )


def update(
    records: Records, gate: Gate, old: Record, offer: Offer, vector: np.ndarray, background: Background
) -> None:
    """A correction in which the new version takes over the id of `old`, which gets another."""
    _check_correctable(records, old)
    records.rename(old, old_id := new_id())
    records.log("updated", replace(old, id=old_id), offer.source)
    write(records, gate, replace(offer, supersedes=old_id, id=old.id), vector, background)


def _record(offer: Offer, corrected: Record | None, now: float) -> Record:
    tier = offer.tier or (corrected.tier if corrected else "episodic")
    if tier == "procedural" and offer.trust != "trusted":
        raise InputError("only a trusted source can write a procedural item; choose another tier")
    new = Record.new(offer.text, tier, offer.source, offer.trust, now)
    if corrected:
        new = replace(new, supersedes=corrected.id, **labels_of(corrected))
    if offer.time is not None:
        # It still ages from now, or an old note could expire at once.
        new.created, new.valid_from = offer.time, new.valid_from and min(now, offer.time)
    return replace(new, id=offer.id or new.id, **offer.labels)


def _own_signals(
    pool: Pool, window: np.ndarray, text: str, vector: np.ndarray, answers: bool
) -> dict[str, float]:
    """`words`, `details` and `memory`, against the items in the slots `window`."""
    signals = text_signals(
        text, partial(pool.records.count_having, pool["number"][window]), len(window), answers
    )
    if not len(window):
        return signals | {"memory": 1.0}
    vector, history = map(pool.background.removed, (vector, pool.vectors(window)))
    return signals | {"memory": memory_error(vector, history)}


def _corrected(records: Records, offer: Offer) -> Record | None:
    """The item that `offer` supersedes or amends, if any. Raises if it cannot."""
    if (id := offer.supersedes if offer.amends is None else offer.amends) is None:
        return None
    old = records.get(id)
    if offer.amends is None or offer.trust == "untrusted" or old.tier == "procedural":
        check_may_change(offer.trust, old, "supersede")
    _check_correctable(records, old)
    return old


def _check_correctable(records: Records, old: Record) -> None:
    if old.state != "current":
        current = [printable(record.id) for record in records.versions(old) if record.state == "current"]
        remedy = f"supersede {current[0]}, its current version" if current else "write the text as a new item"
        raise InputError(f"the item {printable(old.id)} is {old.state}; {remedy}")
    if records.lapse(old):
        raise InputError(
            f"the item {printable(old.id)} is expired; revive it, or write the text as a new item"
        )


def _is_event(new: Record) -> bool:
    return new.tier == "episodic" and new.trust != "untrusted"


def _recurs(records: Records, copy: Record, new: Record) -> bool:
    """Whether `new` is a later occurrence of an event that was promoted. `copies` leaves out the others."""
    is_later = _is_event(new) and abs(new.created - copy.created) > PAUSE
    return is_later and bool(records.events_of(copy.id, "promoted"))


def _is_repeat(copy: Record, new: Record) -> bool:
    """Whether `new` needs no item of its own, given `copy`, which has the same wording."""
    if new.trust == "untrusted":
        # Each source has its own place in quarantine, so that revoking one leaves the others'.
        return copy.state == "current" or copy.source == new.source
    if copy.state != "current":
        return False
    # A more trusted writer replaces the copy. A less trusted one may not move it to a longer-lived tier, so
    # it gets its own item if it asks for one.
    return copy.trust == new.trust or not (may_change(new.trust, copy) or _outlasts(new, copy))


def _less_trusted(held: list[Record], new: Record) -> Record | None:
    """A less trusted copy, which `new` supersedes. Left alone, it would survive a correction of `new`."""
    return next((copy for copy in held if copy.state == "current" and may_change(new.trust, copy)), None)


def _outlasts(one: Record, other: Record) -> bool:
    return TIERS.index(one.tier) > TIERS.index(other.tier)


def _count_repeat(records: Records, mirror: Mirror, same: Record, new: Record) -> str:
    """Strengthens `same`, and moves it to the tier of `new` if that lasts longer. Returns the reason."""
    if new.trust == "untrusted":
        return "repeat"
    tier = max(new.tier, same.tier, key=TIERS.index)
    if tier != same.tier and not make_room(records, mirror, tier, new.trust):
        return "full"
    written = records.now if may_change(new.trust, same) else same.written
    records.strengthen(same, 1.0, written=written, tier=tier)
    records.log("repeated", same, new.source)
    return "repeat"


def _quarantine(records: Records, mirror: Mirror) -> str:
    """Makes room for one text in quarantine. Returns "quarantined", or else "rate_limited" or "full".

    The rate limit is for the whole tenant, and not for each source, as a writer can make up sources.
    """
    # The period has an end, or texts written while the clock was far ahead would count until that time.
    recent = records.count_quarantined(records.now - HOUR, records.now + HOUR)
    if recent >= records.database.setting("untrusted_per_hour"):
        return "rate_limited"
    held = mirror["state"] == QUARANTINED
    excess = max(0, int(held.sum()) + 1 - _MOST_QUARANTINED)
    written = aged_from(mirror["written"], mirror["backdated"], records.now)
    if len(stale := mirror["number"][held & (written + _LONG_WAIT <= records.now)]) < excess:
        return "full"
    for record in map(records.at, stale[:excess]):
        records.evict(record)
    return "quarantined"


def _replace(records: Records, old: Record, new: Record) -> None:
    """Makes `new` the latest version of `old`, and of the other items that it corrects with it."""
    new.supersedes, new.first_id = old.id, old.first_id
    records.supersede(old, new)
    # If the old text was said on several days, every occurrence of it is now wrong.
    if wording(old.text or "") != wording(new.text or ""):
        for twin in copies(records, old):
            if twin.state == "current" and may_change(new.trust, twin) and not _outlasts(twin, old):
                for version in records.versions(twin) if twin.first_id != new.first_id else ():
                    records.update(version, first_id=new.first_id)
                records.supersede(twin, new)
    # A caller who is told of a conflict sends the same text again, as a correction. That supersedes the copy
    # which its first call stored.
    for twin in copies(records, new):
        own = (twin.source, twin.trust, twin.state) == (new.source, new.trust, "current")
        if own and twin.first_id == twin.id and not (_outlasts(twin, new) or _recurs(records, twin, new)):
            records.update(twin, first_id=new.first_id)
            records.supersede(twin, new)
