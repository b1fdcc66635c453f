"""One tenant's memory."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from os import PathLike
from typing import Any

from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import printable
from fastweights.store import erasing, transfer, upkeep
from fastweights.store.checks import check_choice, check_name, check_text, expanded
from fastweights.store.database import ReadOnly
from fastweights.store.gate import Gate
from fastweights.store.ranking import Ranking
from fastweights.store.recalling import Names, Search, estimate_tokens, reinforce
from fastweights.store.shared import Shared
from fastweights.store.signals import Outcome, caller_signals
from fastweights.store.times import Bound, moment
from fastweights.store.values import (
    STATES,
    TIERS,
    TRUSTS,
    Event,
    Hit,
    Item,
    Remembered,
    State,
    TierName,
    Trust,
)
from fastweights.store.writing import Offer, check_may_change, write


class Tenant:
    """Get one from `AgentMemory.tenant`. A call that raises a ValueError changes nothing."""

    def __init__(self, shared: Shared, name: str, trust: Trust, gate: Gate) -> None:
        self._shared, self._name, self._trust = shared, name, trust
        self._gate, self._ranking = gate, Ranking()

    def remember(
        self,
        text: str,
        tier: TierName | None = None,
        source: str = "chat",
        supersedes: str | None = None,
        *,
        trust: Trust | None = None,
        prediction: Outcome | None = None,
        outcome: Outcome | None = None,
        uncertainty: float | None = None,
    ) -> Remembered:
        """Offers `text`, of up to 20,000 characters, to the gate. What it stores is on the disk on return.

        Args:
            tier: "episodic" by default, or that of the item which it supersedes.
            source: who or what said it. `revoke` and the filters use it.
            supersedes: the id of a current item that this corrects.
            trust: lower than this object's, for text that it only passes on. "untrusted" is quarantined.
            prediction, outcome: what was expected and what came, as two texts or two numbers.
            uncertainty: the caller's own, from 0 to 1.
        """
        check_text("the text", text)
        check_name("source", source)
        if tier is not None:
            check_choice("tier", tier, TIERS)
        trust = self._trust if trust is None else trust
        check_choice("trust", trust, TRUSTS[: TRUSTS.index(self._trust) + 1])
        signals = caller_signals(prediction, outcome, uncertainty, self._shared)
        vector, background = self._shared.embed([text])[0], self._shared.background()
        offer = Offer(text, vector, background, tier, source, trust, supersedes, signals)
        with self._shared.records(self._name, write=True, create=True) as records:
            return write(records, self._shared.mirror(records), self._gate, offer)

    def recall(
        self,
        query: str,
        k: int | None = None,
        *,
        tier: Names | None = None,
        source: Names | None = None,
        since: Bound | None = None,
        until: Bound | None = None,
        as_of: Bound | None = None,
        max_tokens: int | None = None,
        count_tokens: Callable[[str], int] = estimate_tokens,
        strength_weight: float = 0.0,
        strengthen: bool = True,
        include_faded: bool = False,
    ) -> list[Hit]:
        """The items that best match `query`, best first. The query is plain text, with no operators.

        Args:
            k: the most hits; 10, or as many as fit in `max_tokens`.
            tier, source: one name, or several.
            since, until: when an item was created or repeated. A datetime or a number is an instant, which
                `until` leaves out. A date, or a text such as "2025-03-01", is all of that day.
            as_of: answers from the items that were current then. What is gone stays gone.
            max_tokens: the most in all the hits' texts. One that does not fit is passed over.
            count_tokens: by default, a third of a text's UTF-8 bytes.
            strength_weight: from 0 to 1, the share of its score that an item loses as it fades.
            strengthen: whether this counts as use. It never does with `as_of`, for an untrusted caller, or in
                a store that cannot be written.
            include_faded: finds items that have faded or expired too. They stay hidden until `revive`.
        """
        check_text("the query", query)
        search = Search(
            k, tier, source, since, until, as_of, max_tokens, count_tokens, strength_weight, include_faded
        )
        vector, background = self._shared.embed([query], query=True)[0], self._shared.background()
        with self._shared.records(self._name, write=False) as records:
            hits = search.hits(
                records, self._shared.mirror(records), self._ranking, query, vector, background
            )
        if hits and strengthen and as_of is None and self._trust != "untrusted":
            with suppress(ReadOnly, Unavailable), self._shared.records(self._name, write=True) as records:
                reinforce(records, hits)
        return hits

    def revive(self, id: str) -> Item:
        """Brings back an item that has faded or expired, as if it were written now, and returns it."""
        with self._shared.records(self._name, write=True) as records:
            record = records.get(id)
            check_may_change(self._trust, record, "revive")
            if record.text is None:
                remedy = "write it again" if record.state in erasing.ERASED else "import a backup that has it"
                raise InputError(
                    f"the item {printable(id)} is {record.state}, and its text is gone; {remedy}"
                )
            if records.lapse(record):
                records.revive(record)
            return records.item(records.get(id))

    def forget(self, id: str | Iterable[str], *more: str) -> int:
        """Takes these items' texts out of the file's bytes, and returns how many went.

        It rewrites the file, so give many ids at once. An item's versions that say something else stay, and
        one that it superseded stays hidden. Without room for the rewrite it raises an OSError: the texts are
        then out of every result, and `AgentMemory.erasure_unfinished` is true.
        """
        ids = (id, *more) if isinstance(id, str) else (*id, *more)
        with self._shared.records(self._name, write=True) as records:
            count = erasing.forget(records, ids, self._trust)
        self._shared.database.scrub()
        return count

    def revoke(self, source: str) -> int:
        """Forgets all that `source` wrote, restores what it superseded, and returns how many texts went."""
        self._check_trusted("revoke a source")
        check_name("source", source)
        with self._shared.records(self._name, write=True) as records:
            count = erasing.revoke(records, source)
        self._shared.database.scrub()
        return count

    def approve(self, id: str) -> None:
        """Lets recall find an item that is in quarantine. It is still marked as untrusted."""
        self._check_trusted("approve an item")
        with self._shared.records(self._name, write=True) as records:
            mirror = self._shared.mirror(records)
            if (record := records.get(id)).state != "quarantined":
                raise InputError(
                    f"the item {printable(id)} is {record.state}, not quarantined; "
                    "there is nothing to approve"
                )
            if not upkeep.make_room(records, mirror, record.tier, record.trust):
                raise InputError(f"the {record.tier} tier is full of more trusted items; raise its capacity")
            now = records.now
            records.move(record, "current", valid_from=now, written=now, last_used=now)
            records.log("approved", record)

    def history(self, id: str) -> list[Item]:
        """Every version of an item, oldest first. Any version's id will do."""
        with self._shared.records(self._name, write=False) as records:
            return list(map(records.item, records.versions(records.get(id))))

    def items(self, state: State = "current") -> list[Item]:
        """All the items in a state, oldest first. "quarantined" lists those that wait for approval."""
        check_choice("state", state, STATES)
        with self._shared.records(self._name, write=False) as records:
            return [item for item in map(records.item, records.where()) if item.state == state]

    def log(self, id: str | None = None) -> list[Event]:
        """The audit log of the tenant, or of one item, oldest first."""
        with self._shared.records(self._name, write=False) as records:
            events = records.events() if id is None else records.events("id = :id", id=records.get(id).id)
        return [Event(time=moment(event.pop("time")), **event) for event in events]

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each tier: its limits, its counts of "current", "quarantined" and "superseded" items, and by
        reason, the items that it "forgot" and the texts that it "refused"."""
        with self._shared.records(self._name, write=False) as records:
            return upkeep.stats(records)

    def consolidate(self) -> dict[str, int]:
        """Logs what has faded or expired, promotes what has lasted, and returns the counts."""
        with self._shared.records(self._name, write=True) as records:
            mirror = self._shared.mirror(records)
            return dict(upkeep.log_lapses(records, mirror) + upkeep.promote(records, mirror))

    def export_file(self, path: str | PathLike[str]) -> int:
        """Writes all of this tenant as JSON Lines, and returns the number of items."""
        self._check_trusted("export")
        return transfer.export_file(self._shared, self._name, expanded(path))

    def import_file(self, path: str | PathLike[str], *, encoding: str = "utf-8") -> int:
        """Adds an export, or lines such as `{"text": "..."}`, whole or not at all, and counts the items.

        They do not pass the gate. An item that has faded, expired or been evicted comes back, and counts.
        One that this tenant has or has forgotten is skipped, and one that the export shows as forgotten or
        revoked is erased here too.
        """
        self._check_trusted("import")
        return transfer.import_file(self._shared, self._name, expanded(path), encoding)

    def _check_trusted(self, action: str) -> None:
        if self._trust != "trusted":
            raise InputError(f"an {self._trust} caller cannot {action}; open the tenant as trusted")
