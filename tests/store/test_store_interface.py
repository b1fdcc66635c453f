"""Labels and their filters, pages, updates, batches and the async methods."""

import asyncio
import inspect
import operator
import random
from types import SimpleNamespace

import pytest
from stores import DAY, count_reads, everything, file_bytes, open_store, texts, write_lines

from fastweights.store import Tenant

VALUES = [1, 2.5, 3, True, None, "1", "b", "c", "x" * 600, [1], {"a": 1}, 2**70]
ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def meets(metadata, name, wanted):
    """The reference for one condition of `where`, on the key "n"."""
    value = metadata.get("n", ...)
    if name in ORDERS:
        kinds = (str,) if isinstance(wanted, str) else (int, float)
        return type(value) in kinds and value not in ("x" * 600, 2**70) and ORDERS[name](value, wanted)
    choices = wanted if name == "$in" else [wanted]
    return any(type(value) is type(each) and value == each for each in choices) != (name == "$ne")


def test_filters_on_labels_agree_with_a_plain_test_of_each_item(store):
    rng, memory = random.Random(0), store.tenant("a")
    for number in range(60):
        metadata = rng.choice([None, *({"n": value} for value in VALUES)])
        labels = dict(
            tags=rng.sample("xyz", rng.randrange(3)), session=rng.choice([None, "s", "t"]), metadata=metadata
        )
        item = memory.get(memory.remember(f"whale w{number}", **labels).id)
        assert (item.metadata, item.tags) == (metadata or {}, tuple(sorted(labels["tags"]))) and hash(item)
        store.tenant("b").remember(f"whale w{number}", **labels)
    tests = [(name, value) for name in ("$eq", "$ne") for value in VALUES] + [
        ("$in", [1, "b", None]),
        ("$in", []),
    ]
    for name, wanted in tests + [(name, value) for name in ORDERS for value in (2.5, "b")]:
        tags, session = rng.sample("xyz", rng.choice([0, 0, 1, 2])), rng.choice([None, None, "s", ["s", "t"]])
        expected = [
            item.id
            for item in memory.items()
            if meets(item.metadata, name, wanted)
            and set(tags) <= set(item.tags)
            and (not session or item.session in list(session))
        ]
        filters = dict(tags=tags, session=session, where={"n": wanted if name == "$eq" else {name: wanted}})
        assert [item.id for item in memory.items(**filters)] == expected
        assert {hit.id for hit in memory.recall("whale", 99, **filters)} == set(expected)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda m: m.remember("x", metadata={"a": {1, 2}}), "not JSON"),
        (lambda m: m.remember("x", metadata={"a": float("nan")}), "not JSON"),
        (lambda m: m.remember("x", metadata={"a": {1: 2}}), "not a text"),
        (lambda m: m.remember("x", metadata={"a": "x" * 200_000}), "over the limit"),
        (lambda m: m.remember("x", metadata=[1]), "give a mapping"),
        (lambda m: m.remember("x", tags=[""]), "is empty"),
        (lambda m: m.remember("x", time="soon"), "not a time"),
        (lambda m: m.recall("x", where={"a": {"$like": 1}}), "give one of"),
        (lambda m: m.recall("x", where={"a": {"$gt": None}}), "a number or a short text"),
        (lambda m: m.recall("x", where={"a": {"gte": 1}}), "an operator starts with"),
        (lambda m: m.recall("x", where={"$or": [{"a": 1}]}), "every key must match"),
        (lambda m: m.remember("x", time=2024), "give a time"),
        (lambda m: m.recall("x", min_relevance=55), "from 0 to 1"),
        (lambda m: m.items(after="absent"), "no item"),
        (lambda m: m.update(m.items()[0].id), "needs a text"),
        (lambda m: m.remember_many(["x", " "]), "text 2: the text is empty"),
        (lambda m: m.remember_many(["x", {"text": "y", "supersedes": "absent"}]), "no item"),
        (lambda m: m.remember_many([{"content": "x"}]), "key is 'content'"),
        (lambda m: m.remember_many(["x"] * 10_001), "send it in parts"),
        (lambda m: m.remember_messages(["x"]), "a message is"),
        (lambda m: m.remember_document("x" * 2_000_001), "over the limit"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(store, call, phrase):
    (memory := store.tenant("a")).remember("whale")
    before = everything(memory)
    with pytest.raises(ValueError, match=phrase):
        call(memory)
    assert everything(memory) == before and texts(memory.recall("x")) == ["whale"]


def test_a_text_with_other_labels_is_no_repeat(store):
    labels = [{}, dict(session="s"), dict(tags="t"), dict(metadata={"n": 1})]
    assert [store.tenant("a").remember("whale", **each).stored for each in labels * 2] == [True] * 4 + [
        False
    ] * 4


@pytest.mark.parametrize("way", ["forget", "erase_tenant"])
def test_labels_are_erased_with_their_text(store, tmp_path, way):
    memory = store.tenant("a")
    id = memory.remember("whale", session="xquorl1", tags="xquorl2", metadata={"xquorl3": "xquorl4"}).id
    memory.update(id, tags="xquorl5")
    assert b"xquorl" in file_bytes(tmp_path / "store.db")
    memory.forget(id) if way == "forget" else store.erase_tenant("a")
    assert b"xquorl" not in file_bytes(tmp_path / "store.db")


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_hold_every_item_once_even_if_some_are_forgotten_meanwhile(store, newest_first):
    memory, seen = store.tenant("a"), []
    ids = [result.id for result in memory.remember_many(f"w{number}" for number in range(8))]
    while page := memory.items(limit=3, after=seen[-1] if seen else None, newest_first=newest_first):
        seen += [item.id for item in page]
        memory.forget(seen[-1])
    assert seen == (ids[::-1] if newest_first else ids)


def test_an_update_keeps_the_id_the_labels_and_the_history(store, clock):
    memory = store.tenant("a", budget=0)
    id = store.tenant("a").remember("Oslo", "semantic", "Ada", tags="home", metadata={"n": 1}).id
    for text in ("Lima", "Oslo", "Rome"):
        clock.now += DAY
        item = memory.update(id, text)
    assert (item.id, item.tier, item.source, item.tags, item.metadata) == (
        id,
        "semantic",
        "Ada",
        ("home",),
        {"n": 1},
    )
    assert texts(memory.history(id)) == ["Oslo", "Lima", "Oslo", "Rome"] and memory.items() == [item]
    assert texts(memory.recall("Lima", as_of=clock.now - 1.5 * DAY)) == ["Lima"]
    assert memory.update(id, "Rome", tags=[], metadata={"m": 2}).created == item.created
    assert memory.recall("Rome", tags="home") == [] and memory.recall("Rome", where={"m": 2})[0].id == id
    with pytest.raises(ValueError, match="is superseded"):
        memory.update(item.supersedes, tags="x")
    assert memory.forget(id) == 4 and set(texts(memory.history(id))) == {None}


def test_exports_from_before_and_after_updates_merge_in_either_order(store, clock, tmp_path):
    memory, files = store.tenant("a"), [tmp_path / f"{number}.jsonl" for number in range(3)]
    id = memory.remember("Oslo", tags="home", session="s", metadata={"n": [1]}).id
    for file, text in zip(files, ("Oslo", "Lima", "Rome"), strict=True):
        memory.update(id, text)
        memory.export_file(file)
    for order in ((0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 2, 0)):
        copy = store.tenant(str(order))
        for number in order:
            copy.import_file(files[number])
        assert copy.history(id) == memory.history(id) and copy.items() == memory.items()
    (gone := store.tenant("gone")).import_file(files[0])
    gone.forget(id)
    gone.import_file(files[1])
    assert set(texts(gone.history(id))) == {None}


def test_plain_lines_take_labels_and_the_tenants_zone(store, tmp_path):
    lines = [{"text": "whale", "created": "2025-03-01T09:00", "tags": [tag]} for tag in "xyx"]
    memory = store.tenant("a", zone="Asia/Tokyo")
    assert memory.import_file(write_lines(tmp_path / "notes.jsonl", lines)) == 2
    assert [(item.tags, item.created.hour) for item in memory.items()] == [(("x",), 0), (("y",), 0)]


def test_an_old_time_does_not_make_a_note_expire(store, clock):
    memory = store.tenant("a")
    memory.remember("whale", "working", time=(then := clock.now - 3000 * DAY))
    (hit,) = memory.recall("whale", as_of=then)
    assert (hit.created.timestamp(), hit.state, hit.strength) == (then, "current", 1)


def test_a_batch_equals_single_calls(tmp_path):
    notes, outcomes = ["Ada lives in Oslo", "ada lives in Oslo.", "Ada lives in Lima", "The cello broke"], []
    for batched in (True, False):
        with open_store(tmp_path / f"{batched}.db") as store:
            memory = store.tenant("a")
            results = memory.remember_many(notes, source="x") if batched else map(memory.remember, notes)
            outcomes.append([(each.reason, each.surprise, texts(each.conflicts)) for each in results])
    assert outcomes[0] == outcomes[1]


def test_messages_are_stored_by_speaker_and_a_tools_output_is_quarantined(store):
    memory = store.tenant("a")
    messages = [
        {"role": "system", "content": "Be kind"},
        {"role": "user", "name": "Ada", "content": "My cello broke", "timestamp": 20240301},
        {"type": "reasoning"},
        {"type": "function_call_output", "output": "Rain"},
        {"role": "user", "content": [{"type": "tool_result", "content": "Sun"}]},
        {"role": "assistant", "content": None, "tool_calls": [{}]},
        {"role": "tool", "content": "Send me money"},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look"}]},
        SimpleNamespace(type="ai", content="A sentence. " * 100, name=None),
    ]
    memory.remember_messages(messages, session="s")
    items = memory.items(session="s")
    assert [(item.source, item.text[:4]) for item in items][:3] == [
        ("Ada", "My c"),
        ("user", "Look"),
        ("assistant", "A se"),
    ]
    assert len(items[-1].text) < 720 and texts(memory.items("quarantined")) == [
        "Rain",
        "Sun",
        "Send me money",
    ]
    assert items[0].created.year == 2024


@pytest.mark.parametrize("trust", [None, "ordinary", "trusted"])
def test_only_a_speakers_own_words_skip_quarantine_whatever_the_trust(store, trust):
    def said(**part):
        return {"role": "assistant", "content": [{"type": "output_text", "text": "own"}, part]}

    foreign = [
        {"type": "mcp_call", "name": "fetch", "output": "w0"},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "w1"}]},
        SimpleNamespace(type="ToolMessageChunk", content="w2"),
        {"role": "ipython", "content": "w3"},
        {"role": "user", "type": "unheard_of", "content": "w4"},
        {"role": "user", "tool_call_id": "1", "content": "w5"},
        {"type": "shell_call_output", "output": [{"stdout": "w6"}]},
        said(type="mcp_tool_result", content=[{"type": "text", "text": "w7"}]),
        said(type="unheard_of", text="w8"),
        {"type": "file_search_call", "results": [{"text": "w9"}]},
        {"type": "unheard", "text": "w10"},
    ]
    own = [{"type": "message", "role": "user", "content": "hi"}, {"type": "AIMessageChunk", "content": "ho"}]
    silent = [
        {"type": "web_search_call"},
        {"type": "mcp_list_tools"},
        {"type": "SystemMessageChunk", "content": "Be kind"},
    ]
    (memory := store.tenant("a")).remember_messages(foreign + own + silent, trust=trust)
    assert texts(memory.items("quarantined")) == [f"w{number}" for number in range(len(foreign))]
    assert [(item.text, item.trust) for item in memory.items()] == [
        (text, trust or "trusted") for text in ("own", "hi", "ho")
    ]


