"""One tenant as LangGraph's long-term store, built on `Tenant`'s public methods.

Each key is an item in the semantic tier. Its metadata has the value, its text is what a query is matched
with, and its tags stand for the key and for each prefix of the namespace.
"""

import asyncio
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from itertools import islice
from threading import Lock
from typing import Any

from langgraph.store import base
from langgraph.store.base import BaseStore, GetOp, ListNamespacesOp, Op, PutOp, Result, SearchItem, SearchOp

from fastweights.common.checks import check_choice
from fastweights.common.errors import InputError
from fastweights.store.inputs import check_count, check_number
from fastweights.store.items import Item, State
from fastweights.store.labels import listed
from fastweights.store.tenant import Tenant

__all__ = ["LangGraphStore"]

_SOURCE, _INDEXED = "LangGraphStore", "langgraph:indexed"
_LONGEST_TEXT, _DEEPEST = 20_000, 97  # An item has 100 tags at most, and three are not for a label.
# Time hides no key. If a key has several items, the last one in this order counts.
_HELD: tuple[State, ...] = ("expired", "faded", "current")
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_REFUSALS = {
    "budget": "the tenant's budget refused it; open the tenant without a budget",
    "full": "the tenant has no room; delete some keys, or raise the semantic tier's capacity",
    "quarantined": "the tenant is untrusted, so it is in quarantine; approve it, or use a trusted tenant",
    "rate_limited": "the tenant is untrusted; open it as trusted",
}
# One for the process, as there is no telling whether two `Tenant` objects are the same tenant.
_WRITING = Lock()


