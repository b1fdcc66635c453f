"""What an agent's memory finds, and how it scores it."""

import math
import random
import unicodedata
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies
from stores import DAY, HOUR, START, bag_of_words, everything, open_store, texts

from fastweights.store.search import pool
from fastweights.store.texts.terms import COMMON, terms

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


def reference_scores(items, query, speaker):
    """The equations of store/search/scoring.py, for items in the order of writing."""

    def unit(x):
        return x / np.linalg.norm(x)

    vectors = [unit(v) for v in bag_of_words(texts(items))]
    asked = unit(bag_of_words([query.replace(speaker, "")])[0])
    documents = [terms(item.text) for item in items]
    mean_length = np.mean(list(map(len, documents)))
    rarity = {}
    for word in set(terms(query)) - COMMON:
        count = sum(word in document for document in documents)
        rarity[word] = math.log(1 + (len(items) - count + 0.5) / (count + 0.5)) ** 2
    parts = []
    for vector, document in zip(vectors, documents, strict=True):
        damping = 0.6 * (0.8 + 0.2 * len(document) / mean_length)
        counts = np.array([min(3, document.count(word)) for word in rarity])
        words = counts / (counts + damping) * list(rarity.values()) / sum(rarity.values())
        parts.append(np.array([0.6 * max(0, vector @ asked), *(0.4 * words)]))

    events = [i for i, item in enumerate(items) if item.tier == "episodic"]
    asks = np.array([item.text.endswith("?") for item in items])
    put = [n for n, (i, j) in enumerate(pairwise(events)) if asks[i] and items[i].source != items[j].source]
    links = [
        abs(items[i].created - items[j].created).total_seconds() <= 1800
        and items[i].session == items[j].session
        and any(abs(n - other) <= 16 for other in put)
        for n, (i, j) in enumerate(pairwise(events))
    ]
    scores = np.sum(parts, 1)
    for n, i in enumerate(events):
        near = [m for m in range(len(events)) if abs(m - n) <= 6 and all(links[min(m, n) : max(m, n)])]
        own, context = parts[i].sum(), np.max([0.9 ** abs(m - n) * parts[events[m]] for m in near], 0).sum()
        question = parts[events[n - 1]].sum() if n - 1 in near and asks[events[n - 1]] else 0
        scores[i] = own + 0.5 * (context - own) + 0.4 * max(0, question - own)
    scores *= [0.6 if speaker and item.source != speaker and item.tier == "episodic" else 1 for item in items]
    if asks[np.argsort(-scores)[:3]].any():
        best = sorted(scores[~asks])[-3:]
        last = min(score for score in best if score > best[-1] / 3)
        scores = np.where(asks, np.minimum(scores, last * (0.9 + 0.1 * scores)), scores)
    return {item.id: score for item, score in zip(items, scores, strict=True)}


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_the_reference_whatever_else_the_file_holds(store, clock, monkeypatch, seed):
    rng, memory = random.Random(seed), store.tenant("a")
    monkeypatch.setattr("fastweights.store.search.query.COMMON_SHARE", 2)
    monkeypatch.setattr("fastweights.store.search.recall.SECOND_STEP", 0)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(2, 8))) + rng.choice(["", "", "?"])

    for _ in range(40):
        clock.now += rng.choice([1, 1, 1, HOUR])
        tier, session = rng.choice(["episodic"] * 3 + ["semantic"]), rng.choice("aaaab")
        memory.remember(text(), tier, rng.choice(["Ada", "Bo"]), session=session)
        memory.remember(text(), trust="untrusted")
        store.tenant("b").remember(text())
    for query, speaker in (("the whale and the unicorn", ""), ("Ada saw a storm", "Ada"), ("rope oil", "")):
        hits = memory.recall(query, 100, latest_first=False)
        expected = reference_scores(memory.items(), query, speaker)
        assert {hit.id: hit.score for hit in hits} == pytest.approx(expected, abs=1e-6)
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        assert texts(memory.recall(query, 3, latest_first=False)) == texts(hits[:3])


def test_a_neighbour_lifts_an_answer_but_no_unrelated_note(store):
    def score(tenant, before):
        store.tenant(tenant).remember_many([before, dict(text="Oslo", source="Bo")])
        return next(hit.score for hit in store.tenant(tenant).recall("ferret home") if hit.text == "Oslo")

    assert score("notes", "The ferret is at home.") == pytest.approx(score("alone", "Rope"), abs=0.02)
    assert score("chat", "Where is the ferret at home?") > score("alone", "Rope") + 0.2


def test_a_time_alone_answers_only_a_query_that_has_no_subject(store, clock):
    memory = store.tenant("a")
    memory.remember("Bought printer paper")
    clock.now += DAY
    assert memory.recall("What happened yesterday?")[0].relevance > 0.8
    assert memory.recall("What did the vet say about my cat yesterday?")[0].relevance < 0.3


def test_a_name_in_the_best_hit_leads_to_a_second_one(store):
    memory = store.tenant("a")
    others = [f"The {thing} takes calls" for thing in ("bank", "vet", "school", "garage", "council")]
    memory.remember_many(["Our landlady is Odile.", *others, "Never text Odile."], tier="semantic")
    assert texts(memory.recall("landlady", 2)) == ["Our landlady is Odile.", "Never text Odile."]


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
        ("Call getShippingRateForCheckout first", "shipping rate"),
        ("See HTTPServerError", "http server"),
        ("The shipping rate is flat", "getShippingRate"),
        ("Set MAX_RETRY_COUNT", "retry count"),
        ("ذَهَبَ مُحَمَّدٌ", "محمد"),
        ("احمد", "أحمـد"),
        ("שָׁלוֹם", "שלום"),
        ("кото́рый", "который"),
        ("ज़रूर", "जरूर"),
        ("Kranken\u00adhaus", "Krankenhaus"),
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
        assert first.text == text and first.score > 0.05 > second.score


@given(strategies.text(strategies.characters(max_codepoint=127)))
def test_ascii_text_has_the_terms_that_it_would_have_beside_any_other(text):
    assert [*terms(text), "e"] == terms(f"{text} é")


def test_a_query_of_signs_alone_or_an_empty_tenant_is_no_error(store):
    assert store.tenant("a").recall("anything") == [] and store.tenants() == []
    store.tenant("a").remember("*** ???")
    assert texts(store.tenant("a").recall('"(*')) == ["*** ???"]
    assert store.tenant("a").recall("anything", 0) == []


def test_a_very_frequent_term_is_left_out_and_one_text_cannot_make_it_so(store, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_POSTINGS", 4)
    memory = store.tenant("a")
    memory.remember("gull " * 50, "semantic")
    assert memory.recall("gull")[0].score > 0.8
    for number in range(3):
        memory.remember(f"gull {number}", "semantic")
    assert memory.recall("gull")[0].score == pytest.approx(0.6)


def test_hidden_items_cannot_make_a_term_frequent(store, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_POSTINGS", 4)
    memory, id = store.tenant("a"), None
    for number in range(6):
        id = memory.remember(f"gull {number}", supersedes=id).id
        memory.remember(f"gull spam {number}", trust="untrusted")
    assert memory.recall("gull")[0].score > 0.61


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
    memory.remember("whale whale", metadata={"sea": 1})
    clock.now += 300 * DAY
    memory.remember("whale calf", metadata={"sea": 2})
    assert memory.recall("whale", strengthen=False)[0].text == "whale whale"
    assert memory.recall("whale", strength_weight=1)[0].text == "whale calf"
