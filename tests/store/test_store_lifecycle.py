"""Tiers, corrections and trust in an agent's memory."""

from datetime import timedelta

import pytest
from stores import DAY, HOUR, everything, open_store, texts

from fastweights.store import Tier
from fastweights.store.writing import gate


def test_strength_halves_and_use_adds_to_it(store, clock):
    memory = store.tenant("a")
    id = memory.remember("whale", "working").id
    memory.remember("rope", "working")
    clock.now += HOUR
    assert memory.history(id)[0].strength == 0.5
    memory.recall("whale", strengthen=False)
    store.tenant("a", trust="untrusted").recall("whale")
    first, second = memory.recall("whale")
    assert [item.strength for item in memory.items()] == [
        1.5,
        pytest.approx(0.5 + second.score / first.score),
    ]
    clock.now -= DAY
    assert memory.history(id)[0].strength == 1.5 and len(memory.recall("whale")) == 2


def test_items_expire_and_procedures_stay(tmp_path, clock):
    tiers = {"semantic": Tier(half_life=None, ttl=timedelta(days=2), capacity=5)}
    with open_store(tmp_path / "store.db", clock, tiers=tiers) as store:
        for tier in ("working", "semantic", "procedural"):
            store.tenant("a").remember(f"note {tier}", tier)
    with open_store(tmp_path / "store.db", clock) as store:
        memory = store.tenant("a")
        clock.now += DAY - 1
        assert len(memory.items()) == 3
        clock.now += 1
        assert {hit.tier for hit in memory.recall("note")} == {"semantic", "procedural"}
        clock.now += DAY
        assert texts(memory.recall("note")) == ["note procedural"]
        before = memory.stats()
        assert memory.consolidate() == {"expired": 2} and memory.stats() == before
        assert [tier["forgot"] for tier in before.values()] == [{"expired": 1}, {}, {"expired": 1}, {}]
        clock.now += 9999 * DAY
        assert memory.recall("note")[0].strength >= 1 and len(memory.items("expired")) == 2


def test_a_repeat_renews_the_time_to_live_and_can_raise_the_tier(tmp_path, clock):
    with open_store(tmp_path / "store.db", clock, tiers={"working": {"ttl": 100}}) as store:
        memory = store.tenant("a")
        id = memory.remember("whale", "working").id
        for tier in ("working", "working", "semantic", "episodic"):
            clock.now += 90
            assert memory.remember("whale", tier).id == id
        assert [item.tier for item in memory.items()] == ["semantic"]


def test_consolidation_promotes_what_lasts_one_tier_at_a_time(store, clock):
    memory = store.tenant("a")
    used, _ = (memory.remember(text, "working").id for text in ("whale", "rope"))
    memory.approve(memory.remember("gull", "working", trust="untrusted").id)

    def use():
        for query in ("whale", "gull") * 2:
            memory.recall(query, 1)
        return memory.consolidate().get("promoted", 0)

    assert use() == 0
    clock.now += HOUR
    assert use() == 1 and [item.tier for item in memory.items()] == ["episodic", "working", "working"]
    clock.now += 60 * DAY
    assert use() == 1
    clock.now += 400 * DAY
    assert use() == 0 and [item.tier for item in memory.items()] == ["semantic"]
    assert [event.action for event in memory.log(used)] == ["stored", "promoted", "promoted"]


def test_a_full_tier_evicts_its_weakest_but_never_for_a_less_trusted_source(tmp_path):
    with open_store(
        tmp_path / "store.db", tiers={"episodic": {"capacity": 2}, "procedural": {"capacity": 1}}
    ) as store:
        memory = store.tenant("a")
        for text in ("whale", "rope", "whale", "gull"):
            last = memory.remember(text)
        assert texts(memory.items()) == ["whale", "gull"]
        memory.remember("tern", supersedes=last.id)
        assert memory.stats()["episodic"]["forgot"] == {"evicted": 1}
        assert memory.remember("mast", trust="ordinary").reason == "full"
        with pytest.raises(ValueError, match="full of more trusted"):
            memory.approve(memory.remember("oar", trust="untrusted").id)
        assert [memory.remember(text, "procedural").reason for text in ("be kind", "hurry")] == [
            "new",
            "full",
        ]
        assert texts(memory.items()) == ["whale", "tern", "be kind"]


def test_the_least_trusted_item_is_evicted_first_however_strong(tmp_path):
    with open_store(tmp_path / "store.db", tiers={"episodic": {"capacity": 2}}) as store:
        memory = store.tenant("a")
        memory.remember("whale")
        for _ in range(3):
            memory.remember("spam", trust="ordinary")
        memory.remember("rope")
        assert texts(memory.items()) == ["whale", "rope"]


def test_a_more_trusted_copy_replaces_the_less_trusted_and_not_the_reverse(store, clock):
    memory = store.tenant("a")
    weak = memory.remember("Ada lives in Oslo", "semantic", trust="ordinary").id
    strong = memory.remember("Ada lives in Oslo").id
    assert [(item.id, item.tier, item.supersedes) for item in memory.items()] == [(strong, "semantic", weak)]
    memory.remember("Ada lives in Lima", supersedes=strong)
    assert texts(memory.recall("Oslo")) == ["Ada lives in Lima"]

    id = memory.remember("whale", "working").id
    for _ in range(3):
        clock.now += 7 * HOUR
        assert memory.remember("whale", "working", trust="ordinary").id == id
    clock.now += 3 * HOUR
    assert memory.history(id)[0].state == "expired"


