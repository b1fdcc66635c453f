"""The write gate: what becomes of a text that is offered to `Tenant.remember`.

1. If the tenant already holds the text, that item is strengthened, and nothing is stored.
2. The text gets a `surprise` from 0 to 1.
3. Untrusted text goes to quarantine. Under a budget, a text that is not surprising enough is refused, and a
   further line of a log has no surprise at all.
4. Otherwise it is stored, if its tier has room, and it supersedes the item that it corrects.
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.store.embedding.embedder import Background
from fastweights.store.index.mirror import QUARANTINED
from fastweights.store.inputs import check_name, check_text
from fastweights.store.items import DAY, HOUR, PAUSE, Record, Remembered, TierName, Trust
from fastweights.store.labels import Metadata, Names, checked_labels, masked_labels
from fastweights.store.lifecycle import Records, make_room, promote
from fastweights.store.search.pool import Pool
from fastweights.store.texts.credentials import mask_warnings, masked, masked_keys
from fastweights.store.texts.terms import wording
from fastweights.store.texts.turns import questions
from fastweights.store.tiers import aged_from
from fastweights.store.times import Bound
from fastweights.store.writing.repeats import conflicts, copies
from fastweights.store.writing.surprise import GateState, is_routine, signals_of, surprise_of

# In a full quarantine, a text that has waited this long gives up its room.
_MOST_QUARANTINED, _LONG_WAIT = 1000, 30 * DAY
_STORED = ("new", "correction", "changed", "quarantined")


@dataclass
class Offer:
    """The arguments of `Tenant.remember`, which describes them. Making one checks them and masks secrets.

    Attributes:
        labels: those of the session, tags and metadata that were given. A correction inherits the others.
        said, writer: `time` in seconds, and the trust that counts. The tenant sets these.
    """

    text: str
    tier: TierName | None = None
    source: str = "chat"
    supersedes: str | None = None
    _: KW_ONLY
    time: Bound | None = None
    session: str | None = None
    tags: Names | None = None
    metadata: Metadata | None = None
    amends: str | None = None
    trust: Trust | None = None
    keep_secrets: bool = False

    def __post_init__(self) -> None:
        check_text("the text", self.text)
        check_name("source", self.source)
        check(TierName | None, tier=self.tier)
        if self.supersedes is not None and self.amends is not None:
            raise InputError("supersedes and amends are both given; choose one")
        self.said: float | None = None
        self.writer: Trust = "untrusted"
        self.labels = checked_labels(self.session, self.tags, self.metadata)
        if not self.keep_secrets:
            self.text, self.source = masked(self.text), masked_keys(self.source)
            self.labels = masked_labels(self.labels)
            check_text("the text, with its secrets masked,", self.text)


def write(
    records: Records,
    offer: Offer,
    vector: np.ndarray,
    background: Background,
    budget: float | None,
    id: str = "",
) -> Remembered:
    """Takes the steps above. `budget` is the share of new texts to keep. A new item's `id` may be chosen."""
    promote(records)
    corrected = _corrected(records, offer)
    new = _record(offer, corrected, records.now)
    new.id, tier = id or new.id, new.tier
    # An item that the writer may not supersede stays current, beside its amendment.
    old = corrected if corrected and corrected.yields_to(new.trust) else None

    mirror, state = records.mirror(), GateState.of(records.gate())
    pool = Pool(records, mirror, mirror.visible(records.now), background)
    near, reworded = conflicts(pool, new, vector, corrected.text if corrected else None)
    alike = copies(records, new, near=new.created if _is_event(new) else None)
    held = [copy for copy in alike if not (records.has_expired(copy) or _recurs(records, copy, new))]
    same = None if corrected else next((copy for copy in held if _is_repeat(copy, new)), None)
    if same:
        reason, signals = _count_repeat(records, same, new), {}
    else:
        answers = state.asked and abs(new.created - state.time) <= PAUSE
        signals = signals_of(pool, offer.text, vector, answers)
        recurs = budget is not None and any(copies(records, new))
        if routine := budget is not None and not recurs and is_routine(pool, new):
            signals = dict.fromkeys(signals, 0.0)
        new.surprise = surprise_of(signals)
        # A less trusted copy is superseded. Left alone, it would survive a correction of the new item.
        weaker = (copy for copy in held if copy.state == "current" and copy.yields_to(new.trust))
        if not corrected and (old := next(weaker, None)) and old.outlasts(new):
            new.tier = old.tier
        # A budget never drops a correction, a changed fact, another occurrence or a procedure.
        needed = bool(corrected or old or (near and not routine) or recurs) or tier == "procedural"
        if new.trust == "untrusted":
            reason = _quarantine(records)
        elif budget is not None and not state.admits(new.surprise, budget, needed):
            reason = "budget"
        # A correction within a tier takes the old item's place, so it needs no room.
        elif (old and old.tier == new.tier) or make_room(records, new.tier, new.trust):
            reason = "correction" if corrected or old else "changed" if near or reworded else "new"
        else:
            reason = "full"

    if stored := reason in _STORED:
        if old:
            _replace(records, old, new)
        if (reading := records.reading_before_step_back()) is not None:
            records.add_event(reading, "backdated", new.id)
        records.insert(new, vector)
        records.log("quarantined" if reason == "quarantined" else "stored", new, new.source)
    else:
        records.count_refusal(tier, reason)
    # Untrusted text must not steer what is kept after it.
    if new.trust != "untrusted":
        state.time, state.asked = new.created, bool(questions(offer.text))
        records.save_gate(vars(state))
    return Remembered(
        stored=stored,
        id=new.id if stored else same.id if same and reason == "repeat" else None,
        reason=reason,
        surprise=new.surprise,
        signals=signals,
        conflicts=(*near, *reworded),
        warnings=mask_warnings(offer.text, offer.source, offer.labels),
    )


