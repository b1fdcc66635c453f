"""One tenant as LangGraph's long-term store.

Each key is an item in the semantic tier. Its metadata has the value, its text is what a query is matched
with, and its tags stand for the key and for each prefix of the namespace. Its session stands for the
namespace, so that only values in one namespace are neighbours.
"""

import asyncio
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from itertools import islice
from threading import Lock
from typing import Any, TypeVar

from langgraph.store import base
from langgraph.store.base import BaseStore, GetOp, ListNamespacesOp, Op, PutOp, Result, SearchItem, SearchOp

from fastweights.common.checks import Count, Share, check
from fastweights.common.errors import InputError
from fastweights.store.inputs import LONGEST_TEXT
from fastweights.store.items import GRAPH_SOURCE, Hit, Item, State
from fastweights.store.labels import ORDERS, conditions, listed, through_json
from fastweights.store.search.filters import Listing
from fastweights.store.tenant import Tenant
from fastweights.store.texts.credentials import SecretMasked, mask_warnings, masked

__all__ = ["LangGraphStore"]

_INDEXED = "langgraph:indexed"
_DEEPEST = 97  # An item has 100 tags at most, and three are not for a label.
_HELD: tuple[State, ...] = ("expired", "current")  # Time hides no key.
_REFUSALS = {
    "budget": "the tenant's budget refused it; open the tenant without a budget",
    "full": "the tenant has no room; delete some keys, or raise the semantic tier's capacity",
    "quarantined": "the tenant is untrusted, so it is in quarantine; approve it, or use a trusted tenant",
    "rate_limited": "the tenant is untrusted; open it as trusted",
}
# One for the process, as there is no telling whether two `Tenant` objects are the same tenant.
_WRITING = Lock()
_Found = TypeVar("_Found", bound=Item)


