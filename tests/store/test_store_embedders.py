"""A model is run as it asks to be, and the store's thresholds fit its scale."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from stores import bag_of_words, open_store, save_embedder, texts
from transformers import AutoModel, AutoTokenizer

from fastweights.store.embedding import Embedder, unit
from fastweights.store.encoders import files
from fastweights.store.encoders import sentences as encoder
from fastweights.store.encoders.sentences import FIRST_RECIPE

SENTENCES = ["A longer sentence, which pads the others.", "x"]
FACTS = [
    "Ada keeps 3 bees",
    "Bo sailed to Lima",
    "Rent is due on Monday",
    "Cy never drinks tea",
    "Gate 12 closed",
    "Di speaks Welsh",
]


@pytest.fixture
def folder(tmp_path):
    return Path(save_embedder(tmp_path / "model"))


def declare(folder, pooling, steps=(), **files):
    """Writes the files of sentence-transformers."""
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *steps]
    files["modules"] = [{"type": f"sentence_transformers.models.{kind}", "path": at} for kind, at in modules]
    for name, content in (files | {"1_Pooling/config": pooling}).items():
        (file := folder / f"{name}.json").parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(content))


@torch.no_grad()
def assert_embeds(folder, pool, prompt="", query=False, longest=512):
    """`pool` takes one text's `[tokens, dim]`."""
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    sentences = [*SENTENCES, "word " * 200]
    ids = [torch.tensor([tokenizer(prompt + text).input_ids[:longest]]) for text in sentences]
    expected = np.stack([pool(model(each)[0][0]).numpy() for each in ids])
    np.testing.assert_allclose(Embedder.of(folder)(sentences, query), unit(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode": "max"}, lambda x: x.amax(0)),
        ({"pooling_mode": "weightedmean"}, lambda x: torch.arange(1.0, len(x) + 1) @ x),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_cls_token": True},
            lambda x: torch.cat([x[0], x.sum(0) / len(x) ** 0.5]),
        ),
    ],
)
def test_a_models_pooling_is_honoured(folder, pooling, pool):
    declare(folder, pooling)
    assert_embeds(folder, pool)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_models_prompts_and_length_are_honoured(folder, include_prompt):
    declare(
        folder,
        {"pooling_mode": "mean", "include_prompt": include_prompt},
        sentence_bert_config={"max_seq_length": 300},
        config_sentence_transformers={"prompts": {"query": "Ask: ", "document": "Note: "}},
    )
    for query, prompt in ((True, "Ask: "), (False, "Note: ")):
        start = 0 if include_prompt else len(prompt)
        assert_embeds(folder, lambda x, start=start: x[start:].mean(0), prompt, query, longest=300)


def test_a_dense_step_is_applied(folder):
    dense = {"2_Dense/config": {"activation_function": "torch.nn.modules.activation.Tanh"}}
    declare(folder, {"pooling_mode": "cls"}, [("Dense", "2_Dense"), ("Normalize", "3_Normalize")], **dense)
    weight, bias = torch.randn(5, 16) / 4, torch.randn(5)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense" / "model.safetensors")
    assert_embeds(folder, lambda x: torch.tanh(weight @ x[0] + bias))


@pytest.mark.parametrize(("pooling", "steps"), [({"pooling_mode": "odd"}, []), ({}, [("LSTM", "2_LSTM")])])
def test_a_model_that_cannot_be_run_as_it_asks_is_refused(folder, pooling, steps):
    declare(folder, pooling, steps)
    with pytest.raises(ValueError, match=r"is not supported.*; give a function"):
        Embedder.of(folder)


def test_a_cached_model_needs_no_network(folder, tmp_path, monkeypatch):
    cached, commit = tmp_path / "hub" / "models--ours--model", "0" * 40
    shutil.copytree(folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    (cached / ".no_exist" / commit).mkdir(parents=True)
    for name in ("modules", "sentence_bert_config", "config_sentence_transformers"):
        (cached / ".no_exist" / commit / f"{name}.json").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(files, "hf_hub_download", lambda *arguments: pytest.fail(f"asked for {arguments}"))
    np.testing.assert_array_equal(Embedder.of("ours/model")(SENTENCES), Embedder.of(folder)(SENTENCES))


def test_e5_gets_its_prompts_and_a_store_keeps_them_when_the_folder_is_renamed(folder, tmp_path):
    named = shutil.copytree(folder, tmp_path / "e5-small-v2")
    for query, prompt in ((True, "query: "), (False, "passage: ")):
        assert_embeds(named, lambda x: x.mean(0), prompt, query)
    with open_store(tmp_path / "store.db", embedder=named) as store:
        store.tenant("a").remember("whale")
        hits = store.tenant("a").recall("gull", strengthen=False)
    with open_store(tmp_path / "store.db", embedder=folder) as store:
        assert store.tenant("a").recall("gull") == hits


def test_a_store_of_the_first_release_keeps_its_way_of_embedding(folder, tmp_path, monkeypatch):
    declare(folder, {"pooling_mode": "cls"}, config_sentence_transformers={"prompts": {"query": "Ask: "}})
    with monkeypatch.context() as patch:
        patch.setattr(encoder, "read_recipe", lambda name: FIRST_RECIPE)
        with open_store(tmp_path / "store.db", embedder=folder) as store:
            store.tenant("a").remember("whale")
            hits = store.tenant("a").recall("whale gull", strengthen=False)
    with open_store(tmp_path / "store.db", embedder=None) as store:
        assert store.tenant("a").recall("whale gull") == hits


@pytest.mark.parametrize("shared", [0.5, 0.8, 0.97])
def test_what_an_embedder_gives_to_every_text_changes_no_verdict(tmp_path, shared):
    def plain(batch):
        return unit(
            bag_of_words([text.replace("He has settled near Cusco", "Bo sailed to Lima") for text in batch])
        )

    def crowded(batch):
        return np.hstack([plain(batch) * (1 - shared) ** 0.5, np.full((len(batch), 1), shared**0.5)])

    outcomes = []
    for embedder in (plain, crowded):
        with open_store(tmp_path / f"{embedder.__name__}.db", embedder=embedder) as store:
            memory = store.tenant("a")
            results = [memory.remember(fact, "semantic") for fact in FACTS]
            assert [result.reason for result in results] == ["new"] * len(FACTS)
            assert texts(memory.remember("He has settled near Cusco").conflicts) == ["Bo sailed to Lima"]
            told = memory.remember("It ran", prediction="green", outcome="boom")
            scores = {hit.text: hit.score for hit in memory.recall("bees")}
            outcomes.append(
                [*(result.surprise for result in results), told.surprise, *(scores[fact] for fact in FACTS)]
            )
    assert outcomes[1] == pytest.approx(outcomes[0], abs=0.1)
