"""What a reader computes: its reference, streaming, scoring, generating and its guards."""

import copy
import math
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_model
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import downloaded
from tiny_models import (
    FAMILIES,
    IDS,
    OURS,
    STORY,
    TOKENIZER,
    memory_hash,
    offloaded,
    open_reader,
    shared,
    tiny,
)
from transformers import AutoModel, AutoTokenizer

import fastweights as fw
from fastweights.reader import RejectedRead, continuum, frozen_model, learning
from fastweights.reader.frozen_model import DEFAULT_MODEL
from fastweights.reader.memory import is_deterministic
from fastweights.store.embedding import DEFAULT_EMBEDDER

MODELS = FAMILIES + OURS


def reference_losses(model, ids, window, chunk, retention, rate, max_change):
    """The equations of reader/continuum.py, on the weights of a Llama whose top two MLPs learn."""
    model = copy.deepcopy(model).double()
    linears = [model.model.layers[block].mlp.down_proj for block in (2, 1)]
    base = [linear.weight.detach().clone() for linear in linears]
    seen = {}
    for linear in linears:
        linear.register_forward_hook(lambda module, args, y: seen.update({module: (args[0], y)}))

    def whiten(rows):
        squares = rows.square().mean(0)
        rows = rows / (squares + 0.01 * squares.mean()).sqrt()
        ridge = 3 * rows.square().sum(1).mean() * torch.eye(rows.shape[1])
        return rows @ torch.linalg.inv(rows.T @ rows + ridge)

    losses = []
    for end in range(chunk, len(ids) + 1, chunk):
        tokens = torch.tensor([256, *ids[max(0, end - window) : end]])
        logits = model(tokens[None, :-1]).logits[0]
        losses.append(F.cross_entropy(logits[-chunk:], tokens[-chunk:], reduction="none"))
        errors = torch.autograd.grad(losses[-1].sum(), [seen[linear][1] for linear in linears])
        strength, rows = min(1, losses[-1].mean().item()), chunk - (end == chunk)
        for index, (linear, W) in enumerate(zip(linears, base, strict=True)):
            D = whiten(errors[index][0, -rows:]).T @ whiten(seen[linear][0][0, -rows:].detach())
            P = strength * rate * W.norm() * D / D.norm()
            step = P / (1 + (P.norm() / (max_change * W.norm())) ** 2).sqrt()
            linear.weight.data = W + retention**strength * (linear.weight.data - W) - step
    return torch.cat(losses).detach().float()


