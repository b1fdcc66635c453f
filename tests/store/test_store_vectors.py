"""The store's fast paths for searching, beside plain ones."""

import operator
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from stores import DAY, START, bag_of_words, open_store, texts

from fastweights.store.embedding.embedder import Embedder, unit
from fastweights.store.index import mirror
from fastweights.store.index.postings import Postings
from fastweights.store.index.ranks import RoundedVectors, Scores, best


@pytest.mark.parametrize(("size", "count"), [(0, 3), (5, 0), (5, 9), (900, 10), (30_000, 1), (30_000, 200)])
def test_the_best_scores_are_those_of_a_full_sort(size, count):
    scores = np.random.default_rng(0).integers(-100, 300, size) / 300
    order = sorted(np.flatnonzero(scores > 0), key=lambda place: (-scores[place], -place))
    assert list(best(scores, count)) == order[:count]


@pytest.mark.parametrize("seed", range(6))
def test_scores_with_bounds_act_as_an_array_and_compute_few(seed):
    rng, computed = np.random.default_rng(seed), []
    exact, kept = rng.integers(-100, 300, 5000) / 300, rng.random(5000) < [0.002, 0.5, 1][seed % 3]
    bounded = Scores(exact + rng.integers(0, 5, 5000) / 300, lambda at: computed.extend(at) or exact[at])
    scores, plain = bounded.then(np.multiply, kept), exact * kept
    for count in rng.integers(0, 50, 40):
        assert list(scores.best(count)) == list(best(plain, count))
        index = rng.choice([rng.integers(5000), *best(plain, 1)])
        assert scores[index] == plain[index]
        scores[index] = plain[index] = rng.integers(200, 320) / 300
    assert len(computed) < 500


@pytest.mark.parametrize("dim", [1, 3, 384, 1001])
def test_rounded_vectors_bound_every_cosine_closely(dim):
    rng = np.random.default_rng(dim)
    # All numbers at their limit would overflow, and one large number leaves the others few levels.
    odd = [np.ones(dim), -np.ones(dim), np.eye(dim)[0], np.zeros(dim), np.r_[-1, np.ones(dim - 1)]]
    vectors = unit(np.vstack([odd, rng.standard_normal((600, dim)) + np.eye(dim)[0] * 4]).astype(np.float32))
    rounded = RoundedVectors(dim)
    for size in (1, 63, 64, 65, 605):
        rounded.follow(vectors[:size])
        for query in vectors[:12]:
            excess = rounded.ceilings(query) - vectors[:size] @ query
            assert excess.min() >= 0 and excess.max() < 0.05
    rounded.erase(2)
    assert abs(rounded.ceilings(vectors[2])[2]) < 0.05


def test_postings_agree_with_a_dict():
    rng, postings, plain = np.random.default_rng(0), Postings(), defaultdict(list)
    keys, start = np.append(rng.integers(0, 2**64, 40, np.uint64), np.uint64([0, 2**64 - 1])), 0
    for count in (0, 3000, *rng.integers(0, 90, 40)):
        added, values = rng.choice(keys, count), np.arange(start, start := start + count)
        postings.add(added, values)
        for key, value in zip(added.tolist(), values, strict=True):
            plain[key].append(value)
        assert all(list(postings.find(key)) == plain[key] for key in rng.choice(keys, 4).tolist())