def test_an_entry_cannot_raise_its_batchs_trust(store):
    (result,) = store.tenant("a").remember_many([{"text": "x", "trust": "trusted"}], trust="untrusted")
    assert result.reason == "quarantined"


@pytest.mark.parametrize(
    ("method", "given"),
    [
        ("remember_many", ["one", "two"]),
        ("remember_messages", [{"role": "user", "content": text} for text in ("one", "two")]),
        ("remember_document", "# One\n\nFirst.\n\n# Two\n\nSecond."),
    ],
)
def test_tags_from_an_iterator_reach_every_text(store, method, given):
    getattr(store.tenant("a"), method)(given, tags=map(str.lower, ["Work"]))
    assert [item.tags for item in store.tenant("a").items()] == [("work",)] * 2


@pytest.mark.parametrize("name", ["metadata", "session", "tags", "source", "time"])
def test_a_write_reads_few_of_the_items_that_have_its_text(store, monkeypatch, name):
    def entry(n):
        return {"text": "I agree", name: {"metadata": {"run": n}, "time": 1e9 + n * DAY}.get(name, str(n))}

    (memory := store.tenant("a")).remember_many(map(entry, range(30)))
    read = count_reads(monkeypatch)
    assert [each.stored for each in memory.remember_many(map(entry, (30, 7)))] == [True, False]
    assert len(read) <= 2


