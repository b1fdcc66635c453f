"""The store's fast paths for vectors, beside plain ones."""

import json

import numpy as np
import pytest
from stores import open_store, texts

from fastweights.store import repeats
from fastweights.store import vectors as sketching
from fastweights.store.embedding import unit
from fastweights.store.scoring import best


def at_cosine(vectors, cosine, rng):
    noise = rng.standard_normal(vectors.shape, np.float32)
    across = unit(noise - (noise * vectors).sum(-1, keepdims=True) * vectors)
    return cosine * vectors + (1 - cosine**2) ** 0.5 * across


@pytest.mark.parametrize("cosine", [-1, 0, 0.5, 0.75, 0.9, 1])
def test_sketches_differ_as_their_vectors_angle_does(cosine):
    rng = np.random.default_rng(1)
    vectors = unit(rng.standard_normal((1200, 384), np.float32))
    # One side is sketched in bulk, as on loading, and the other singly, as on a write.
    others = sketching.sketches(at_cosine(vectors, cosine, rng))
    bits = [sketching.sketch_distances(others[[i]], vectors[i]) for i in range(200)]
    assert np.mean(bits) / (64 * sketching.SKETCH_WORDS) == pytest.approx(np.arccos(cosine) / np.pi, abs=0.01)


@pytest.mark.parametrize(("size", "count"), [(0, 3), (5, 0), (5, 9), (900, 10), (30_000, 1), (30_000, 200)])
def test_the_best_scores_are_those_of_a_full_sort(size, count):
    scores = np.random.default_rng(0).integers(-100, 300, size) / 300
    order = sorted(np.flatnonzero(scores > 0), key=lambda place: (-scores[place], -place))
    assert list(best(scores, count)) == order[:count]


def test_a_shortlist_finds_the_conflicts_that_a_full_comparison_does(tmp_path, monkeypatch):
    rng = np.random.default_rng(1)
    old = unit(rng.standard_normal((600, 64), np.float32))
    # Each new text has the meaning of an old one, and none of its words.
    vectors = {f"fact {i}": vector for i, vector in enumerate(old)}
    vectors |= {f"news {1000 + i}": vector for i, vector in enumerate(at_cosine(old, 0.76, rng))}
    (file := tmp_path / "old.jsonl").write_text(
        "".join(json.dumps({"id": str(i), "text": f"fact {i}"}) + "\n" for i in range(600))
    )
    found = []
    for shortlist in (12, 10_000):
        monkeypatch.setattr(repeats, "_SHORTLIST", shortlist)
        path = tmp_path / f"{shortlist}.db"
        with open_store(path, embedder=lambda batch: [vectors.get(text, old[0]) for text in batch]) as store:
            memory = store.tenant("a")
            memory.import_file(file)
            memory.forget("0")
            results = [memory.remember(f"news {1000 + i}") for i in range(0, 600, 50)]
            found.append([[text for text in texts(r.conflicts) if "fact" in text] for r in results])
    assert found[0] == found[1] == [[], *([f"fact {i}"] for i in range(50, 600, 50))]