def history(memory, clock, rng, count):
    """Writes of every kind, and searches with every option. Returns what they all gave."""

    def words(most):
        return " ".join(f"{rng.choice('wwwW')}{int(rng.paretovariate(0.3)) % 90}" for _ in range(most))

    seen = []
    options = [
        {},
        {"k": 300},
        {"tags": "a"},
        {"source": "Bo"},
        {"strength_weight": 0.6},
        {"tier": "semantic"},
    ]
    options += [{"as_of": START + DAY}, {"include_faded": True}, {"since": START + 2 * DAY}]
    for step in range(count):
        clock.now += rng.choice([1, 60, DAY / 20])
        arguments = dict(source=rng.choice(["Bo", "Cy"]), tags=rng.choice("abc"))
        arguments["tier"] = rng.choice(["working", "episodic", "episodic", "semantic"])
        result = memory.remember(words(rng.randint(1, 6)) + rng.choice(".?"), **arguments)
        seen.append((result.reason, result.surprise, texts(result.conflicts)))
        if result.stored and (chance := rng.random()) < 0.2:
            memory.forget(result.id) if chance < 0.07 else memory.update(result.id, words(3))
        if step % 5 == 0:
            hits = memory.recall(words(3) + rng.choice(["", "", " Bo", " yesterday"]), **rng.choice(options))
            seen.append([(hit.text, hit.score, hit.relevance) for hit in hits])
    return seen


def test_bounds_change_no_result(clock, monkeypatch):
    seen = []
    for few in (0, 10**9):
        monkeypatch.setattr(mirror, "_FEW_NUMBERS", few)
        clock.now = START
        with open_store(":memory:", clock) as store:
            seen.append(history(store.tenant("a", zone="UTC"), clock, random.Random(0), 250))
    assert seen[0] == seen[1]


def test_a_mirror_that_has_followed_many_changes_is_as_a_fresh_one(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(mirror, "_FEW_GONE", 0)
    with open_store(path := tmp_path / "store.db", clock, tiers={"episodic": {"capacity": 9}}) as store:
        history(memory := store.tenant("a"), clock, random.Random(1), 80)
        with open_store(path, clock) as fresh:
            for options in ({}, {"tags": "b"}, {"as_of": clock.now - DAY}):
                hits = memory.recall("w1 w2 w7", 99, strengthen=False, **options)
                assert hits == fresh.tenant("a").recall("w1 w2 w7", 99, strengthen=False, **options) != []
        with store._store.records("a", write=False) as records:
            assert records.mirror().size < len(records.all()) - 20


def test_filters_on_labels_agree_with_a_look_at_each_item(tmp_path):
    values, rng = [1, 1.0, 2.5, -3, 2**53 + 1, 2.0**53, True, None, "1", "a", "b", [1]], random.Random(0)
    tests = {"$eq": operator.eq, "$gt": operator.gt, "$lte": operator.le}

    def kind(value):
        return float if type(value) is int else type(value)

    with open_store(tmp_path / "store.db") as one, open_store(tmp_path / "store.db") as two:
        for step in range(100):
            memory, metadata = rng.choice([one, two]).tenant("a"), {rng.choice("xxy"): rng.choice(values)}
            if (chance := rng.random()) < 0.5 or not (items := memory.items()):
                memory.remember(f"w{step}", metadata=metadata)
            elif chance < 0.9:
                memory.update(rng.choice(items).id, metadata=rng.choice([metadata, {}]))
            else:
                memory.forget(rng.choice(items).id)
            memory, bound = rng.choice([one, two]).tenant("a"), rng.choice(values)
            name = rng.choice([*tests] if kind(bound) in (float, str) else ["$eq"])
            alike = [each for each in memory.items() if kind(each.metadata.get("x", ())) is kind(bound)]
            passing = [each for each in alike if tests[name](each.metadata["x"], bound)]
            assert memory.items(where={"x": {name: bound}}) == passing
            if name == "$eq":
                others = {each.id for each in memory.items()} - {each.id for each in passing}
                assert {hit.id for hit in memory.recall("w", 999, where={"x": {"$ne": bound}})} == others


def test_a_recall_embeds_its_query_alone_once_the_profiles_phrases_are_known(store):
    def embed(batch):
        embedded.extend(batch)
        return bag_of_words(batch)

    (memory := store.tenant("a")).remember("I live on whale oil")
    expected, embedded = memory.recall("Who am I?", strengthen=False), []
    store._store.adopt(replace(Embedder.of(bag_of_words), for_queries=embed))
    assert memory.recall("Who am I?", strengthen=False) == expected and memory.recall("rope tar")
    assert embedded == ["Who am I?", "rope tar"]
