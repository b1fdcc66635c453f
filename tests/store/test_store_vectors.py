"""The store's fast paths for vectors, beside plain ones."""

import json

import numpy as np
import pytest
import torch
from stores import open_store, save_embedder, texts
from transformers import AutoConfig, AutoModel, AutoTokenizer

from fastweights.store import repeats
from fastweights.store import vectors as sketching
from fastweights.store.embedding import Embedder, unit
from fastweights.store.encoders.bert import Bert
from fastweights.store.scoring import best


def at_cosine(vectors, cosine, rng):
    noise = rng.standard_normal(vectors.shape, np.float32)
    across = unit(noise - (noise * vectors).sum(-1, keepdims=True) * vectors)
    return cosine * vectors + (1 - cosine**2) ** 0.5 * across


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_the_encoder_equals_the_plain_model_on_each_text_alone(tmp_path, architecture):
    folder = save_embedder(tmp_path)
    sizes = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40)
    model = AutoModel.from_config(AutoConfig.for_model(architecture, vocab_size=257, **sizes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)  # Or every bias would be 0, and attention uniform.
    model.save_pretrained(folder)
    assert Bert.supports(folder) == (architecture == "bert")
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    sentences = ["A longer sentence, which pads the others.", "x", "Ada lives in Oslo.", "whale " * 30]
    with torch.no_grad():
        plain = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).numpy() for text in sentences]
    np.testing.assert_allclose(Embedder.of(folder)(sentences), unit(np.stack(plain)), atol=1e-5)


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
