"""The write gate: what becomes of a text that is offered to `Tenant.remember`.

`write`, in the last section, takes these steps:

1. If the tenant already holds the text, that item is strengthened, and nothing is stored.
2. The text gets a surprise from 0 to 1, from signals that compare it with the latest items. As in Titans,
   surprise has momentum: part of it carries over to the next text.
3. Untrusted text goes to quarantine. Under a budget, a text that is not surprising enough is refused.
4. Otherwise it is stored, if its tier has room, and it supersedes the item that it corrects.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.embedding import Background
from fastweights.store.inputs import check_number, check_text
from fastweights.store.items import (
    HOUR,
    PAUSE,
    QUARANTINE,
    TIERS,
    Item,
    Record,
    Remembered,
    TierName,
    Trust,
    check_may_change,
    may_change,
)
from fastweights.store.lifecycle import Records, make_room, promote, reading_before_step_back
from fastweights.store.mirror import QUARANTINED, Mirror
from fastweights.store.recall import best, bm25
from fastweights.store.text import (
    COMMON,
    LISTENER,
    SPEAKER,
    TIMES,
    differ_in_details,
    fingerprint,
    names_and_numbers,
    sentences,
    share_most_words,
    term_set,
    terms,
    wording,
)

# A text is compared with this many of the latest visible items. The gate keeps no model of its own, so an
# erased item leaves no trace in it.
_WINDOW = 128

_WEIGHTS = {"words": 0.15, "memory": 0.45, "details": 0.4}
_RECENT_SCORES = 100
_MOST_EXCESS = 10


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
        ranks = share > 0 and surprise >= np.quantile(self.scores, 1 - share)
        kept = bool(needed or ranks or budget == 1)
        self.excess = float(np.clip(self.excess + kept - budget, -_MOST_EXCESS, _MOST_EXCESS))
        return kept


# The signals of surprise. Each is from 0 to 1.


Outcome = str | float

# The `words` signal reaches 1 at this many unseen words.
_MANY_WORDS = 25
_MEMORY_RATE = 0.5


def _asks(text: str) -> bool:
    return "?" in text or "？" in text


def _text_signals(text: str, history: list[set[str]], answers: bool) -> dict[str, float]:
    """The signals `words` and `details`, which need no embedding.

    `history` holds the terms of each recent item. `answers` is whether the previous text was a question.
    """
    own = term_set(text)
    seen = Counter(term for item in history for term in own & item)

    def surprisal(words: frozenset[str]) -> float:
        """Σ −log p(word), scaled so that a word which no recent item has counts 1."""
        return math.fsum(1 - math.log(seen[word] + 1, len(history) + 2) for word in words)

    statements = [term_set(part) for part in sentences(text) if not _asks(part)]
    # Sentences with "you" are mostly courtesy ("You must be proud!"), and state little.
    stated = frozenset().union(*(words for words in statements if not words & LISTENER))
    details = (
        0.3 * any(words & TIMES for words in statements)
        + 0.2 * min(2, surprisal(names_and_numbers(text)))
        + 0.15 * bool(own & SPEAKER)
        + 0.15 * answers
    )
    return {"words": min(1, surprisal(stated - COMMON) / _MANY_WORDS), "details": details}


def memory_error(vector: np.ndarray, history: np.ndarray) -> float:
    """The signal `memory`: how badly a linear memory of the recent items reconstructs a new one.

    M starts at 0, and learns each row x of `history` `[items, dim]` by the delta rule, M += ½ xᵀ(x − xM).
    The result is min(1, ‖vM − v‖), for v = `vector` `[dim]`.
    """
    if not len(history):
        return 1.0
    import torch

    from fastweights.ops import MemoryState, memory_read, memory_scan

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        # QR rewrites the vectors in an orthonormal basis of their span. That keeps every inner product, and
        # makes M at most 129 × 129 whatever the embedder's size.
        rows = torch.linalg.qr(torch.from_numpy(np.vstack([history, vector])).T, mode="r").R.T[None, :, None]
        past, new = rows[:, :-1], rows[:, -1:]
        gate = rows.new_zeros(past.shape[:3])
        _, state = memory_scan(
            *(past, past, past, MemoryState.initial([rows.new_zeros(1, 1, *rows.shape[-1:] * 2)])),
            lr=gate + _MEMORY_RATE,
            log_momentum=gate - math.inf,
            log_retention=gate,
            rule="delta",
            backend="chunked",  # The scan is too short to repay loading or compiling a kernel.
        )
        return min(1.0, (memory_read(new, state) - new).norm().item())


def caller_signals(
    prediction: Outcome | None,
    outcome: Outcome | None,
    uncertainty: float | None,
    similarity: Callable[[str, str], float],
) -> dict[str, float]:
    """The signals `uncertainty` and `prediction`, for those of the arguments that the caller gave."""
    signals = {}
    if uncertainty is not None:
        check_number("uncertainty", uncertainty)
        signals["uncertainty"] = float(uncertainty)
    if prediction is not None or outcome is not None:
        signals["prediction"] = _prediction_error(prediction, outcome, similarity)
    return signals


def _prediction_error(
    prediction: Outcome | None, outcome: Outcome | None, similarity: Callable[[str, str], float]
) -> float:
    """For texts, 1 − similarity. For numbers, |a − b| / max(1, |a|, |b|). Both are clipped to 1."""
    if isinstance(prediction, str) and isinstance(outcome, str):
        check_text("prediction", prediction)
        check_text("outcome", outcome)
        if wording(prediction) == wording(outcome):
            return 0.0
        return float(np.clip(1 - similarity(prediction, outcome), 0, 1))
    if isinstance(prediction, Real) and isinstance(outcome, Real):
        one, two = float(prediction), float(outcome)
        if math.isfinite(one - two):
            return min(1.0, abs(one - two) / max(1, abs(one), abs(two)))
    raise InputError("prediction and outcome go together; give two texts, or two finite numbers")


# Finding copies and near-repeats


# Near-repeats are sought among the 10 best matches by meaning, and the 10 best by the 6 longest terms.
_CANDIDATES, _LOOKUP_TERMS = 10, 6
_MOST_CONFLICTS = 5
# Only this many items, chosen by their sketches, have their vectors compared.
_SHORTLIST = 1000


def _copies(records: Records, text: str, source: str) -> list[Record]:
    """The current and quarantined items that have the wording of `text`.

    A text with "I" or "you" matches only its own source's items: "I resign" is news from each new speaker.
    """
    alike, own = records.with_fingerprint(fingerprint(text), superseded_too=False), wording(text)
    found = [record for record in alike if record.text == text or wording(record.text or "") == own]
    personal = found and term_set(text) & (SPEAKER | LISTENER)
    return [record for record in found if not personal or record.source == source]


def _conflicts(
    records: Records,
    mirror: Mirror,
    slots: np.ndarray,
    text: str,
    vector: np.ndarray,
    background: Background,
    corrected: str | None,
) -> tuple[Item, ...]:
    """The items in `slots` that nearly repeat `text`, closest first, and one for each wording.

    Exact copies are left out, and so is the `corrected` text, which the caller already knows of.
    """
    if not len(slots):
        return ()
    near = mirror.near(vector, slots, _SHORTLIST)
    # An embedder may miss a text that differs by one word, so the word index gives candidates too.
    counts = Counter(terms(text))
    words = sorted(counts.keys() - COMMON, key=lambda word: (-len(word), word))[:_LOOKUP_TERMS]
    candidates = np.union1d(
        near[best(mirror.cosines(vector, near) + 1, _CANDIDATES)],
        slots[best(bm25(records, mirror, slots, words), _CANDIDATES)],
    )
    seen, found = {wording(text), wording(corrected or text)}, []
    for cosine, slot in sorted(
        zip(mirror.cosines(vector, candidates), candidates, strict=True), reverse=True
    ):
        record = records.at(mirror["number"][slot])
        other = record.text or ""
        similarity = background.similarity(cosine)
        nearly = share_most_words(counts, Counter(terms(other))) or differ_in_details(text, other, similarity)
        if nearly and wording(other) not in seen:
            seen.add(wording(other))
            found.append(records.item(record))
        if len(found) == _MOST_CONFLICTS:
            break
    return tuple(found)


# Deciding


_STORED = ("new", "correction", "changed", "quarantined")


@dataclass(frozen=True)
class Offer:
    """A text that is offered, with its embedding, the arguments of `remember`, and the caller's signals."""

    text: str
    vector: np.ndarray
    background: Background
    tier: TierName | None
    source: str
    trust: Trust
    supersedes: str | None
    signals: dict[str, float]


