"""`LangGraphStore`: against LangGraph's own store, in a graph, and where a tenant would lose a put."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import TypedDict

import pytest

pytest.importorskip("langgraph")

from langgraph.graph import START, StateGraph
from langgraph.store.base import BaseStore, GetOp, PutOp
from langgraph.store.memory import InMemoryStore
from stores import DAY, bag_of_words, count_reads, file_bytes, open_store, texts

from fastweights.common.errors import InputError
from fastweights.store.langgraph import LangGraphStore

NOTES = ("ada", "notes")
WORDS = ["ferret", "cello", "harbour", "lentil", "glacier", "tram"]


@pytest.fixture
def memory(store):
    return store.tenant("ada")


@pytest.fixture
def ours(memory):
    return LangGraphStore(memory)


def keys(found):
    return [item.key for item in found]


def contents(found):
    """Namespaces come in another order in `InMemoryStore`, but the keys of each do not."""
    rows = [(item.namespace, item.key, item.value, item.score) for item in found]
    return sorted(rows, key=lambda row: row[0])


def once_before(monkeypatch, memory, method, action):
    """Stands in for another process, which acts just before the next call of `method`."""

    def call(*arguments, **options):
        monkeypatch.undo()
        action()
        return getattr(memory, method)(*arguments, **options)

    monkeypatch.setattr(memory, method, call)


def test_random_operations_match_the_in_memory_store(ours):
    pick = random.Random(0).choice
    theirs = InMemoryStore(index={"dims": 64, "embed": lambda texts: bag_of_words(texts).tolist()})
    names = [("a",), ("b",), ("a", "b"), ("a", "a"), ("a", "b", "a"), ("b", "b", "a"), ("ab",)]
    paths = [None, ("a",), ("*", "b"), ("b", "*"), ("*", "*", "a")]
    filters = [None, {"n": 1}, {"deep": {"on": True}}, {"deep": {"list": [1, {"$gt": 0}]}}, {"none": None}]
    filters += [{"n": {name: 1}} for name in ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")]
    for _ in range(80):
        name, key = pick(names), pick("xyz")
        value = {"text": pick(WORDS), "n": pick([0, 1, 2.5]), "deep": {"on": pick([True, False])}}
        value["deep"]["list"] = [1, pick([0, 1])]
        deletes, index = pick([True, False, False, False]), pick([None, None, False, ["text"], ["absent"]])
        # `InMemoryStore` keeps the vectors of a key's earlier value, so it is given none to keep.
        theirs._vectors[name].pop(key, None)
        for each in (ours, theirs):
            each.delete(name, key) if deletes else each.put(name, key, value, index)

        name, key = pick(names), pick("xyz")
        one, other = ours.get(name, key), theirs.get(name, key)
        assert (one and (one.namespace, one.key, one.value)) == (other and (name, key, other.value))

        prefix, options = name[: pick(range(4))], {"filter": pick(filters), "limit": 100}
        found = ours.search(prefix, **options)
        assert contents(found) == contents(theirs.search(prefix, **options))
        assert ours.search(prefix, **options | {"limit": 2, "offset": 1}) == found[1:3]

        options["query"] = pick(WORDS)
        found, expected = ours.search(prefix, **options), theirs.search(prefix, **options)
        one, other = ([(x.namespace, x.key, x.score is None) for x in each] for each in (found, expected))
        assert sorted(one) == sorted(other) and [x[2] for x in one] == [x[2] for x in other]
        assert ours.search(prefix, **options | {"limit": 2, "offset": 1}) == found[1:3]

        # It also lists namespaces that are empty, or were only asked for.
        for empty in [name for name, held in theirs._data.items() if not held]:
            del theirs._data[empty]
        options = dict(prefix=pick(paths), suffix=pick(paths), max_depth=pick([None, 1, 2]))
        options |= dict(limit=pick([2, 100]), offset=pick([0, 0, 1]))
        assert ours.list_namespaces(**options) == theirs.list_namespaces(**options)


def test_a_graph_remembers_after_the_file_is_reopened(tmp_path):
    class State(TypedDict):
        said: str
        recalled: list[str]

    def node(state: State, *, store: BaseStore):
        found = store.search(NOTES, query=state["said"], limit=1)
        store.put(NOTES, state["said"], {"text": state["said"]})
        return {"recalled": keys(found)}

    async def anode(state: State, *, store: BaseStore):
        found = await store.asearch(NOTES, query=state["said"], limit=1)
        await store.aput(NOTES, state["said"], {"text": state["said"]})
        return {"recalled": keys(found)}

    def run(step, said):
        with open_store(tmp_path / "graph.db") as store:
            builder = StateGraph(State).add_node("step", step).add_edge(START, "step")
            graph, state = builder.compile(store=LangGraphStore(store.tenant("ada"))), {"said": said}
            return (graph.invoke(state) if step is node else asyncio.run(graph.ainvoke(state)))["recalled"]

    assert run(node, "The ferret is called Odo") == []
    assert run(anode, "A cello needs strings") == ["The ferret is called Odo"]
    assert run(anode, "ferret") == ["The ferret is called Odo"]
    assert run(node, "cello") == ["A cello needs strings"]


def test_a_second_put_keeps_the_item_and_its_creation_time(ours, memory):
    seen = []
    for value in ({"text": "tram", "n": 1}, {"text": "tram", "n": True}, {"text": "Tram."}, {}, {}):
        ours.put(NOTES, "k", value)
        seen.append((ours.get(NOTES, "k"), *memory.items()))
        assert repr(seen[-1][0].value) == repr(value)
    assert len({(got.created_at, item.id, item.tier) for got, item in seen}) == 1
    times = [got.updated_at for got, _ in seen]
    assert times == sorted(set(times)) and times[0] == seen[0][0].created_at


def test_values_and_names_come_back_as_put(ours):
    value = {"z": "a\0b 🦦", "a": [10**30, -0.0, 1.0, None, {"$gt": {}}], "long": "word " * 10_000}
    names = [("a", "b"), ("a/b",), ('a", "b',), ("a",), ("A",), (" ",), ("*",), ("é",), ("e\u0301",)]
    names += [("x" * 900 + end,) for end in "12"] + [("d",) * 97]
    places = [(name, key) for name in names for key in ("", "b")]
    for number, place in enumerate(places):
        ours.put(*place, {"n": number, "text": "same"})
    assert [ours.get(*place).value["n"] for place in places] == list(range(len(places)))
    assert ours.list_namespaces() == sorted(names)
    assert {item.namespace for item in ours.search(("a",))} == {("a",), ("a", "b")}
    ours.put(NOTES, "k" * 900, value)
    assert repr(ours.get(NOTES, "k" * 900).value) == repr(value)


def test_the_text_is_prose_from_the_chosen_fields(memory):
    value = {"title": "Trams", "parts": [{"body": "Red ones."}, {"body": "[Old] ones."}], "n": 3}
    LangGraphStore(memory).put(NOTES, "all", value)
    (ours := LangGraphStore(memory, fields=["title"])).put(NOTES, "fields", value)
    ours.put(NOTES, "index", value, index=["parts[*].body"])
    ours.put(NOTES, "hidden", value, index=False)
    prose = "Red ones.\n[Old] ones."
    assert texts(memory.items())[:3] == [f"{prose}\nTrams", "Trams", prose]
    found, hits = ours.search(NOTES, query="Trams"), memory.recall("Trams")
    assert (found[0].key, found[0].score) == ("fields", hits[0].score)
    assert (found[-1].key, found[-1].score) == ("hidden", None)
    assert LangGraphStore(memory, min_relevance=0.9).search(NOTES, query="glacier") == []


def test_a_filter_reaches_a_poor_match_and_skips_values_without_the_number(ours):
    ours.put(NOTES, "wanted", {"text": "glacier", "n": 2})
    for number in range(12):
        ours.put(NOTES, str(number), {"text": f"tram {number}"})
    assert keys(ours.search(NOTES, query="tram", filter={"n": {"$gt": 1}}, limit=1)) == ["wanted"]


def test_other_items_are_invisible(store, memory, ours):
    memory.remember("The tram is red.", "semantic", metadata={"namespace": NOTES, "key": "k", "value": {}})
    LangGraphStore(store.tenant("bo")).put(NOTES, "k", {"text": "tram"})
    ours.delete(NOTES, "k")
    assert not (ours.get(NOTES, "k") or ours.search(()) or ours.search((), query="tram"))
    assert ours.list_namespaces() == [] and len(memory.items()) == 1


def test_a_batch_reads_before_it_writes(ours):
    assert ours.batch([PutOp(NOTES, "k", {}), PutOp(NOTES, "k", {"n": 2}), GetOp(NOTES, "k")]) == [None] * 3
    assert ours.get(NOTES, "k").value == {"n": 2}


def test_delete_erases_every_version_from_the_file(ours, tmp_path):
    secrets = ["zebrafirst", "zebrasecond", "zebraaside", "zebrahidden", "zebrakey", "zebraspace"]
    place = (("zebraspace",), "zebrakey")
    ours.put(NOTES, "kept", {"text": "tram"})
    ours.put(*place, {"text": "zebrafirst"})
    ours.put(*place, {"text": "zebrasecond", "aside": "zebraaside"}, index=["text"])
    ours.put(*place, {"text": "zebrasecond"})
    ours.put(*place, {"text": "zebrahidden"}, index=False)
    assert all(secret.encode() in file_bytes(tmp_path / "store.db") for secret in secrets)
    asyncio.run(ours.adelete(*place))
    assert b"zebra" not in file_bytes(tmp_path / "store.db")
    assert keys(ours.search(())) == ["kept"]


def test_time_hides_no_key(tmp_path, clock):
    with open_store(tmp_path / "old.db", clock, tiers={"semantic": {"ttl": DAY}}) as store:
        ours = LangGraphStore(memory := store.tenant("ada"))
        ours.put(NOTES, "k", {"text": "zebra"})
        for text in ("zebra tram", "zebra tram", "zebra cello"):
            ours.put(NOTES, "k", {"text": text})
            assert texts(memory.items()) == [text]
            clock.now += 4000 * DAY
            assert memory.items("expired") and not memory.items()
            found = [ours.get(NOTES, "k"), *ours.search(NOTES), *ours.search(NOTES, query="zebra")]
            assert [item.value for item in found] == [{"text": text}] * 3
        ours.delete(NOTES, "k")
        assert b"zebra" not in file_bytes(tmp_path / "old.db")


def test_threads_that_put_one_new_key_leave_one_item(store, memory):
    barrier = Barrier(6)

    def put(word):
        barrier.wait()
        LangGraphStore(store.tenant("ada")).put(NOTES, "k", {"text": word})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(put, WORDS))
    (item,) = memory.items()
    assert len(memory.history(item.id)) == 6


def test_a_key_that_two_processes_created_reads_as_one(ours, memory, tmp_path):
    ours.put(NOTES, "k", {"text": "zebra tram"})
    (first,) = memory.items()
    # What a process writes if it looked for the key before that put.
    metadata = first.metadata | {"value": {"text": "zebra cello"}}
    memory.remember("zebra cello", first.tier, first.source, tags=first.tags, metadata=metadata)
    for text in ("zebra cello", "zebra harbour"):
        found = [ours.get(NOTES, "k"), *ours.search(NOTES), *ours.search(NOTES, query="tram", limit=1)]
        assert [item.value for item in found] == [{"text": text}] * 3
        ours.put(NOTES, "k", {"text": "zebra harbour"})
    ours.delete(NOTES, "k")
    assert b"zebra" not in file_bytes(tmp_path / "store.db")


def test_writes_survive_another_process_changing_the_key(ours, memory, monkeypatch, tmp_path):
    def forget():
        memory.forget(memory.items()[0].id)

    ours.put(NOTES, "k", {"text": "tram"})
    once_before(monkeypatch, memory, "update", forget)
    ours.put(NOTES, "k", {"text": "cello"})
    assert ours.get(NOTES, "k").value == {"text": "cello"}
    once_before(monkeypatch, memory, "forget", forget)
    ours.delete(NOTES, "k")
    ours.put(NOTES, "k", {"text": "zebra"})
    once_before(monkeypatch, memory, "forget", lambda: memory.update(memory.items()[0].id, "harbour"))
    ours.delete(NOTES, "k")
    assert b"zebra" not in file_bytes(tmp_path / "store.db")


@pytest.mark.parametrize(
    "value, cause",
    [
        *((each, "not JSON") for each in ({"a": {1}}, {"a": (1,)}, {1: "a"}, {"a": float("nan")})),
        ({"a": "\ud800"}, "surrogate"),
        ({"a": "x" * 200_000}, "over the limit"),
        (["a"], "give a mapping"),
    ],
)
def test_a_bad_value_is_refused_and_changes_nothing(ours, value, cause):
    ours.put(NOTES, "old", {"n": 1})
    before = ours.search(())
    for key in ("old", "new"):
        with pytest.raises(InputError, match=f"'{key}' was not written.*{cause}"):
            ours.put(NOTES, key, value)
    assert ours.search(()) == before


def test_a_secret_in_a_value_is_masked_unless_asked_for(ours, memory, tmp_path):
    value = {"text": "Use ghp_" + "zebra1" * 6}
    with pytest.warns(UserWarning, match="was masked"):
        ours.put(NOTES, "k", value)
    assert "[masked-" in ours.get(NOTES, "k").value["text"] and b"zebra" not in file_bytes(
        tmp_path / "store.db"
    )
    LangGraphStore(memory, keep_secrets=True).put(NOTES, "k", value)
    assert ours.get(NOTES, "k").value == value


def test_a_delete_reads_each_version_a_few_times_and_a_page_reads_only_itself(ours, monkeypatch):
    for number in range(40):
        ours.put(NOTES, "k", {"text": f"turn {number}"})
        ours.put(NOTES, str(number), {"text": "tram"})
    read = count_reads(monkeypatch)
    assert keys(ours.search(NOTES, limit=3)) == ["k", "0", "1"] and len(read) <= 6
    assert ours.list_namespaces() == [NOTES] and len(read) <= 7
    ours.delete(NOTES, "k")
    assert len(read) < 5 * 40


def test_a_batch_of_deletes_scrubs_the_file_once(ours, memory, monkeypatch):
    ours.batch([PutOp(NOTES, key, {"text": "tram"}) for key in "abcd"])
    scrubs, real = [], memory._store.database.scrub
    monkeypatch.setattr(memory._store.database, "scrub", lambda: scrubs.append(real()))
    ours.batch([PutOp(NOTES, key, {"text": "bus"} if key == "b" else None) for key in "abcd"])
    assert keys(ours.search(NOTES)) == ["b"] and len(scrubs) == 1


def test_bad_arguments_are_refused(store, memory, ours):
    with pytest.raises(NotImplementedError, match="TTL"):
        ours.put(NOTES, "k", {}, ttl=5)
    with pytest.raises(TypeError, match="tenant"):
        LangGraphStore(store)
    ours.put(NOTES, "k", {"n": 1})
    for cause, call in {
        "ttl": lambda: ours.batch([PutOp(NOTES, "a", {}), PutOp(NOTES, "b", {}, ttl=5)]),
        "at most 97": lambda: ours.put(("d",) * 98, "k", {}),
        "operator": lambda: ours.search(NOTES, filter={"n": {"$in": [1]}}),
        "give it a number": lambda: ours.search(NOTES, filter={"n": {"$gt": "May"}}),
        "limit": lambda: ours.search(NOTES, limit=-1),
        "min_relevance": lambda: LangGraphStore(memory, min_relevance=2),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
    assert keys(ours.search(())) == ["k"]


@pytest.mark.parametrize("options, cause", [({"budget": 0}, "budget"), ({"trust": "untrusted"}, "untrusted")])
def test_a_put_that_the_gate_refuses_raises(store, ours, options, cause):
    with pytest.raises(InputError, match=cause):
        LangGraphStore(store.tenant("ada", **options)).put(NOTES, "k", {"text": "tram"})
    assert ours.get(NOTES, "k") is None


def test_a_less_trusted_tenant_can_only_read_a_key(store, ours):
    ours.put(NOTES, "k", {"text": "tram"})
    lesser = LangGraphStore(store.tenant("ada", trust="ordinary"))
    for value in ({"text": "cello"}, None):
        with pytest.raises(InputError, match="cannot"):
            lesser.put(NOTES, "k", value)
    assert lesser.get(NOTES, "k").value == {"text": "tram"}


def test_a_full_tier_refuses_a_new_key_and_evicts_none(tmp_path, clock):
    with open_store(tmp_path / "full.db", clock, tiers={"semantic": {"capacity": 40, "ttl": DAY}}) as store:
        ours = LangGraphStore(store.tenant("ada"))
        ours.batch(PutOp(NOTES, str(number), {}) for number in range(40))
        for _ in ("current", "expired"):
            with pytest.raises(InputError, match="no room"):
                ours.put(NOTES, "new", {})
            ours.put(NOTES, "0", {"text": "tram"})
            clock.now += 4000 * DAY
        ours.delete(NOTES, "1")
        ours.put(NOTES, "new", {})
        assert len(ours.search(NOTES, limit=100)) == 40
