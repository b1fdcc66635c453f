"""A model is run as it asks to be, and the store's thresholds fit its scale."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from stores import bag_of_words, downloaded, open_store, save_embedder, texts
from transformers import AutoConfig, AutoModel, AutoTokenizer, T5EncoderModel

from fastweights.store.embedding import exported, files
from fastweights.store.embedding import sentences as encoder
from fastweights.store.embedding.embedder import DEFAULT_EMBEDDER, Embedder, unit
from fastweights.store.embedding.sentences import FIRST_RECIPE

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
def assert_embeds(folder, pool, prompt="", query=False, longest=512, model=None):
    """`pool` takes one text's `[tokens, dim]`."""
    model, tokenizer = model or AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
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


@pytest.mark.parametrize(
    ("lengths", "of_items", "of_queries"),
    [
        ({"document_length": 300, "query_length": 20}, 300, 20),
        ({"document_length": 30}, 30, 100),
        ({"document_length": 300, "processing_kwargs": {"text": {"max_length": 50}}}, 50, 50),
    ],
)
def test_a_models_lengths_and_dimensions_are_honoured(folder, lengths, of_items, of_queries):
    text, about = {"max_seq_length": 100} | lengths, {"truncate_dim": 6}
    declare(folder, {}, sentence_bert_config=text, config_sentence_transformers=about)
    assert_embeds(folder, lambda x: x.mean(0)[:6], longest=of_items)
    assert_embeds(folder, lambda x: x.mean(0)[:6], query=True, longest=of_queries)


@pytest.mark.parametrize("family", ["roberta", "t5", "t5 encoder", "longt5", "bart", "bert of 2018"])
def test_a_model_without_an_export_runs_on_torch(folder, family):
    shutil.rmtree(folder / "onnx")
    sizes = dict(vocab_size=257, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, pad_token_id=1)
    sizes |= dict(d_ff=8, intermediate_size=8, decoder_layers=1, max_position_embeddings=512)
    config = AutoConfig.for_model(family.split()[0], **sizes)
    model = (T5EncoderModel(config) if family == "t5 encoder" else AutoModel.from_config(config)).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)  # Or every bias would be 0, and attention uniform.
    model.save_pretrained(folder)
    if family == "bert of 2018":
        tensors = {
            "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
            for name, x in load_file(folder / "model.safetensors").items()
        }
        save_file(tensors, folder / "model.safetensors")
    model = model.get_encoder() if "t5" in family else model
    assert_embeds(folder, lambda x: x.mean(0), longest=510 if family == "roberta" else 512, model=model)


def test_without_onnx_runtime_a_model_runs_on_torch(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_embeds(folder, lambda x: x.mean(0))
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"pip install 'fastweights\[onnx\]'"):
        Embedder.of(folder)


def test_a_model_that_lacks_a_weight_is_refused(folder):
    (folder / "onnx/model.onnx").write_text("not ONNX")
    assert_embeds(folder, lambda x: x.mean(0))
    tensors = load_file(folder / "model.safetensors")
    del tensors["embeddings.LayerNorm.bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"its weights lack embeddings\.LayerNorm\.bias"):
        Embedder.of(folder)


def test_the_default_models_export_gives_the_vectors_of_its_weights():
    sentences = [*SENTENCES, "Wo wohnt Zoë? 你好", "whale " * 300]
    vectors = downloaded(DEFAULT_EMBEDDER)(sentences)
    assert isinstance(encoder.Encoder(DEFAULT_EMBEDDER)._model, exported.ExportedEncoder)
    on_torch, _ = encoder.Encoder(DEFAULT_EMBEDDER, on_torch=True).own_functions()
    np.testing.assert_allclose(vectors, on_torch(sentences), atol=1e-5)


@pytest.mark.parametrize("change", ["fewer dimensions", "an export of other weights"])
def test_a_store_keeps_its_vectors_where_an_earlier_release_ignored_a_file(folder, tmp_path, change):
    own = Path(save_embedder(tmp_path / "own", seed=1))
    with open_store(tmp_path / "store.db", embedder=own) as store:
        store.tenant("a").remember("whale")
        hits = store.tenant("a").recall("whale gull", strengthen=False)
    if change == "fewer dimensions":
        declare(own, {}, config_sentence_transformers={"truncate_dim": 4})
    else:
        shutil.copytree(folder / "onnx", own / "onnx")
    with open_store(tmp_path / "store.db", embedder=None) as store:
        assert store.tenant("a").recall("whale gull") == hits


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_runtime_records_nothing_and_a_forked_child_embeds_and_exits(folder, tmp_path):
    script = f"""
import os, signal, sys
from fastweights.store.embedding import Embedder
embed, texts = Embedder.of({str(folder)!r}), ["whale " * 30] * 4
before = embed(texts)
if not os.fork():
    signal.alarm(30)
    sys.exit(int((embed(texts) != before).any()))
assert os.wait()[1] == 0 and "torch" not in sys.modules
"""
    (home := tmp_path / "home").mkdir()
    # The runtime is silent anyway if it sees a variable such as CI.
    subprocess.run([sys.executable, "-c", script], env={"HOME": str(home), "TMPDIR": str(home)}, check=True)
    assert not list(home.iterdir())


@pytest.mark.parametrize("threads", [1, 3])
def test_texts_of_mixed_lengths_get_their_own_vectors_with_little_padding(folder, monkeypatch, threads):
    monkeypatch.setattr(exported, "THREADS", threads)
    rng, embed = np.random.default_rng(0), Embedder.of(folder)
    mixed = ["".join(rng.choice(list("abé "), length)) for length in rng.integers(0, 20, 80) ** 2]
    np.testing.assert_allclose(embed(mixed), np.vstack([embed([text]) for text in mixed]), atol=1e-6)
    lengths = rng.integers(3, 257, 500)
    runs = exported._runs(lengths.tolist())
    assert sum(len(run) * lengths[run].max() for run in runs) < 1.01 * lengths.sum()
    assert len(exported._runs([100] * 5)) == (1 if threads == 1 else 5)


@pytest.mark.parametrize("on_torch", [False, True])
def test_threads_share_a_model_whose_queries_and_items_have_other_lengths(folder, on_torch):
    declare(folder, {}, sentence_bert_config={"document_length": 60, "query_length": 5})
    functions, batch = encoder.Encoder(str(folder), on_torch=on_torch).own_functions(), ["whale " * 20] * 20
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda embed: embed(batch), functions * 10))
    np.testing.assert_allclose(results, [embed(batch) for embed in functions] * 10, atol=1e-6)