def write(records: Records, gate: Gate, offer: Offer) -> Remembered:
    """Decides what becomes of `offer`, and carries that out. The module's docstring lists the steps."""
    mirror = records.mirror()
    promote(records, mirror)
    old = _corrected(records, offer)
    tier = offer.tier or (old.tier if old else "episodic")
    if tier == "procedural" and offer.trust != "trusted":
        raise InputError("only a trusted source can write a procedural item; choose another tier")
    new = Record.new(offer.text, tier, offer.source, offer.trust, records.now)

    slots, state = np.flatnonzero(mirror.visible(records.now)), GateState(**records.gate())
    state.resume(records.now)
    said = _copies(records, offer.text, offer.source)
    copies = [copy for copy in said if records.lapse(copy) != "expired" and not _recurs(records, copy, new)]
    conflicts = _conflicts(
        records, mirror, slots, offer.text, offer.vector, offer.background, old.text if old else None
    )
    same = None if old else next((copy for copy in copies if _is_repeat(copy, new)), None)
    if same:
        reason, signals = _count_repeat(records, mirror, same, new), {}
    else:
        signals = _own_signals(records, mirror, slots[-_WINDOW:], offer, state.asked)
        new.surprise = gate.surprise(signals, offer.signals, state.surprise)
        if not old and (old := _less_trusted(copies, new)):
            new.tier = max(new.tier, old.tier, key=TIERS.index)
        # A budget never drops a correction, a near-repeat, another occurrence or a procedure.
        needed = bool(old or conflicts or said) or tier == "procedural"
        if offer.trust == "untrusted":
            reason = _quarantine(records, mirror)
        elif gate.budget is not None and not state.admits(new.surprise, gate.budget, needed):
            reason = "budget"
        # A correction within a tier takes the old item's place, so it needs no room.
        elif (old and old.tier == new.tier) or make_room(records, mirror, new.tier, new.trust):
            reason = "correction" if old else "changed" if conflicts else "new"
        else:
            reason = "full"

    if stored := reason in _STORED:
        if old:
            _replace(records, old, new)
        records.backdate(new, reading_before_step_back(records, mirror))
        records.insert(new, offer.vector)
        records.log("quarantined" if reason == "quarantined" else "stored", new, offer.source)
    else:
        records.count_refusal(tier, reason)
    # Untrusted text must not steer what is kept after it.
    if offer.trust != "untrusted":
        state.surprise, state.asked = new.surprise, _asks(offer.text)
        records.save_gate(asdict(state))
    return Remembered(
        stored=stored,
        id=new.id if stored else same.id if same and reason == "repeat" else None,
        reason=reason,
        surprise=new.surprise,
        signals=signals | offer.signals,
        conflicts=conflicts,
    )


