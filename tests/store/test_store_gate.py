"""What an agent's memory writes."""

import math
import random
import uuid

import numpy as np
import pytest
import torch
from stores import DAY, open_store, texts, write_lines

from fastweights.ops import MemoryState, memory_read, memory_scan
from fastweights.store.embedding.embedder import unit
from fastweights.store.writing import gate
from fastweights.store.writing.surprise import memory_error


def chatter(rng):
    return " ".join(f"w{rng.randrange(300)}" for _ in range(rng.randint(5, 12)))


@pytest.mark.parametrize(("items", "dim"), [(1, 8), (20, 384), (100, 16)])
def test_the_memorys_error_is_that_of_the_librarys_delta_rule(items, dim):
    vectors = unit(np.random.default_rng(0).normal(1, 1, (items + 1, dim))).astype(np.float32)
    past, new = torch.from_numpy(vectors)[None, :, None].split([items, 1], dim=1)
    zeros, empty = torch.zeros(past.shape[:3]), MemoryState.initial([torch.zeros(1, 1, dim, dim)])
    gates = dict(lr=zeros + 0.5, log_momentum=zeros - math.inf, log_retention=zeros)
    _, state = memory_scan(past, past, past, empty, **gates, rule="delta", backend="reference")
    expected = (memory_read(new, state) - new).norm().item()
    assert memory_error(vectors[-1], vectors[:-1]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "again", ["The user prefers dark mode.", "user  prefers dark mode", "The User prefers Dark Mode!\n"]
)
def test_a_repeat_reinforces_the_item_that_is_there(store, again):
    memory = store.tenant("a")
    first, second = memory.remember("The user prefers dark mode."), memory.remember(again)
    assert (first.stored, first.reason) == (True, "new") and first.surprise > 0.4
    assert (second.stored, second.reason, second.id, second.surprise) == (False, "repeat", first.id, 0)
    assert [(item.strength, item.uses) for item in memory.items()] == [(2, 1)]
    assert memory.stats()["episodic"]["refused"] == {"repeat": 1}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("the parcel goes to alice", "the parcel goes to bob"),
        ("Ada left", "Bo left"),
        ("Port 80", "Port 81"),
        ("It is 5 degrees", "It is -5 degrees"),
        ("The dose is 2.5 mg", "The dose is 25 mg"),
        ("It costs $5", "It costs €5"),
        ("We meet on Monday", "We meet on Tuesday"),
        ("Due 2025-03-04", "Due 2025-04-03"),
        ("Ada can swim", "Ada can't swim"),
        ("Ada is allergic to nuts", "Ada is not allergic to nuts"),
        ("Ada owes Bo", "Bo owes Ada"),
        ("Let's eat, Grandma", "Let's eat Grandma"),
        ("The cable is 5 m", "The cable is 5 M"),
        ("The answer is 5", "The answer is 5!"),
        ("Edit Main.py", "Edit main.py"),
        ("Run cd .", "Run cd .."),
        ("Ada is in office", "Ada is in the office"),
        ("She writes C", "She writes C++"),
        ("The code is aB3x", "The code is Ab3X"),
        ("他明天去北京", "他明天不去北京"),
    ],
)
def test_a_near_repeat_that_changes_a_fact_is_kept_under_any_budget(tmp_path, old, new):
    # This embedder gives no help.
    with open_store(tmp_path / "store.db", embedder=lambda texts: np.zeros((len(texts), 2))) as store:
        store.tenant("a").remember(old)
        for number in range(12):
            store.tenant("a").remember(f"unrelated filler remark w{number}")
        result = store.tenant("a", budget=0).remember(new)
        assert (result.stored, result.reason, texts(result.conflicts)) == (True, "changed", [old])


@pytest.mark.parametrize(
    ("one", "two"),
    [
        ("if x:\n    a()\n    b()", "if x:\n    a()\nb()"),
        ("all:\n\tmake", "all:\n    make"),
        ("    return x", "        return x"),
        ("a: 1\nb: 2", "a: 1 b: 2"),
        ('sep = " "', 'sep = "  "'),
        ("x = True", "x = true"),
        ("split on ' '", "split on '  '"),
    ],
)
def test_spaces_and_capitals_count_in_code(store, tmp_path, one, two):
    memory = store.tenant("a")
    assert [memory.remember(text).stored for text in (one, two, one, two)] == [True, True, False, False]
    file = write_lines(tmp_path / "code.jsonl", [{"text": text} for text in (one, two, one)])
    assert store.tenant("b").import_file(file) == 2
    assert texts(store.tenant("b").items()) == texts(memory.items()) == [one, two]


