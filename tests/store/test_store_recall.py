"""What an agent's memory finds, and how it scores it."""

import math
import random
import unicodedata
from datetime import UTC, datetime

import numpy as np
import pytest
from stores import DAY, HOUR, START, bag_of_words, everything, open_store, texts

import fastweights as fw
from fastweights.store import scoring
from fastweights.store.text import COMMON, terms

WORDS = [
    "whale",
    "whales",
    "ship",
    "harpoon",
    "storm",
    "the",
    "captain",
    "rope",
    "gull",
    "Ada",
    "oil",
    "mast",
]


def reference_scores(items, query):
    """The equations of docs/agent-memory.md, for items in the order of writing."""

    def unit(x):
        return x / np.linalg.norm(x)

    vectors = [unit(v) for v in bag_of_words(texts(items))]
    centred = unit(unit(bag_of_words([query])[0]) - sum(vectors) / (len(items) + 50))
    documents = [terms(f"{item.text} {item.created:%B %Y}") for item in items]
    mean_length = np.mean(list(map(len, documents)))
    rarity = {}
    for word in set(terms(query)) - COMMON:
        count = sum(word in document for document in documents)
        rarity[word] = math.log(1 + (len(items) - count + 0.5) / (count + 0.5))
    own = []
    for vector, document in zip(vectors, documents, strict=True):
        damping = 1.2 * (0.8 + 0.2 * len(document) / mean_length)
        counts = {word: min(3, document.count(word)) for word in rarity}
        bm25 = sum(rarity[word] * n / (n + damping) for word, n in counts.items()) / sum(rarity.values())
        own.append(0.3 * max(0, vector @ centred) + 0.7 * bm25)
    scores, events = list(own), [i for i, item in enumerate(items) if item.tier == "episodic"]
    for place, i in enumerate(events):
        for offset, weight in {-1: 0.4, -2: 0.3, 1: 0.15, 2: 0.1}.items():
            if 0 <= place + offset < len(events):
                j = events[place + offset]
                if abs(items[i].created - items[j].created).total_seconds() <= 1800:
                    scores[i] += weight * max(0, own[j] - own[i])
    named = [item.source in query for item in items]
    return {
        item.id: score * (0.75 if any(named) and not is_named else 1)
        for item, score, is_named in zip(items, scores, named, strict=True)
    }


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_the_reference_whatever_else_the_file_holds(store, clock, seed):
    rng, memory = random.Random(seed), store.tenant("a")

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(2, 12)))

    for _ in range(30):
        clock.now += rng.choice([1, 1, 1, HOUR])
        old = rng.choice([None] * 30 + [item.id for item in memory.items()])
        memory.remember(text(), rng.choice(["episodic"] * 3 + ["semantic"]), rng.choice(["Ada", "Bo"]), old)
        memory.remember(text(), trust="untrusted")
        store.tenant("b").remember(text())
    for query in ("the whale and the unicorn", "Ada saw a storm", "rope in June"):
        hits = memory.recall(query, 100)
        assert {hit.id: hit.score for hit in hits} == pytest.approx(
            reference_scores(memory.items(), query), abs=1e-6
        )
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        assert texts(memory.recall(query, 3)) == texts(hits[:3])


def test_another_tenant_changes_no_score_and_no_surprise(tmp_path):
    results = []
    for others in (0, 15):
        with open_store(tmp_path / f"{others}.db") as store:
            found = []
            for text in ("The whale dived.", "A storm broke the mast.", "The whale took the rope."):
                for number in range(others):
                    store.tenant("b", budget=0.5).remember(f"{text} {number}?")
                found.append(store.tenant("a", budget=0.9).remember(text).surprise)
            results.append((found, [(hit.text, hit.score) for hit in store.tenant("a").recall("whale mast")]))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ('She said "NEAR(a b)" OR what\'s-it * ^x:y', "NEAR( \"what's-it"),
        ("Robert'); DROP TABLE items;--", "'); DROP TABLE"),
        ("我们明天在北京开会", "北京"),
        ("家里有一只猫", "猫"),
        ("東京でラーメンを食べた", "ラーメン"),
        ("서울에서 만나요", "서울"),
        ("पानी ठंडा है", "पानी"),
        ("Zoë's Café in MÜNCHEN", "munchen"),
        ("Cafe au lait", unicodedata.normalize("NFD", "café")),
        ("Party time🎉!", "🎉"),
        ("I ❤️ it", "❤"),
        ("Łódź and Tromsø", "lodz tromso"),
        ("Acme™ anvils", "acme"),
        ("She ate", "what was it that they ate"),
        ("John Doe", "who is Doe"),
        ("running shoes", "run"),
        ("before\0after\r\n\tmore", "after"),
        ("To be or not to be", "to be"),
    ],
)
def test_any_text_is_kept_as_it_is_and_found_by_its_words(tmp_path, text, query):
    with open_store(tmp_path / "store.db", embedder=lambda texts: np.zeros((len(texts), 2))) as store:
        memory = store.tenant("a")
        for each in ("Something else", text, "上海的天气很好", "🐋 swims"):
            memory.remember(each, "semantic")
        first, second = memory.recall(query, 2)
        assert first.text == text and first.score > 0.1 > second.score