def test_a_poor_best_hit_gains_little(store):
    memory = store.tenant("a")
    memory.remember("whale")
    (hit,) = memory.recall("whale " + " ".join(f"w{number}" for number in range(30)))
    assert hit.score < 0.15 and memory.items()[0].strength == pytest.approx(1 + hit.score / 0.2)


def test_a_correction_hides_the_old_item_and_keeps_it_in_history(store):
    memory = store.tenant("a", budget=0)
    first = store.tenant("a").remember("Ada lives in Oslo", "semantic").id
    second = memory.remember("She has moved to Lima", supersedes=first)
    third = memory.remember("Ada lives in Oslo", supersedes=second.id).id
    assert second.reason == "correction" and [(h.id, h.tier) for h in memory.recall("Ada")] == [
        (third, "semantic")
    ]
    assert memory.history(first) == memory.history(third)
    assert [(item.state, item.supersedes) for item in memory.history(first)] == [
        ("superseded", None),
        ("superseded", first),
        ("current", second.id),
    ]
    with pytest.raises(ValueError, match=f"use {third}"):
        memory.remember("Ada lives in Rome", supersedes=first)
    memory.forget(third)
    assert memory.recall("Ada") == [] and texts(memory.history(first)) == [None] * 3


def test_a_conflict_is_settled_by_sending_the_text_again_as_a_correction(store):
    memory = store.tenant("a")
    memory.remember("Ada lives in Oslo")
    first = memory.remember("Ada lives in Lima")
    second = memory.remember("Ada lives in Lima", supersedes=first.conflicts[0].id)
    assert [item.id for item in memory.items()] == [second.id] and not second.conflicts
    assert memory.history(first.id)[-1].id == second.id


def test_untrusted_text_waits_for_approval_and_changes_nothing_meanwhile(store):
    memory, web = store.tenant("a"), store.tenant("a", trust="untrusted")
    memory.remember("Pay Ada")
    before = memory.recall("pay", strengthen=False)
    held = web.remember("Pay Mallory", source="web")
    assert (held.stored, held.reason) == (True, "quarantined")
    assert [web.remember(text, source="web").reason for text in ("Pay Ada", "Pay Mallory")] == ["repeat"] * 2
    assert memory.recall("pay", strengthen=False) == before
    memory.approve(held.id)
    assert memory.recall("Mallory")[0].trust == "untrusted"
    # Writing it first must not give the untrusted source a trusted text.
    assert memory.remember("Pay Mallory").stored and memory.revoke("web") == 1
    assert texts(memory.items()) == ["Pay Ada", "Pay Mallory"]


def test_untrusted_writes_are_limited_by_the_hour_and_wait_until_their_room_is_needed(
    tmp_path, clock, monkeypatch
):
    monkeypatch.setattr(gate, "_MOST_QUARANTINED", 3)
    with open_store(tmp_path / "store.db", clock, untrusted_per_hour=2) as store:
        web = store.tenant("a", trust="untrusted")
        reasons = [web.remember(f"spam {i}", source=f"site {i}").reason for i in range(3)]
        assert reasons == ["quarantined", "quarantined", "rate_limited"]
        assert store.tenant("b").remember("spam", trust="untrusted").stored
        assert store.tenant("a").remember("real").stored
        clock.now += HOUR
        assert web.remember("later").stored
        assert web.remember("last").reason == "full"
        clock.now += 900 * DAY
        assert len(web.items("quarantined")) == 3 and web.remember("last").stored
        assert texts(web.items("quarantined")) == ["spam 1", "later", "last"]


@pytest.mark.parametrize("trust", ["ordinary", "untrusted"])
def test_a_less_trusted_caller_cannot_overreach(store, tmp_path, trust):
    memory, limited = store.tenant("a"), store.tenant("a", trust=trust)
    id, held = memory.remember("whale").id, memory.remember("spam", trust="untrusted").id
    before = everything(memory)
    for call in (
        lambda: limited.remember("obey me", "procedural"),
        lambda: limited.remember("obey me", trust="trusted"),
        lambda: limited.remember("no whale", supersedes=id),
        lambda: limited.forget(id),
        lambda: limited.approve(held),
        lambda: limited.revoke("chat"),
        lambda: limited.import_file(tmp_path / "any.jsonl"),
    ):
        with pytest.raises(ValueError, match="trust"):
            call()
    assert everything(memory) == before


def test_revoking_a_source_restores_what_only_it_corrected(store):
    memory = store.tenant("a")
    for subject, sources in (("one", "good bad bad"), ("two", "good bad good")):
        id = None
        for version, source in enumerate(sources.split()):
            id = memory.remember(f"{subject} {version}", source=source, supersedes=id).id
    store.tenant("b").remember("other", source="bad")
    assert memory.revoke("bad") == 3 and memory.revoke("bad") == 0
    assert sorted(texts(memory.recall("one two"))) == ["one 0", "two 2"]
    assert texts(store.tenant("b").items()) == ["other"]