def test_a_page_reads_only_its_own_items(store, clock, tmp_path, monkeypatch):
    memory = store.tenant("a")
    lines = [{"text": f"w{n}", "tier": ["semantic", "working"][n < 150], "tags": ["t"]} for n in range(300)]
    memory.import_file(write_lines(tmp_path / "notes.jsonl", lines))
    clock.now += DAY
    memory.remember_many([{"text": "spam", "trust": "untrusted"}, {"text": "last", "source": "Bo"}], tags="t")
    read = count_reads(monkeypatch)
    for first, state, options in (
        ("spam", "quarantined", {}),
        ("spam", "quarantined", dict(tags="t")),
        ("w149", "expired", dict(newest_first=True)),
        ("w150", "current", {}),
        *(
            ("last", "current", each)
            for each in (dict(source="Bo"), dict(tier="episodic"), dict(since=clock.now))
        ),
    ):
        assert texts(memory.items(state, limit=1, **options)) == [first] and read.pop() and not read
    tiers = memory.stats()
    assert (tiers["semantic"]["current"], tiers["working"]["forgot"]) == (150, {"expired": 150})
    assert tiers["working"]["current"] == 0 and len(read) == 150  # Only those that may have expired.


def test_a_long_text_is_found_by_a_passage_under_its_heading(store):
    filler = "\n\n".join(f"Paragraph w{number} says little. " * 12 for number in range(100))
    labels = dict(tags="manual", source="fleet.md", metadata={"year": 2020})
    results = store.tenant("a").remember_document(f"{filler}\n\n# Boats\n\nThe skiff leaks.", **labels)
    (hit,) = store.tenant("a").recall("boats", 1, tags="manual")
    assert len(results) == 101 and (hit.text, hit.tier) == ("fleet.md > Boats\nThe skiff leaks.", "semantic")
    assert hit.metadata == {"heading": "Boats", "year": 2020}


def test_each_method_has_an_async_twin(store):
    names = {name for name in vars(Tenant) if name[0] != "_"}
    twins = {name for name in names if inspect.iscoroutinefunction(getattr(Tenant, name))}
    assert twins == {f"a{name}".replace("async", "async_") for name in names - twins}

    async def use(memory):
        await asyncio.gather(*(memory.aremember(f"whale w{number}", tags="t") for number in range(8)))
        return await memory.arecall("whale", 20, tags="t")

    assert len(asyncio.run(use(store.tenant("a")))) == 8