def test_a_query_of_signs_alone_or_an_empty_tenant_is_no_error(store):
    assert store.tenant("a").recall("anything") == [] and store.tenants() == []
    store.tenant("a").remember("*** ???")
    assert texts(store.tenant("a").recall('"(*')) == ["*** ???"]
    assert store.tenant("a").recall("anything", 0) == []


def test_a_very_frequent_term_is_left_out_and_one_text_cannot_make_it_so(store, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_POSTINGS", 4)
    memory = store.tenant("a")
    memory.remember("gull " * 50, "semantic")
    assert memory.recall("gull")[0].score > 0.6
    for number in range(3):
        memory.remember(f"gull {number}", "semantic")
    assert memory.recall("gull")[0].score <= 0.3


def test_hidden_items_cannot_make_a_term_frequent(store, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_POSTINGS", 4)
    memory, id = store.tenant("a"), None
    for number in range(6):
        id = memory.remember(f"gull {number}", supersedes=id).id
        memory.remember(f"gull spam {number}", trust="untrusted")
    assert memory.recall("gull")[0].score > 0.4


def test_a_default_source_is_not_named_by_a_query(store):
    for tenant, source in (("a", "chat"), ("b", "talk")):
        store.tenant(tenant).remember("whale", source=source)
        store.tenant(tenant).remember("The chat about rope", source="Ada")
    assert store.tenant("a").recall("chat rope")[0].score == store.tenant("b").recall("chat rope")[0].score


def test_filters_hide_items_and_change_no_score(store, clock):
    memory = store.tenant("a")
    for tier, source in (("working", "x"), ("episodic", "y"), ("semantic", "x")):
        memory.remember(f"whale {tier}", tier, source)
        clock.now += 10
    scores = {hit.id: hit.score for hit in memory.recall("whale")}

    def tiers(**filters):
        hits = memory.recall("whale", **filters)
        assert all(scores[hit.id] == hit.score for hit in hits)
        return sorted(hit.tier for hit in hits)

    assert tiers(tier="working", k=1) == ["working"]
    assert tiers(tier=["working", "episodic"], source="x") == ["working"]
    assert tiers(source={"y", "nobody"}) == ["episodic"]
    assert tiers(source="nobody") == tiers(tier=[]) == []
    assert tiers(since=START + 10) == ["episodic", "semantic"]
    assert tiers(until=datetime.fromtimestamp(START + 10, UTC)) == ["working"]


def test_as_of_answers_from_what_was_current_then(store, clock):
    memory = store.tenant("a")
    clock.now += 0.1234567
    old = memory.remember("Ada lives in Oslo").id
    held = memory.remember("Ada has a ferret", trust="untrusted").id
    clock.now += DAY
    new = memory.remember("Ada lives in Lima", supersedes=old).id
    memory.approve(held)
    first, second = memory.history(new)
    before = everything(memory)
    assert memory.recall("Ada", as_of=START) == []
    assert texts(memory.recall("Ada", as_of=first.created)) == ["Ada lives in Oslo"]
    assert memory.recall("Oslo", as_of=first.created)[0].score > 0.3
    assert {hit.id for hit in memory.recall("Ada", as_of=second.created)} == {new, held}
    assert everything(memory) == before
    memory.forget(old)
    assert memory.recall("Ada", as_of=first.created) == []


def test_a_token_budget_is_filled_past_a_text_that_does_not_fit(store):
    memory = store.tenant("a")
    memory.remember("whale " * 40, "semantic")
    for number in range(15):
        memory.remember(f"whale {number}", "semantic")

    def words(text):
        return len(text.split())

    assert words(memory.recall("whale", 1)[0].text) == 40
    assert list(map(words, texts(memory.recall("whale", max_tokens=25, count_tokens=words)))) == [2] * 12
    assert len(memory.recall("whale", 3, max_tokens=25)) == 3
    assert memory.recall("whale", max_tokens=2) == []


def test_strength_counts_only_when_asked(store, clock):
    memory = store.tenant("a")
    memory.remember("whale whale")
    clock.now += 300 * DAY
    memory.remember("whale calf")
    assert memory.recall("whale", strengthen=False)[0].text == "whale whale"
    assert memory.recall("whale", strength_weight=1)[0].text == "whale calf"


def test_the_default_embedder_finds_by_meaning_and_the_gate_keeps_a_negation(tmp_path):
    with fw.AgentMemory(tmp_path / "store.db") as store:
        memory = store.tenant("a")
        try:
            memory.remember("The invoice is due on Friday.")
        except ValueError as error:
            assert "cannot load" in str(error)
            pytest.skip("the embedder cannot be downloaded")
        for text in ("Ada is allergic to peanuts.", "The puppy chewed my shoes.", "The build uses Bazel."):
            memory.remember(text)
        assert memory.recall("dog ruined footwear")[0].text == "The puppy chewed my shoes."
        result = store.tenant("a", budget=0).remember("Peanuts do not give Ada any allergy.")
        assert result.stored and texts(result.conflicts) == ["Ada is allergic to peanuts."]