class LangGraphStore(BaseStore):
    """A tenant as the `store` of a LangGraph graph. It sees only the items that it wrote.

    A put that cannot be stored raises a ValueError. A delete erases every version of the value, which
    rewrites the file. If two processes create one key at once, the later item hides the other.

    Args:
        fields: the paths in a value that queries match, unless a put has its own `index`. The default is
            all of its strings.
        min_relevance: see `Tenant.recall`. At 0, values that are not indexed follow the hits, with no score.
    """

    def __init__(
        self, memory: Tenant, *, fields: Sequence[str] | None = None, min_relevance: float = 0.0
    ) -> None:
        if not isinstance(memory, Tenant):
            raise TypeError(f"memory must be a Tenant, not {type(memory).__name__}; give store.tenant(name)")
        check_number("min_relevance", min_relevance)
        self._memory, self._fields, self._min_relevance = memory, listed(fields) or ["$"], min_relevance
        self._room = 0

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """As in `InMemoryStore`, reads do not see the batch's own puts. An error leaves earlier puts done."""
        ops = list(ops)
        puts = {(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}
        if any(op.ttl is not None for op in puts.values()):
            raise InputError("ttl is not supported; leave it out, and delete the key when it is due")
        results = [None if isinstance(op, PutOp) else self._read(op) for op in ops]
        for namespace, key, value, index, _ in puts.values():
            with _WRITING:
                try:
                    if value is None:
                        self._delete(_tag(namespace, key))
                    else:
                        self._put(namespace, key, value, self._fields if index is None else index or [])
                except InputError as error:
                    verb = "deleted" if value is None else "written"
                    raise InputError(f"the key {key!r:.40} was not {verb}: {error}") from None
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """`batch`, in a worker thread."""
        return await asyncio.to_thread(self.batch, list(ops))

    # Reading

    def _read(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, GetOp):
            item = self._find(op.namespace, op.key)
            return base.Item(**item.metadata) if item else None
        check_count("limit", op.limit, least=0)
        check_count("offset", op.offset, least=0)
        if isinstance(op, SearchOp):
            return self._search(op, op.offset + op.limit)[op.offset :]
        names = {tuple(item.metadata["namespace"]) for item in self._under(())}
        for side, path in op.match_conditions or ():
            check_choice("match_type", side, ("prefix", "suffix"))
            names = {name for name in names if _fits(name, path, 1 if side == "prefix" else -1)}
        return sorted({name[: op.max_depth] for name in names})[op.offset :][: op.limit]

    def _find(self, namespace: Sequence[str], key: str) -> Item | None:
        tag = _tag(namespace, key)
        # "current" comes twice, as another writer may revive the item between two of these reads.
        for state in (*reversed(_HELD), "current"):
            if found := self._memory.items(state, limit=1, newest_first=True, source=_SOURCE, tags=tag):
                return found[0]
        return None

    def _under(self, prefix: Sequence[str]) -> list[Item]:
        """One item for each key, by namespace and then by age, so that a second put moves none."""
        found = {
            (tuple(item.metadata["namespace"]), item.metadata["key"]): item
            for state in _HELD
            for item in self._memory.items(state, source=_SOURCE, tags=_tag(prefix))
        }
        order = operator.itemgetter("namespace", "created_at", "key")
        return sorted(found.values(), key=lambda item: order(item.metadata))

    def _search(self, op: SearchOp, count: int) -> list[SearchItem]:
        def passes(item: Item) -> bool:
            return all(_matches(item.metadata["value"].get(k), test) for k, test in (op.filter or {}).items())

        def counts(item: Item) -> bool:
            latest = self._find(item.metadata["namespace"], item.metadata["key"])
            return latest is not None and latest.id == item.id

        found, k, query = list[SearchItem](), count, (op.query or "").strip()[:_LONGEST_TEXT]
        # Recall cannot test nested values, so it is asked for more until enough hits pass.
        while query and len(found) < count:
            hits = self._memory.recall(
                query,
                k,
                source=_SOURCE,
                tags=[_tag(op.namespace_prefix), _INDEXED],
                min_relevance=self._min_relevance,
                strengthen=False,
                include_faded=True,
            )
            kept = islice((hit for hit in hits if passes(hit) and counts(hit)), count)
            found = [SearchItem(**hit.metadata, score=hit.score) for hit in kept]
            if len(hits) < k:
                break
            k *= 8
        if len(found) < count and not (query and self._min_relevance):
            rest = (
                item for item in self._under(op.namespace_prefix) if not (query and _INDEXED in item.tags)
            )
            found += [
                SearchItem(**item.metadata) for item in islice(filter(passes, rest), count - len(found))
            ]
        return found

    # Writing

    def _put(self, namespace: Sequence[str], key: str, value: Mapping[str, Any], paths: list[str]) -> None:
        if len(namespace) > _DEEPEST:
            raise InputError(f"the namespace has {len(namespace)} labels; give at most {_DEEPEST}")
        value, tag = _checked(value), _tag(namespace, key)
        prose = _prose(value, listed(paths))
        tags = [tag, *(_tag(namespace[:n]) for n in range(len(namespace) + 1)), *[_INDEXED] * bool(prose)]
        # An item needs a text. Each gets its own, as the gate reads all copies of one that it is offered.
        text = prose or f"Unindexed {tag[-16:]}"
        now = datetime.now(UTC)
        metadata = dict(namespace=namespace, key=key, value=value, created_at=_iso(now), updated_at=_iso(now))
        if old := self._find(namespace, key):
            later = max(now, datetime.fromisoformat(old.metadata["updated_at"]) + timedelta(microseconds=1))
            times = dict(created_at=old.metadata["created_at"], updated_at=_iso(later))
            try:
                if old.state != "current":
                    self._memory.revive(old.id)
                self._memory.update(old.id, text, tags=tags, metadata=metadata | times)
                return
            except InputError:
                if self._memory.get(old.id).text is not None:  # Or else another process has just deleted it.
                    raise
        self._take_room()
        result = self._memory.remember(text, "semantic", _SOURCE, tags=tags, metadata=metadata)
        if result.reason in _REFUSALS:
            raise InputError(_REFUSALS[result.reason])

    def _take_room(self) -> None:
        """Raises if the tier is full, as `remember` would then evict another key."""
        if self._room <= 0:
            tier = self._memory.stats()["semantic"]
            free = tier["capacity"] - sum(tier.get(state, tier["forgot"].get(state, 0)) for state in _HELD)
            if free <= 0:
                raise InputError(_REFUSALS["full"])
            # Counting reads every item, so one count serves for many puts. The rest is for other writers.
            self._room = free // 16
        self._room -= 1

    def _delete(self, tag: str) -> None:
        ids = self._versions(tag)
        while True:
            try:
                self._memory.forget(ids)  # With no ids, it still finishes an erasure that had no disk space.
            except InputError:
                if ids & self._versions(tag):  # Or else another process has just deleted them.
                    raise
            # An update by another process may have given a version a new id meanwhile.
            if not (ids := self._versions(tag)):
                return

    def _versions(self, tag: str) -> set[str]:
        ids = set[str]()
        for state in (*_HELD, "superseded", "quarantined"):
            for item in self._memory.items(state, source=_SOURCE, tags=tag):
                if item.id not in ids:
                    ids |= {each.id for each in self._memory.history(item.id) if each.text is not None}
        return ids


def _tag(namespace: Sequence[str], key: str | None = None) -> str:
    """A hash, so that it fits in a tag, of JSON, so that no character can pass for a separator."""
    name = json.dumps([namespace, key], ensure_ascii=False).encode(errors="surrogatepass")
    return f"langgraph:{sha256(name).hexdigest()[:32]}"


def _iso(time: datetime) -> str:
    return time.isoformat(timespec="microseconds")  # At one length, these sort as the times do.


def _checked(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"the value is {value!r:.40}; give a mapping")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(value), allow_nan=False))
        if copy != dict(value):
            raise ValueError("a tuple, or a key that is not a text, would come back changed")
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the value is not JSON ({error}); use texts, numbers, lists and dicts") from None
    return copy


