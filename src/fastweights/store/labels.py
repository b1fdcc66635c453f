"""What a caller attaches to an item (a session, tags and metadata), and the conditions that test them."""

import json
from collections.abc import Collection, Mapping
from hashlib import blake2b, sha256
from operator import ge, gt, le, lt
from typing import Any, Literal, NamedTuple, get_args

from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.store.inputs import check_name, check_text
from fastweights.store.texts.credentials import masked, masked_keys, with_masks

Names = str | Collection[str]
Metadata = Mapping[str, Any]
# A label as it is indexed. Values of different types are never equal, and bytes have no order.
Indexed = str | int | float | bytes

_MOST_TAGS, _MOST_KEYS, _MOST_CHOICES = 100, 100, 500
_LONGEST_METADATA, _LONGEST_INDEXED = 200_000, 500  # characters
_DEEPEST = 32
LABELS = ("session", "tags", "metadata")
_Operator = Literal["$eq", "$ne", "$in", "$gt", "$gte", "$lt", "$lte"]
ORDERS = {"$gt": gt, "$gte": ge, "$lt": lt, "$lte": le}


def listed(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def checked_labels(
    session: str | None = None, tags: Names | None = None, metadata: Metadata | None = None
) -> dict[str, Any]:
    """By name, those that were given, in their stored form."""
    labels: dict[str, Any] = {}
    if session is not None:
        check_name("session", session)
        labels["session"] = session
    if tags is not None:
        if isinstance(tags, Mapping) or len(names := listed(tags)) > _MOST_TAGS:
            raise InputError(f"tags is {tags!r:.40}; give a list of at most {_MOST_TAGS} names")
        for tag in names:
            check_name("a tag", tag)
        labels["tags"] = tuple(sorted(set(names)))
    if metadata is not None:
        if not isinstance(metadata, Mapping) or len(metadata) > _MOST_KEYS:
            raise InputError(f"metadata is {metadata!r:.40}; give a mapping of at most {_MOST_KEYS} keys")
        for key in metadata:
            check_name("a key of metadata", key)
        labels["metadata"] = through_json("metadata", metadata)
    return labels


def masked_labels(labels: dict[str, Any]) -> dict[str, Any]:
    """`checked_labels` without their secrets. Sessions and tags must stay distinct, so lose only keys."""
    session, tags = labels.get("session"), labels.get("tags")
    session, tags = session and masked_keys(session), tags and list(map(masked_keys, tags))
    return checked_labels(session, tags, masked(labels.get("metadata")))


def through_json(name: str, mapping: Metadata) -> dict[str, Any]:
    """A copy, as it will come back from the file."""
    if not isinstance(mapping, Mapping):
        raise InputError(f'{name} is {mapping!r:.40}; give a mapping such as {{"project": "atlas"}}')
    try:
        _check_nesting(dict(mapping), _DEEPEST)
        text = json.dumps(dict(mapping), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not JSON ({error}); use texts, numbers, lists and mappings") from None
    check_text(name, text, _LONGEST_METADATA)
    return json.loads(text)


def _check_nesting(value: Any, levels: int) -> None:
    if levels < 0:
        raise ValueError(f"it is nested over {_DEEPEST} deep")
    if isinstance(value, dict):
        # JSON would turn any other key into a text, and so give back something else.
        if not all(isinstance(key, str) for key in value):
            raise ValueError("a key is not a text")
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple) else ():
        _check_nesting(inner, levels - 1)


def label_key(session: str | None, tags: Collection[str], metadata: Metadata) -> str:
    """A text that is equal for equal labels, and empty for none. Unlike `==`, it tells 1 from true."""
    return json.dumps([session, tags, metadata], sort_keys=True) + "\n" if session or tags or metadata else ""


def entry_keys(session: str | None, tags: Collection[str], metadata: Metadata) -> bytes:
    """The `entry_key` of each label, joined."""
    entries = [("tag", tag) for tag in tags] + [(f"metadata.{key}", value) for key, value in metadata.items()]
    if session is not None:
        entries.append(("session", session))
    return b"".join(entry_key(name, indexed(value)) for name, value in entries)


def entry_key(name: str, value: Indexed) -> bytes:
    """16 bytes, which are equal for equal labels."""
    if isinstance(value, bytes):
        spelled = f"b{value.hex()}"
    elif isinstance(value, str):
        spelled = f"t{value}"
    else:
        spelled = f"n{int(value) if value == int(value) else value}"
    return blake2b(f"{len(name)}:{name}{spelled}".encode(), digest_size=16).digest()


def indexed(value: Any) -> Indexed:
    if isinstance(value, str) and len(value) <= _LONGEST_INDEXED:
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63:
        return value
    return sha256(json.dumps(value, sort_keys=True).encode()).digest()


class Condition(NamedTuple):
    """A test of the label `name`. An order uses the first of `values`."""

    name: str
    operator: str
    values: list[Indexed]


def conditions(session: Names | None, tags: Names | None, where: Metadata | None) -> list[Condition]:
    """What an item must meet to be in one of these sessions, have all of these tags, and match `where`."""
    found = [_condition("tag", "$eq", tag) for tag in checked_labels(tags=tags).get("tags", ())]
    if session is not None:
        for name in (sessions := listed(session)):
            check_name("session", name)
        found.append(_condition("session", "$in", sessions))
    for key, test in through_json("where", {} if where is None else where).items():
        if key.startswith("$"):
            raise InputError(f'where has {key!r:.40}; every key must match, and "$in" gives it a choice')
        has_operators = isinstance(test, dict) and any(name.startswith("$") for name in test)
        if isinstance(test, dict) and test and all(f"${name}" in get_args(_Operator) for name in test):
            raise InputError(f"where has {test!r:.40}; an operator starts with $, as in '$gte'")
        for operator, value in test.items() if has_operators else [("$eq", test)]:
            found.append(_condition(f"metadata.{key}", operator, value))
    return found


def _condition(name: str, operator: str, value: Any) -> Condition:
    check(_Operator, operator=operator)
    if operator == "$in":
        if not isinstance(value, list) or len(value) > _MOST_CHOICES:
            raise InputError(f"the choices are {value!r:.40}; give a list of at most {_MOST_CHOICES}")
    elif operator not in ("$eq", "$ne") and isinstance(indexed(value), bytes):
        raise InputError(f"{operator} has {value!r:.40}; give it a number or a short text")
    values = value if operator == "$in" else [value]
    return Condition(name, operator, list(map(indexed, with_masks(values))))