class LangGraphStore(BaseStore):
    """A tenant as the `store` of a LangGraph graph. It sees only the items that it wrote.

    A put that cannot be stored raises a ValueError. A delete erases every version of the value. If two
    processes create one key at once, the later item hides the other.

    Args:
        fields: the paths in a value that queries match, unless a put has its own `index`. The default is
            all of its strings.
        min_relevance: see `Tenant.recall`. At 0, values that are not indexed follow the hits, with no score.
        keep_secrets: stores what looks like a key or a password in a value. Otherwise a put masks it, and
            gives a warning.
    """

    def __init__(
        self,
        memory: Tenant,
        *,
        fields: Sequence[str] | None = None,
        min_relevance: float = 0.0,
        keep_secrets: bool = False,
    ) -> None:
        if not isinstance(memory, Tenant):
            raise TypeError(f"memory must be a Tenant, not {type(memory).__name__}; give store.tenant(name)")
        check(Share, min_relevance=min_relevance)
        self._memory, self._fields, self._min_relevance = memory, listed(fields) or ["$"], min_relevance
        self._keep_secrets = keep_secrets
        self._recalling: dict[str, Any] = dict(
            source=GRAPH_SOURCE, min_relevance=min_relevance, strengthen=False, include_faded=True
        )

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """As in `InMemoryStore`, reads do not see the batch's own puts. An error leaves earlier puts done.

        The deletes come last, together.
        """
        ops = list(ops)
        puts = {(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}
        if any(op.ttl is not None for op in puts.values()):
            raise InputError("ttl is not supported; leave it out, and delete the key when it is due")
        results = [None if isinstance(op, PutOp) else self._read(op) for op in ops]
        deleted = []
        for namespace, key, value, index, _ in puts.values():
            if value is None:
                deleted.append((namespace, key))
                continue
            with _writing(f"the key {key!r:.40} was not written"):
                self._put(namespace, key, value, self._fields if index is None else index or [])
        if deleted:
            with _writing(f"the key {deleted[0][1]!r:.40} was not deleted"):
                self._delete([_tag(*place) for place in deleted])
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """`batch`, in a worker thread."""
        return await asyncio.to_thread(self.batch, list(ops))

    # Reading

    def _read(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, GetOp):
            item = self._find(op.namespace, op.key)
            return base.Item(**item.metadata) if item else None
        check(Count, limit=op.limit, offset=op.offset)
        if isinstance(op, SearchOp):
            return self._search(op, op.offset + op.limit)[op.offset :]
        names = self._namespaces()
        for side, path in op.match_conditions or ():
            check(("prefix", "suffix"), match_type=side)
            names = {name for name in names if _fits(name, path, 1 if side == "prefix" else -1)}
        return sorted({name[: op.max_depth] for name in names})[op.offset :][: op.limit]

    def _namespaces(self) -> set[tuple[str, ...]]:
        """It reads one item of each, as the index of labels has only their hashes."""
        with self._memory._records(write=False) as records:
            (condition,) = conditions(None, _tag(()), None)
            ours = set(records.labels().meeting(condition).tolist()).intersection(records.in_states(_HELD))
            hashes = records.labels().values("namespace")
            chosen = {hashes[number]: number for number in ours & hashes.keys()}.values()
            return {tuple(records.at(number).metadata["namespace"]) for number in chosen}

    def _tagged(
        self, tag: str, limit: int | None, states: Sequence[State] = _HELD, by: str | None = None
    ) -> list[Item]:
        """Newest first, or in the order of the label `by`. Unlike `Tenant.items`, it sees several states."""
        with self._memory._records(write=False) as records:
            found = Listing(source=GRAPH_SOURCE, tags=tag, newest_first=not by).items(records, states, by=by)
            return list(islice((item for item in found if item.text is not None), limit))

    def _find(self, namespace: Sequence[str], key: str) -> Item | None:
        """If a key has several items, the latest one counts."""
        return next(iter(self._tagged(_tag(namespace, key), 1)), None)

    def _search(self, op: SearchOp, count: int) -> list[SearchItem]:
        query, prefix = (op.query or "").strip()[:LONGEST_TEXT], _tag(op.namespace_prefix)

        def passes(item: Item) -> bool:
            value, place = item.metadata["value"], (item.metadata["namespace"], item.metadata["key"])
            matches = all(_matches(value.get(name), test) for name, test in (op.filter or {}).items())
            return matches and (latest := self._find(*place)) is not None and latest.id == item.id

        def recall(k: int) -> list[Hit]:
            return self._memory.recall(query, k, tags=[prefix, _INDEXED], **self._recalling)

        hits = _first(count, recall, passes) if query else []
        found = [SearchItem(**hit.metadata, score=hit.score) for hit in hits]
        if query and self._min_relevance:
            return found
        rest = _first(
            count - len(found),
            lambda k: self._tagged(prefix, k, by="created_at"),  # In this order, a second put moves no key.
            lambda item: not (query and _INDEXED in item.tags) and passes(item),
        )
        return found + [SearchItem(**item.metadata) for item in rest]

    # Writing

    def _put(self, namespace: Sequence[str], key: str, value: Mapping[str, Any], paths: list[str]) -> None:
        if len(namespace) > _DEEPEST:
            raise InputError(f"the namespace has {len(namespace)} labels; give at most {_DEEPEST}")
        if through_json("the value", value) != dict(value):
            raise InputError("the value is not JSON, as a tuple would come back changed; use lists")
        value, tag = dict(value), _tag(namespace, key)
        if not self._keep_secrets and (safe := masked(value)) != value:
            value = safe
            warnings.warn(f"{key!r:.40}: {mask_warnings(value)[0]}", SecretMasked, stacklevel=2)
        prose = _prose(value, listed(paths))
        tags = [tag, *(_tag(namespace[:n]) for n in range(len(namespace) + 1)), *[_INDEXED] * bool(prose)]
        text = prose or f"Unindexed {tag[-16:]}"  # An item needs a text.
        now = datetime.now(UTC)
        metadata = dict(namespace=namespace, key=key, value=value, created_at=_iso(now), updated_at=_iso(now))
        # The value is masked already, and a namespace or a key must come back as it is.
        labels: dict[str, Any] = dict(session=_tag(namespace), tags=tags, keep_secrets=True)
        if old := self._find(namespace, key):
            later = max(now, datetime.fromisoformat(old.metadata["updated_at"]) + timedelta(microseconds=1))
            times = dict(created_at=old.metadata["created_at"], updated_at=_iso(later))
            try:
                if old.state != "current":
                    self._memory.revive(old.id)
                self._memory.update(old.id, text, metadata=metadata | times, **labels)
                return
            except InputError:
                if self._memory.get(old.id).text is not None:  # Or else another process has just deleted it.
                    raise
        with self._memory._records(write=False) as records:
            if records.room("semantic") <= 0:  # `remember` would evict another key.
                raise InputError(_REFUSALS["full"])
        result = self._memory.remember(text, "semantic", GRAPH_SOURCE, metadata=metadata, **labels)
        if result.reason in _REFUSALS:
            raise InputError(_REFUSALS[result.reason])

    def _delete(self, tags: list[str]) -> None:
        def versions() -> list[str]:
            states: list[State] = [*_HELD, "superseded", "quarantined"]
            return [item.id for tag in tags for item in self._tagged(tag, None, states)]

        self._memory.forget(versions())  # With no ids, it still finishes an erasure that had no disk space.
        while ids := versions():  # Another process wrote meanwhile.
            self._memory.forget(ids)


@contextmanager
def _writing(failure: str) -> Iterator[None]:
    with _WRITING:
        try:
            yield
        except InputError as error:
            raise InputError(f"{failure}: {error}") from None


def _first(count: int, fetch: Callable[[int], list[_Found]], keep: Callable[[Item], bool]) -> list[_Found]:
    """The store cannot test nested values, so it is asked for more items until `count` are kept."""
    asked = count
    while count:
        kept = list(islice(filter(keep, fetched := fetch(asked)), count))
        if len(kept) == count or len(fetched) < asked:
            return kept
        asked *= 8
    return []


def _tag(namespace: Sequence[str], key: str | None = None) -> str:
    """A hash, so that it fits in a tag, of JSON, so that no character can pass for a separator."""
    name = json.dumps([namespace, key], ensure_ascii=False).encode(errors="surrogatepass")
    return f"langgraph:{sha256(name).hexdigest()[:32]}"


def _iso(time: datetime) -> str:
    return time.isoformat(timespec="microseconds")  # At one length, these sort as the times do.


def _prose(value: dict[str, Any], paths: list[str]) -> str:
    lines = []
    for text in (text for path in paths for text in base.get_text_at_path(value, path)):
        part = text
        if text.startswith(("[", "{")):  # LangGraph gives a list or a mapping as JSON.
            with suppress(ValueError, RecursionError):
                part = json.loads(text)
        lines += _strings(part)
    return "\n".join(lines).strip()[:LONGEST_TEXT]


def _strings(part: Any) -> list[str]:
    part = list(part.values()) if isinstance(part, dict) else part
    if isinstance(part, list):
        return [text for each in part for text in _strings(each)]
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
    check(["$eq", "$ne", *ORDERS], operator=name)
    if name not in ORDERS:
        return bool(found == operand) == (name == "$eq")
    if (bound := _number(operand)) is None:
        raise InputError(f"{name} has {operand!r:.40}; give it a number")
    # `InMemoryStore` raises if a value lacks the number, so that one odd value breaks every such search.
    return (number := _number(found)) is not None and ORDERS[name](number, bound)


def _number(found: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(found)
    return None