def test_reading_equals_the_reference(tmp_path, monkeypatch):
    options = dict(window=24, rate=0.05, max_change=0.06)
    expected = reference_losses(shared(), IDS[:96], chunk=8, retention=0.9, **options)
    options |= dict(layers=[1, 2], periods=(8,), retention=(0.9,), optimizer="whitened")
    with open_reader(tmp_path / "rounded", **options) as reader:
        assert (reader.score(IDS[:96]).losses - expected).abs().max() > 0.5
        torch.testing.assert_close(reader.read(IDS[:96]).losses, expected, rtol=0, atol=0.03)
    monkeypatch.setattr(continuum, "_STORED", torch.float32)
    with open_reader(tmp_path / "exact", **options) as reader:
        torch.testing.assert_close(reader.read(IDS[:96]).losses, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("model", OURS)
def test_our_own_models_read_as_in_one_pass(tmp_path, model):
    ids = torch.tensor([256, *IDS[:43]])
    with open_reader(tmp_path, model) as reader:
        without = reader.score(ids[1:], memory=False).losses
        losses = torch.cat([reader.read(piece).losses for piece in ids[1:].split(19)])
    torch.testing.assert_close(
        losses,
        F.cross_entropy(shared(model)(ids[None]).logits[0, :-1], ids[1:], reduction="none"),
        rtol=1e-4,
        atol=1e-4,
    )
    with fw.writes_disabled(shared(model)):
        expected = F.cross_entropy(shared(model)(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    torch.testing.assert_close(without, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(without, losses, atol=1e-3)


@pytest.mark.parametrize("model", FAMILIES)
def test_a_text_is_learned_and_the_base_is_not_changed(tmp_path, model):
    base = tiny(model).train()
    before = copy.deepcopy(base.state_dict())
    with open_reader(tmp_path, base, rate=0.02) as reader:
        frozen, reading = reader.score(STORY), reader.read(STORY)
        assert torch.equal(reading.losses[:8], frozen.losses[:8])  # Scored before it is learned.
        assert reader.score(STORY).loss < reader.score(STORY, memory=False).loss - 0.3
    assert reading.perplexity == pytest.approx(math.exp(reading.loss)) and reading.tokens == len(IDS)
    assert all(torch.equal(before[name], x) for name, x in base.state_dict().items())
    assert base.training and all(p.requires_grad and p.grad is None for p in base.parameters())


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=3)
@given(cuts=st.lists(st.integers(0, 50), min_size=1, max_size=3))
def test_any_pieces_with_reopening_and_scoring_give_the_same_memory(model, cuts):
    ids = torch.tensor(IDS[:50])
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as cut:
        with open_reader(whole, model) as reader:
            expected, digest = reader.read(ids).losses, memory_hash(reader)
        losses = []
        for piece in ids.tensor_split(sorted(cuts)):
            with open_reader(cut, model) as reader:
                reader.score("Nothing of this stays.")
                losses.append(reader.read(piece).losses)
        assert memory_hash(reader) == digest
        torch.testing.assert_close(torch.cat(losses), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_rollback_restores_scores_bit_for_bit(tmp_path, model):
    with open_reader(tmp_path, model) as reader:
        scores = [reader.score(IDS[:20]).losses]
        for piece in (IDS[:21], IDS[21:42]):
            reader.read(piece)
            scores.append(reader.score(IDS[:20]).losses)
        assert not torch.equal(scores[1], scores[2])
        for revision in (1, 0, 2):
            reader.rollback(revision)
            assert torch.equal(reader.score(IDS[:20]).losses, scores[revision])


@pytest.mark.parametrize("model", ["llama", "mag"])
def test_readers_on_one_model_do_not_affect_each_other(tmp_path, model):
    def read(name, ids):
        with open_reader(tmp_path / name, model) as reader:
            reader.score(ids, memory=False)
            reader.read(ids)
            return memory_hash(reader)

    texts = IDS[:64], IDS[:-65:-1]
    alone = list(map(read, "ab", texts))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(read, "cd", texts)) == alone
    assert alone[0] != alone[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(tmp_path, mode):
    with open_reader(tmp_path / "a") as plain:
        plain.read(IDS[:30])
    with mode(), open_reader(tmp_path / "b") as reader:
        reader.read(IDS[:30])
    assert memory_hash(reader) == memory_hash(plain)


def test_a_half_precision_model_learns(tmp_path):
    with open_reader(tmp_path, tiny().bfloat16(), rate=0.02) as reader:
        assert reader.read(STORY).accepted
        assert reader.score(STORY).loss < reader.score(STORY, memory=False).loss - 0.3


@pytest.mark.parametrize("model", ["llama", "hope"])
def test_a_revision_does_not_grow_with_the_text(tmp_path, model):
    with open_reader(tmp_path, model) as reader:
        reader.read(IDS[:32])
        reader.read(IDS[:128])
    first, second = (file.stat().st_size for file in sorted(tmp_path.glob("*.safetensors")))
    assert first == second


def test_text_and_every_kind_of_ids_score_alike(tmp_path):
    with open_reader(tmp_path) as reader:
        expected = reader.score(STORY[:20]).losses
        ids = list(STORY[:20].encode())
        for same in (ids, tuple(ids), np.array(ids, np.uint8), torch.tensor(ids), torch.tensor([ids])):
            assert torch.equal(reader.score(same).losses, expected)
        assert reader.score("<|endoftext|>").tokens == len("<|endoftext|>")


def test_a_chat_templates_special_tokens_are_passed_when_asked_for(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    messages = [{"role": "user", "content": "Who is Zoë?"}, {"role": "assistant", "content": "A whale."}]
    chat = TOKENIZER.apply_chat_template(messages, chat_template=template, tokenize=False)
    ids = [*"Who is Zoë?".encode(), 256, *b"A whale.", 256]
    with open_reader(tmp_path) as reader:
        expected = reader.score(ids).losses
        assert torch.equal(reader.score(chat, special_tokens=True).losses, expected)
        assert torch.equal(reader.score({"input_ids": torch.tensor([ids])}).losses, expected)
        with pytest.raises(ValueError, match="padding"):
            reader.score(TOKENIZER("Hi", padding="max_length", max_length=4))
        made = reader.generate(chat, special_tokens=True, max_new_tokens=9)
        assert made == reader.generate(ids, max_new_tokens=9) != reader.generate(chat, max_new_tokens=9)
        assert reader.read(chat, special_tokens=True).tokens == len(ids)
        assert reader.read(chat).tokens == len(chat.encode())
        assert reader.verify(chat) == reader.verify([ids, chat]) == 2


def test_a_special_token_without_an_embedding_is_text_or_is_refused(tmp_path):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    with fw.Reader.open(tmp_path, shared(), tokenizer=tokenizer, window=24) as reader:
        assert reader.score("<image>").tokens == len("<image>")
        with pytest.raises(ValueError, match="no embedding"):
            reader.score("<image>", special_tokens=True)


def test_no_float64_is_asked_of_the_models_device(tmp_path):
    class WithoutFloat64(torch.Tensor):
        """As on Apple's GPUs. What is computed from such a tensor is one too, until it goes to the CPU."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            if function is torch.Tensor.cpu:
                return result.as_subclass(torch.Tensor)
            assert not isinstance(result, cls) or result.dtype != torch.float64
            return result

    model = tiny()
    for linear in (block.mlp.down_proj for block in model.model.layers):
        linear.weight = torch.nn.Parameter(linear.weight.detach().as_subclass(WithoutFloat64))
    with open_reader(tmp_path, model, probe_margin=9) as reader:
        assert reader.read(IDS[:20]).perplexity > 1 and reader.log()[-1].change
        reader.generate(max_new_tokens=2, temperature=1)


def test_on_a_gpu_reading_and_replaying_take_only_kernels_that_repeat(tmp_path, monkeypatch):
    with open_reader(tmp_path / "cpu") as reader:
        expected = reader.read(IDS[:24]).losses
    fused, switches = F.scaled_dot_product_attention, []

    def unrepeatable(query, *args, **kwargs):
        switches.append(torch.are_deterministic_algorithms_enabled())
        if query.requires_grad:
            query.register_hook(lambda gradient: gradient * (1 + 0.1 * torch.randn_like(gradient)))
        return fused(query, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", unrepeatable)
    with open_reader(tmp_path / "unguarded") as reader, pytest.raises(ValueError, match="differs"):
        reader.read(IDS[:24])
        reader.verify(IDS[:24])
    switches.clear()
    for module in (continuum, learning):
        monkeypatch.setattr(module, "is_deterministic", lambda device: False)
    with open_reader(tmp_path / "gpu") as reader:
        torch.testing.assert_close(reader.read(IDS[:24]).losses, expected, rtol=0, atol=1e-3)
        assert reader.verify(IDS[:24]) == 1
    assert switches and all(switches) and not torch.are_deterministic_algorithms_enabled()
    assert not is_deterministic(torch.device("cuda"))


@pytest.mark.parametrize(
    "text", [[257], [-1], [1.5], [[1], [2]], b"bytes", None, ["two", "texts"], [True], "\ud800"]
)
def test_what_is_not_text_is_refused(tmp_path, text):
    with open_reader(tmp_path) as reader:
        with pytest.raises((TypeError, ValueError), match=r"token ids|Unicode"):
            reader.read(text)
        assert not reader.log()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (dict(window=129), "128 positions"),
        (dict(window=8), "the period must be"),
        (dict(periods=(8, 16)), "one period"),
        (dict(periods=8), "one period"),
        (dict(periods=[1]), "periods"),
        (dict(window="wide"), "window"),
        (dict(retention=1.5), "retention"),
        (dict(retention=(0.9, 0.9)), "retention"),
        (dict(layers=[3]), "blocks 0 to 2"),
        (dict(rate=math.nan), "rate"),
        (dict(max_change=0), "max_change"),
        (dict(optimizer="delta_momentum"), "optimizer"),
        (dict(probe=" "), "probe"),
        (dict(probe_margin=math.nan), "margin"),
        (dict(keep=0), "keep"),
        (dict(model="mag", rate=0.1), "own rule"),
        (dict(model="mag", window=64), "leave out window"),
    ],
)
def test_a_bad_setting_is_refused_and_makes_no_folder(tmp_path, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        open_reader(tmp_path / "memory", **options)
    assert not (tmp_path / "memory").exists()


@pytest.mark.parametrize("name", ["windows", "slides"])
def test_an_unknown_setting_is_refused(tmp_path, name):
    with pytest.raises(TypeError, match=f"no setting '{name}'; choose from kind, slots"):
        open_reader(tmp_path, **{name: True})


def test_a_model_that_cannot_read_is_refused(tmp_path, tmp_path_factory):
    with pytest.raises(ValueError, match="no language-model head"):
        open_reader(tmp_path, AutoModel.from_config(shared().config))
    with pytest.raises(ValueError, match=r"dense MLP .* this mamba model"):
        open_reader(tmp_path, tiny("mamba"))
    with pytest.raises(ValueError, match=r"offloaded model.*device_map"):
        open_reader(tmp_path, offloaded(tmp_path_factory.mktemp("model")))
    with pytest.raises(ValueError, match="meta device"):
        open_reader(tmp_path, tiny().to("meta"))
    with pytest.raises(ValueError, match="a loaded model has its own device and dtype"):
        open_reader(tmp_path, device="cpu", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="give one of auto, float32"):
        fw.Reader.open(tmp_path, dtype=torch.float64)
    with pytest.raises(ValueError, match="give tokenizer="):
        fw.Reader.open(tmp_path, tiny())
    with pytest.raises(TypeError, match="not a Sequential around it"):
        open_reader(tmp_path, torch.nn.Sequential(shared()))
    with torch.inference_mode(), pytest.raises(ValueError, match="inference mode"):
        open_reader(tmp_path, tiny())
    for variant in ("window", "full", "attention"):
        with pytest.raises(ValueError, match="no memory, or a cache that grows"):
            open_reader(tmp_path, make_model(variant=variant, vocab_size=257))


def test_numpy_numbers_are_settings_and_one_row_of_ids_is_a_text(tmp_path):
    with open_reader(tmp_path, keep=np.int64(3), rate=np.float32(0.01), retention=np.float32(0.5)) as reader:
        reader.read(IDS[:20])
        assert reader.verify(IDS[:20]) == reader.verify(torch.tensor(IDS[:20])) == 1


@pytest.mark.parametrize(("unit", "ending"), [("two words ", "o"), ("北京。\n", "\n"), ("北", "北")])
def test_any_long_text_is_tokenized_in_bounded_pieces(monkeypatch, unit, ending):
    monkeypatch.setattr(frozen_model, "_PIECE_CHARACTERS", 10)
    pieces = list(frozen_model._cut(unit * 50))
    assert "".join(pieces) == unit * 50 and max(map(len, pieces)) <= 20 and pieces[0].endswith(ending)


@pytest.mark.parametrize("model", ["llama", "gpt2", "mac", "hope"])
def test_generating_follows_the_stream_and_changes_nothing(tmp_path, monkeypatch, model):
    monkeypatch.setattr(frozen_model.FrozenModel, "continuation", lambda self, prompt, made: made)
    with open_reader(tmp_path, model, **({"rate": 0.02} if model in FAMILIES else {})) as reader:
        reader.read(IDS[:37])
        made = reader.generate("The", max_new_tokens=18)
        assert len(made) == 18 and reader.revision == 1
        # Across the ends of chunks, each token is the one that a prompt of all before it leads to.
        for count in (1, 8, 17):
            assert reader.generate([*b"The", *made[:count]], max_new_tokens=1) == [made[count]]
        assert reader.score([*b"The", *made]).losses[3:].max() < math.log(257)
        one, same, other = (reader.generate(max_new_tokens=8, temperature=1, seed=seed) for seed in (1, 1, 2))
        assert one == same != other


def test_a_memory_can_say_what_it_read_many_times(tmp_path):
    with open_reader(tmp_path, rate=0.05, max_change=0.1) as reader:
        reader.read("abcde" * 40)
        assert reader.generate("abc", max_new_tokens=7) == "deabcde"


def test_a_chunks_change_is_capped(tmp_path):
    with open_reader(tmp_path, rate=100.0, max_change=0.01) as reader:
        reader.read(IDS[:8])
        assert reader.log()[-1].change == pytest.approx(0.01, rel=0.01)


def test_a_read_that_harms_the_probe_is_rejected_logged_and_leaves_no_trace(tmp_path):
    strong = dict(rate=0.5, max_change=0.2, layers=[1, 2])
    with open_reader(tmp_path, probe=STORY[:40], probe_margin=0.05, **strong) as reader:
        assert reader.read(STORY[:9]).accepted
        before = reader.score(STORY[:30]).losses
        with pytest.raises(RejectedRead, match="'junk' was rejected: the probe") as raised:
            reader.read("7" * 200, source="junk")
        reading = raised.value.reading
        assert not reading.accepted and "probe" in reading.verdict and reading.tokens == 200
        assert torch.equal(reader.score(STORY[:30]).losses, before)
    with open_reader(tmp_path, probe=None, probe_margin=None) as reader:
        entry = reader.log()[-1]
        assert (entry.source, entry.verdict, entry.revision) == ("junk", reading.verdict, 1)
        assert entry.probe > entry.probe_margin == 0.05
        assert torch.equal(reader.score(STORY[:30]).losses, before)
        assert reader.verify([STORY[:9]]) == 1


@pytest.mark.parametrize("source", [None, "good"])
def test_a_text_is_judged_with_its_end_and_not_for_that_of_another(tmp_path, source):
    junk, good = "7" * 31, STORY[:2]  # Neither fills a chunk.
    options = dict(window=64, periods=(32,), rate=0.5, max_change=0.2, probe=STORY[:40])
    with open_reader(tmp_path, probe_margin=0.05, **options) as reader, pytest.raises(RejectedRead):
        reader.read(junk)
    with open_reader(tmp_path, **options) as unguarded:
        unguarded.read(junk)
    with open_reader(tmp_path, probe_margin=0.05, **options) as reader:
        reader.read(good, source=source)
        assert reader.revision == 2 and reader.log()[-1].probe > 0.05


def test_junk_in_small_pieces_cannot_add_up_in_the_weights(tmp_path):
    options = dict(window=64, rate=0.02, max_change=0.2, probe=STORY[:40])
    with open_reader(tmp_path, probe_margin=0.05, **options) as reader:
        with pytest.raises(RejectedRead, match="earlier reads together, over 3 times"):
            for piece in range(60):
                reader.read("7" * 8, source=str(piece))
        assert 0.05 < reader.log()[-2].probe <= 0.15 < reader.log()[-1].probe
        assert reader.read(STORY[:40]).accepted  # It does no harm.


@pytest.mark.parametrize("model", ["llama", "mag", "hope"])
def test_the_probe_meets_what_a_whole_chunk_would_have_taught(tmp_path, model):
    """With chunks of 8, these 5 tokens wait. With chunks of 5 they are learned."""
    probes = []
    for size in (5, 8):
        options = dict(periods=[size], probe_margin=99) | ({"kind": "slots"} if model == "llama" else {})
        with open_reader(tmp_path / str(size), model, **options) as reader:
            reader.read("Some ")
            probes.append(reader.log()[-1].probe)
    assert abs(probes[0]) > 1e-3 and probes[1] == pytest.approx(probes[0], rel=0.1)


@pytest.mark.parametrize("model", ["llama", "mag"])
@pytest.mark.parametrize("after", ["", "and more, to finish a chunk"])
def test_a_loss_that_is_not_finite_is_refused(tmp_path, model, after):
    base = tiny(model)
    if model == "mag":
        base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    base.get_input_embeddings().weight.data[ord("!")] = math.nan
    with open_reader(tmp_path, base) as reader:
        reader.read(IDS[:17])
        before = reader.score(IDS[:20]).losses
        with pytest.raises(RejectedRead, match="not finite"):
            reader.read("Oh! " + after)
        assert reader.revision == 1 and reader.log()[-1].surprise is None
        assert torch.equal(reader.score(IDS[:20]).losses, before)


def test_an_update_that_is_not_finite_is_refused(tmp_path, monkeypatch):
    whitened = continuum.whitened
    monkeypatch.setattr(continuum, "whitened", lambda x, errors: whitened(x, errors * math.inf))
    with open_reader(tmp_path) as reader:
        with pytest.raises(RejectedRead, match="not finite") as raised:
            reader.read(IDS[:8])
        assert raised.value.reading.losses.isfinite().all() and reader.revision == 0


def test_an_empty_text_does_nothing(tmp_path):
    with open_reader(tmp_path) as reader:
        assert reader.read("").tokens == reader.read([]).tokens == reader.score("").tokens == 0
        assert reader.read(torch.zeros(1, 0, dtype=torch.long)).tokens == reader.verify([]) == 0
        with pytest.raises(TypeError, match="one row of token ids"):
            reader.read(torch.zeros(0, 5, dtype=torch.long))
        assert reader.revision == 0 and not reader.log()


def downloaded_tokenizer(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.slow
def test_the_default_reader_on_its_real_model(tmp_path):
    downloaded_tokenizer(DEFAULT_MODEL)
    downloaded(DEFAULT_EMBEDDER)
    file, prompt = tmp_path / "lockers.txt", " Ysolde Quarrington's locker number is"
    with fw.Reader.open(tmp_path / "memory") as reader:
        for number in ("4821", "7365"):
            file.write_text(f"The locker of Ysolde Quarrington has the number {number}.")
            reader.read(file.read_text(), source=file)
        reader.read("It rained all that week, and the roads were bad.", source="diary")  # A new window.
        assert reader.generate(prompt, max_new_tokens=5) == " 7365"
        (source,) = reader.ask("What is the number of Ysolde's locker?", max_new_tokens=1).sources
        assert source.text == file.read_text()
        reader.forget(file)
        assert reader.generate(prompt, max_new_tokens=5) not in (" 7365", " 4821")
        reader.rollback(0)
        reader.read(" the" * 200, source="junk")
        reader.read("It rained all that week, and the roads were bad. ", source="diary")
        assert reader.revision and reader.log()[-1].probe > 0.1  # Only together do they harm the probe.


@pytest.mark.slow
def test_a_new_memory_takes_a_short_note_with_repeated_digits_and_still_rejects_junk(tmp_path):
    downloaded_tokenizer(name := "HuggingFaceTB/SmolLM2-135M")
    with fw.Reader.open(tmp_path, name) as reader:
        assert reader.read("The gate code is 2222.\n").accepted
        reader.rollback(0)
        with pytest.raises(RejectedRead):
            reader.read("the " * 32)


@pytest.mark.slow
def test_a_real_model_gains_on_its_text_and_is_not_harmed_by_junk(tmp_path):
    tokenizer = downloaded_tokenizer(name := "distilbert/distilgpt2")
    names = ["Ysolde Quarrington", "Brannoch Velleweather", "Tamsin Orlovsky-Pike"]
    deeds = ["sailed to Kethramoor", "mended the orrery", "sold nine lanterns", "wintered in Ulvenhout"]
    rng = random.Random(0)
    story = " ".join(f"{rng.choice(names)} {rng.choice(deeds)}." for _ in range(16))
    unrelated = "The doctor said that the patient could go home on Monday, if the tests came back clear."
    options = dict(window=64, probe=unrelated, probe_margin=9, kind="mlps", layers=[4, 5])
    with fw.Reader.open(tmp_path, name, **options) as reader:
        frozen, reading = reader.score(story), reader.read(story)
        assert reading.accepted and reading.perplexity < 0.9 * frozen.perplexity
        for junk in ([262] * 64, rng.randbytes(40).decode("latin-1")):
            reader.rollback(0)
            reader.read(junk)
            assert abs(reader.log()[-1].probe) < 0.05
        long = story * 300
        assert len(long) > 1 << 17
        assert reader._model.base.ids(long).tolist() == tokenizer.encode(long, verbose=False)