def _record(offer: Offer, corrected: Record | None, now: float) -> Record:
    tier = offer.tier or (corrected.tier if corrected else "episodic")
    inherited = corrected.labels | {"supersedes": corrected.id} if corrected else {}
    new = Record.new(offer.text, tier, offer.source, offer.writer, now, **inherited | offer.labels)
    if offer.said is not None:
        # It still ages from now, or an old note could expire at once.
        new.created, new.valid_from = offer.said, new.valid_from and min(now, offer.said)
    return new


def _corrected(records: Records, offer: Offer) -> Record | None:
    """The item that `offer` supersedes or amends, if any. Raises if it cannot."""
    if (id := offer.supersedes if offer.amends is None else offer.amends) is None:
        return None
    old = records.get(id)
    if offer.amends is None or offer.writer == "untrusted" or old.tier == "procedural":
        old.check_yields_to(offer.writer, "supersede")
    records.check_current(old)
    return old


def _is_event(new: Record) -> bool:
    return new.tier == "episodic" and new.trust != "untrusted"


def _recurs(records: Records, copy: Record, new: Record) -> bool:
    """Whether `new` is a later occurrence of an event that was promoted. `copies` leaves out the others."""
    is_later = _is_event(new) and abs(new.created - copy.created) > PAUSE
    return is_later and bool(records.events(copy.id, "promoted"))


def _is_repeat(copy: Record, new: Record) -> bool:
    """Whether `new` needs no item of its own, given `copy`, which has the same wording."""
    if new.trust == "untrusted":
        # Each source has its own place in quarantine, so that revoking one leaves the others'.
        return copy.state == "current" or copy.source == new.source
    if copy.state != "current":
        return False
    # A more trusted writer replaces the copy. A less trusted one may not move it to a longer-lived tier, so
    # it gets its own item if it asks for one.
    return copy.trust == new.trust or not (copy.yields_to(new.trust) or new.outlasts(copy))


def _count_repeat(records: Records, same: Record, new: Record) -> str:
    """Strengthens `same`, and moves it to the tier of `new` if that lasts longer. Returns the reason."""
    if new.trust == "untrusted":
        return "repeat"
    if new.outlasts(same) and not make_room(records, new.tier, new.trust):
        return "full"
    written = records.now if same.yields_to(new.trust) else same.written
    records.strengthen(same, 1.0, written=written, tier=new.tier if new.outlasts(same) else same.tier)
    records.log("repeated", same, new.source)
    return "repeat"


def _quarantine(records: Records) -> str:
    """Makes room for one text in quarantine. Returns "quarantined", or else "rate_limited" or "full".

    The rate limit is for the whole tenant, and not for each source, as a writer can make up sources.
    """
    # The period has an end, or texts written while the clock was far ahead would count until that time.
    recent = records.count_quarantined(records.now - HOUR, records.now + HOUR)
    if recent >= records.database.setting("untrusted_per_hour"):
        return "rate_limited"
    mirror = records.mirror()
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
            if twin.state == "current" and twin.yields_to(new.trust) and not twin.outlasts(old):
                for version in records.versions(twin) if twin.first_id != new.first_id else ():
                    records.update(version, first_id=new.first_id)
                records.supersede(twin, new)
    # A caller who is told of a conflict sends the same text again, as a correction. That supersedes the copy
    # which its first call stored.
    for twin in copies(records, new):
        own = (twin.source, twin.trust, twin.state) == (new.source, new.trust, "current")
        if own and twin.first_id == twin.id and not (twin.outlasts(new) or _recurs(records, twin, new)):
            records.update(twin, first_id=new.first_id)
            records.supersede(twin, new)