def test_a_text_about_its_speaker_is_a_repeat_only_from_that_speaker(store):
    def reasons(text):
        return [store.tenant("a").remember(text, source=source).reason for source in ("Ada", "Bo", "Bo")]

    assert reasons("I am allergic to nuts") == ["new", "new", "repeat"]
    assert reasons("Oslo has trams") == ["new", "repeat", "repeat"]


def test_a_run_of_needed_texts_does_not_shut_out_a_great_surprise(store):
    memory = store.tenant("a", budget=0.2)
    assert all(memory.remember(f"The flag is {letter}").stored for letter in "bcdfghjklmnpqrvwxyz")
    assert memory.remember("Yesterday a whale sank our ship, the Pequod, with 30 men").stored


@pytest.mark.parametrize(
    ("line", "most"),
    [
        (lambda rng: f"request id {uuid.UUID(int=rng.getrandbits(128))}", 1),
        (lambda rng: f"cache miss for {rng.getrandbits(160):x}", 1),
        (lambda rng: f"GET /health 200 in {rng.randrange(900)}ms", 3),
    ],
)
@pytest.mark.parametrize("junk_first", [True, False])
def test_the_lines_of_a_log_do_not_use_up_a_budget(store, line, most, junk_first):
    rng, memory = random.Random(0), store.tenant("a", budget=0.5)
    facts, junk = [chatter(rng) for _ in range(10)], [line(rng) for _ in range(10)]
    for text in (
        junk + facts if junk_first else [text for pair in zip(junk, facts, strict=True) for text in pair]
    ):
        memory.remember(text)
    kept = set(texts(memory.items()))
    assert len(kept & set(junk)) <= most and len(kept & set(facts)) >= 10 - most
    assert all(store.tenant("without a budget").remember(text).stored for text in junk)


def test_a_number_that_changes_from_day_to_day_is_no_log(store, clock):
    store.tenant("a").remember("The dose is 5 mg")
    for dose in range(6, 12):
        clock.now += DAY
        assert store.tenant("a", budget=0).remember(f"The dose is {dose} mg").stored


def test_an_unrelated_text_is_no_conflict_and_the_default_keeps_it(store):
    rng, memory = random.Random(0), store.tenant("a")
    results = [memory.remember(chatter(rng)) for _ in range(30)]
    assert all(result.reason == "new" and not result.conflicts for result in results)


@pytest.mark.parametrize("budget", [0, 0.2, 0.5, 1])
def test_a_budget_keeps_about_its_share_and_the_most_surprising(store, monkeypatch, budget):
    rng, memory = random.Random(0), store.tenant("a", budget=budget)
    monkeypatch.setattr(gate, "surprise_of", lambda _: rng.random())
    results = [memory.remember(chatter(rng)) for _ in range(100)]
    kept, dropped = ([r.surprise for r in results if r.stored == side] for side in (True, False))
    assert len(kept) == pytest.approx(100 * budget, abs=6 if 0 < budget < 1 else 0)
    assert {r.reason for r in results if not r.stored} <= {"budget"}
    if kept and dropped:
        assert np.mean(kept) > np.mean(dropped) + 0.3


def test_each_signal_rises_with_what_it_measures(store):
    memory = store.tenant("a")
    for number in range(10):
        memory.remember(f"the build passed again w{number}")
    dull, news = (
        memory.remember("again the build passed"),
        memory.remember("I sold my cello to Ysolde last week"),
    )
    assert all(news.signals[name] > dull.signals[name] for name in ("words", "memory", "details"))
    assert memory.remember("Did zebras eat quinces?").signals["words"] == 0


def test_the_gate_forgets_what_the_tenant_forgets(store):
    secret = "My locker code is 4417 at Kethramoor?"
    for name in "ab":
        store.tenant(name).remember("The whale dived.")
    memory = store.tenant("a")
    memory.forget(memory.remember(secret).id)
    after, never = (store.tenant(name).remember("The locker at Kethramoor is 4417.") for name in "ab")
    assert (after.signals, after.surprise, after.conflicts) == (never.signals, never.surprise, ())