def _own_signals(
    records: Records, mirror: Mirror, window: np.ndarray, offer: Offer, answers: bool
) -> dict[str, float]:
    """`words`, `details` and `memory`, against the items in the slots `window`."""
    signals = _text_signals(offer.text, records.terms_of(mirror["number"][window]), answers)
    if not len(window):
        return signals | {"memory": 1.0}
    vector, history = map(offer.background.removed, (offer.vector, mirror["vector"][window]))
    return signals | {"memory": memory_error(vector, history)}


def _corrected(records: Records, offer: Offer) -> Record | None:
    """The item that `offer` supersedes, if any. Raises if it cannot be superseded."""
    if offer.supersedes is None:
        return None
    old = records.get(offer.supersedes)
    check_may_change(offer.trust, old, "supersede")
    if old.state != "current":
        current = [printable(record.id) for record in records.versions(old) if record.state == "current"]
        remedy = f"supersede {current[0]}, its current version" if current else "write the text as a new item"
        raise InputError(f"the item {printable(old.id)} is {old.state}; {remedy}")
    if records.lapse(old) == "expired":
        raise InputError(
            f"the item {printable(old.id)} is expired; revive it, or write the text as a new item"
        )
    return old


def _recurs(records: Records, copy: Record, new: Record) -> bool:
    """Whether `new` is a later occurrence of the event `copy`, as a daily "Took the pill" is."""
    if new.tier != "episodic" or new.trust == "untrusted" or abs(new.created - copy.created) <= PAUSE:
        return False
    # An event that was recalled often may have been promoted.
    return copy.tier == "episodic" or bool(records.events_of(copy.id, "promoted"))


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


def _less_trusted(copies: list[Record], new: Record) -> Record | None:
    """A less trusted copy, which `new` supersedes. Left alone, it would survive a correction of `new`."""
    return next((copy for copy in copies if copy.state == "current" and may_change(new.trust, copy)), None)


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
    excess = max(0, int(held.sum()) + 1 - QUARANTINE.capacity)
    if len(expired := mirror["number"][held & mirror.lapsed(records.now)]) < excess:
        return "full"
    for record in map(records.at, expired[:excess]):
        records.remove(record, "expired")
    return "quarantined"


def _replace(records: Records, old: Record, new: Record) -> None:
    """Makes `new` the latest version of `old`, and of the other items that it corrects with it."""
    new.supersedes, new.first_id = old.id, old.first_id
    records.supersede(old, new)
    # If the old text was said on several days, every occurrence of it is now wrong.
    if wording(old.text or "") != wording(new.text or ""):
        for twin in _copies(records, old.text or "", old.source):
            if twin.state == "current" and may_change(new.trust, twin) and not _outlasts(twin, old):
                for version in records.versions(twin) if twin.first_id != new.first_id else ():
                    records.update(version, first_id=new.first_id)
                records.supersede(twin, new)
    # A caller who is told of a conflict sends the same text again, as a correction. That supersedes the copy
    # which its first call stored.
    for twin in _copies(records, new.text or "", new.source):
        own = (twin.source, twin.trust, twin.state) == (new.source, new.trust, "current")
        if own and twin.first_id == twin.id and not (_outlasts(twin, new) or _recurs(records, twin, new)):
            records.update(twin, first_id=new.first_id)
            records.supersede(twin, new)