def _prose(value: dict[str, Any], paths: list[str]) -> str:
    lines = []
    for text in (text for path in paths for text in base.get_text_at_path(value, path)):
        part = text
        if text.startswith(("[", "{")):  # LangGraph gives a list or a mapping as JSON.
            with suppress(ValueError, RecursionError):
                part = json.loads(text)
        lines += _strings(part)
    return "\n".join(lines).strip()[:_LONGEST_TEXT]


def _strings(part: Any) -> list[str]:
    if isinstance(part, dict | list):
        return [
            text for each in (part.values() if isinstance(part, dict) else part) for text in _strings(each)
        ]
    return [part] if isinstance(part, str) else []


def _fits(name: Sequence[str], path: Sequence[str], step: int) -> bool:
    pairs = zip(name[::step], path[::step], strict=False)
    return len(name) >= len(path) and all(wanted in ("*", label) for label, wanted in pairs)


def _matches(found: Any, test: Any) -> bool:
    if isinstance(test, dict):
        if any(name.startswith("$") for name in test):
            return all(_compares(found, name, operand) for name, operand in test.items())
        return isinstance(found, dict) and all(_matches(found.get(k), each) for k, each in test.items())
    if isinstance(test, list | tuple):
        return isinstance(found, list) and len(found) == len(test) and all(map(_matches, found, test))
    return bool(found == test)


def _compares(found: Any, name: str, operand: Any) -> bool:
    check_choice("an operator", name, ["$eq", "$ne", *_ORDERS])
    if name not in _ORDERS:
        return bool(found == operand) == (name == "$eq")
    if (bound := _number(operand)) is None:
        raise InputError(f"{name} has {operand!r:.40}; give it a number")
    # `InMemoryStore` raises if a value lacks the number, so that one odd value breaks every such search.
    return (number := _number(found)) is not None and _ORDERS[name](number, bound)


def _number(found: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(found)
    return None