def test_a_thread_that_outlives_the_main_one_can_remember_and_recall(folder):
    script = f"""
import threading, fastweights as fw
memory = fw.AgentMemory(":memory:", embedder={str(folder)!r}).tenant("a")
def work():
    threading.main_thread().join()
    memory.remember_many(["whale " * 50, "gull"])
    print(len(memory.recall("a white whale")))
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"2"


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


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` under any name, to an empty cache. It drops the downloads in `hub.drops`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(name := self.path.partition("/resolve/")[2].partition("/")[2])
            content = (folder / name).read_bytes() if (folder / name).is_file() else b""
            self.send_response(200 if content else 404)
            headers = {"ETag": sha256(content).hexdigest(), "Content-Length": len(content)}
            if content or not server.is_mirror:
                headers |= {"X-Repo-Commit": "0" * 40} | (
                    {} if content else {"X-Error-Code": "EntryNotFound"}
                )
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET" and name not in server.drops:
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.drops, server.is_mirror = [], set(), False
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_cached_model_needs_no_network(folder, hub):
    Embedder.of("ours/model")
    hub.asked.clear()
    np.testing.assert_array_equal(Embedder.of("ours/model")(SENTENCES), Embedder.of(folder)(SENTENCES))
    assert not hub.asked


@pytest.mark.parametrize("weights", ["onnx/model.onnx", "model.safetensors"])
def test_a_model_that_another_program_cached_loads_offline(folder, hub, monkeypatch, weights):
    declare(folder, {"pooling_mode": "cls"})
    for file in (*folder.rglob("*.json"), folder / weights):
        files.hf_hub_download("ours/model", file.relative_to(folder).as_posix())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_allclose(
        Embedder.of("ours/model")(SENTENCES), Embedder.of(folder)(SENTENCES), atol=1e-5
    )
    with pytest.raises(files.NotDownloaded, match="cannot load the embedder ours/other"):
        Embedder.of("ours/other")


@pytest.mark.parametrize("dropped", ["modules.json", "1_Pooling/config.json", "onnx/model.onnx"])
def test_a_dropped_download_is_one_line_and_can_be_tried_again(folder, hub, monkeypatch, dropped):
    declare(folder, {"pooling_mode": "cls"})
    hub.drops, hub.is_mirror = {dropped}, True
    for offline in (False, True):
        with monkeypatch.context() as patch, pytest.raises(files.NotDownloaded, match=r"^cannot .* network$"):
            patch.setattr(constants, "HF_HUB_OFFLINE", offline)
            Embedder.of("ours/model")
    hub.drops = set()
    np.testing.assert_array_equal(Embedder.of("ours/model")(SENTENCES), Embedder.of(folder)(SENTENCES))


def test_only_a_failed_download_skips_a_test(folder, monkeypatch):
    monkeypatch.setattr(encoder, "read_recipe", lambda files: len(None))
    with pytest.raises(BaseException, match="NoneType") as raised:
        downloaded(folder)
    assert isinstance(raised.value.__cause__, TypeError)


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
            told = memory.remember("It ran")
            scores = {hit.text: hit.score for hit in memory.recall("bees")}
            outcomes.append(
                [*(result.surprise for result in results), told.surprise, *(scores[fact] for fact in FACTS)]
            )
    assert outcomes[1] == pytest.approx(outcomes[0], abs=0.1)
