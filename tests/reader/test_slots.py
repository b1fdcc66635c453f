"""The slot memory: its search and mixing against the equations, what it keeps, and the models it takes."""

import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import IDS, MORE_FAMILIES, TOKENIZER, memory_hash, open_reader, open_slots, shared, tiny

import fastweights as fw
from fastweights.pretrained.slots import search as slot_search
from fastweights.pretrained.slots.search import Queries, Search
from fastweights.pretrained.slots.table import AFTER, BEFORE, Vocabulary, Whitening, key_scale
from fastweights.reader import slots
from fastweights.reader.frozen_model import FrozenModel

VOCABULARY = Vocabulary.of(TOKENIZER, 257, torch.device("cpu"))
SECRET = "The locker of Ysolde has the code QX-4821-ZK. "


def noise(count, seed=0):
    return random.Random(seed).choices(list(b"abcdefghij AB.\n"), k=count)


def table(reader):
    return slots.stored_slots(reader._state().learned)


def near(tokens):
    """Each term among `tokens`, which are the nearest first, and its closeness."""
    found, closeness = {}, 1.0
    for token in tokens:
        closeness *= {".": 0.3, "\n": 0.7}.get(chr(token), 0.96)
        found.setdefault(ord(chr(token).upper()), closeness)
    return found


def test_a_slot_holds_its_token_and_the_terms_around_it(tmp_path):
    ids = noise(96)
    with open_slots(tmp_path, window=64) as reader:
        reader.read(ids)
        held = table(reader)
    assert held.values.tolist() == ids and held.positions.tolist() == list(range(96))
    for place in range(96):
        sides = (slice(BEFORE), ids[:place][::-1][:BEFORE]), (slice(BEFORE, None), ids[place + 1 :][:AFTER])
        for side, tokens in sides:
            pairs = zip(held.terms[place, side].tolist(), held.closeness[place, side].tolist(), strict=True)
            stored = {term: byte / 255 for term, byte in pairs if byte}
            expected = {term: x for term, x in near(tokens).items() if x > 0.5 / 255}
            assert stored == pytest.approx(expected, abs=0.51 / 255)


@pytest.mark.parametrize("vnni", [False, True])
def test_the_search_scores_every_slot_as_the_equations_say(tmp_path, monkeypatch, vnni):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": vnni})
    monkeypatch.setattr(slot_search, "_QUERIES_AT_ONCE", 2)
    ids, text = noise(160), noise(30, seed=1)
    with open_slots(tmp_path, window=64) as reader:
        reader.read(ids)
        held = table(reader)
    keys = held.keys[[5, 70, 99]]
    search = Search(held, Queries(keys, torch.zeros(3, 257), torch.tensor(text)), VOCABULARY)
    cosine, order, overlap = (torch.cat(parts, 1) for parts in zip(*search.scores(), strict=True))
    torch.testing.assert_close(cosine, held.keys.float() @ keys.float().T / key_scale(keys) ** 2)
    assert cosine[70, 1] == pytest.approx(1, abs=0.02)
    for query, end in enumerate((28, 29, 30)):
        terms = bytes(text[:end][::-1][:BEFORE]).upper()
        shares = slot_search._shares(search.weights + search.name_weights)[query].tolist()
        for slot in range(160):
            own = bytes(ids[:slot][::-1]).upper()
            ordered = sum(w for w, a, b in zip((0.1, 0.05, 0.05), own, terms, strict=False) if a == b)
            before, after = near(ids[:slot][::-1][:BEFORE]), near(ids[slot + 1 :][:AFTER])
            shared_terms = sum(
                share * (before.get(term, 0) + after.get(term, 0))
                for share, term in zip(shares, terms, strict=True)
                if search.rarity[term] >= slot_search._LEAST_RARITY
            )
            assert (order[slot, query], overlap[slot, query]) == pytest.approx(
                (ordered, shared_terms), abs=3e-3
            )
    assert order.max() > 0.1 and overlap.max() > 0.1
    assert all(len(set(row)) == 88 for row in search.candidates().tolist())


@given(st.integers(1, 700), st.integers(1, 9), st.integers(0, 99))
def test_the_best_rows_are_those_of_a_full_sort(rows, count, seed):
    scores = torch.rand(rows + count, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.double)
    assert torch.equal(slot_search._best(scores, count), scores.argsort(0, descending=True)[:count])


def test_whitening_is_the_inverse_root_of_the_ridged_covariance():
    sample = torch.randn(10, 16).double() @ torch.randn(16, 16).double() + 5
    x = (sample - sample.mean(0)) / sample.std(0)
    expected = 2 * torch.linalg.inv(x.T @ x / 10 + 2 * torch.eye(16))
    matrix = Whitening.of(sample).matrix * sample.std(0)[:, None]
    torch.testing.assert_close(matrix @ matrix.T, expected, rtol=0, atol=1e-5)  # The projection cancels.


def test_a_prediction_mixes_the_model_with_the_slots(tmp_path):
    with open_slots(tmp_path) as reader, torch.no_grad():
        reader.read(IDS[:120])
        learned, memory, window = reader._state().learned, reader._model.memory, torch.tensor([256, *IDS[:9]])
        mixed = memory.predict(learned, window, 4)[0].exp()
        output = shared()(window[None], output_hidden_states=True)
        own = output.logits[0, -4:].softmax(1)
        keys = slots._stored(Whitening, learned).keys(output.hidden_states[-1][0, -4:])
        search = Search(held := table(reader), Queries(keys, own.log(), window[1:]), VOCABULARY)
        shares = memory._slots.networks.mixer(search.evidence(chosen := search.candidates())).exp()
    expected = shares[:, -1:] * own + (shares[:, :-1, None] * F.one_hot(held.values[chosen].long(), 257)).sum(
        1
    )
    torch.testing.assert_close(mixed, expected, rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(mixed.sum(1), torch.ones(4))


def test_no_token_is_scored_with_a_look_at_itself_or_later_ones(tmp_path):
    with open_slots(tmp_path) as reader:
        reader.read(IDS[:120])
        whole = reader.score(IDS[:30]).losses
        for count in (1, 5, 13, 23):
            torch.testing.assert_close(reader.score(IDS[:count]).losses, whole[:count], rtol=0, atol=0.02)


def test_it_states_a_fact_that_has_left_the_window_and_the_model_alone_does_not(tmp_path):
    with open_slots(tmp_path, window=64) as reader:
        reader.read([*noise(200), *f". {SECRET}".encode(), *noise(200, seed=1)])
        assert reader.generate(f". {SECRET[:34]}", max_new_tokens=10) == "QX-4821-ZK"
        assert reader.score(SECRET, memory=False).losses[34:44].mean() > 3


def test_a_full_table_drops_the_slots_of_lowest_priority(tmp_path):
    ids = noise(240)
    with open_slots(tmp_path, slots=30) as reader:
        reader.read(ids[:36])
        for end in range(48, 241, 12):
            before, offered = table(reader), []
            with reader._model.memory._slots.networks.gate.register_forward_hook(
                lambda *call, to=offered: to.extend(call[2].tolist())
            ):
                state = reader._model.run(reader._state(), torch.tensor(ids[end - 12 : end]), True)[1]
            reader.read(ids[end - 12 : end])
            worth = dict(
                zip(
                    [*before.positions.tolist(), *range(end - 12, end)],
                    before.worth.tolist() + offered,
                    strict=True,
                )
            )
            best = sorted(worth, key=lambda place: worth[place] - math.log1p((end - place) / 30) / 2)[-30:]
            after = slots.stored_slots(state.learned)
            assert sorted(after.positions.tolist()) == sorted(best)
            assert after.values.tolist() == [ids[place] for place in after.positions]
    assert len({file.stat().st_size for file in tmp_path.glob("revision-*")}) == 1


@settings(max_examples=4)
@given(st.lists(st.integers(1, 99), max_size=3, unique=True), st.sampled_from(["slots", "both"]))
def test_any_split_of_a_document_gives_the_same_memory(tmp_path_factory, cuts, kind):
    hashes, ids = [], torch.tensor(IDS[:100])
    for pieces in ([ids], ids.tensor_split(sorted(cuts))):
        with open_slots(tmp_path_factory.mktemp("memory"), kind=kind, slots=40, probe="A") as reader:
            for piece in pieces:
                reader.read(piece)
            hashes.append(memory_hash(reader))
    assert hashes[0] == hashes[1]


def test_another_source_starts_with_an_empty_window_and_the_last_ones_end_gets_slots(tmp_path):
    with open_slots(tmp_path / "a") as reader, open_slots(tmp_path / "b") as fresh:
        reader.read(IDS[:17], source="one")
        assert torch.equal(reader.score("Zoë", memory=False, source="two").losses, fresh.score("Zoë").losses)
        expected = reader.score("Zoë", source="two").losses
        assert torch.equal(reader.read("Zoë", source="two").losses, expected)
        assert table(reader).values.tolist() == IDS[:17] and [e.position for e in reader.log()] == [0, 24]


def quantized():
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(tiny(), {torch.nn.Linear})


OTHERS = {
    "opt": lambda: tiny("opt", ffn_dim=48, word_embed_proj_dim=32),
    "mamba": lambda: tiny("mamba", state_size=4),
    "bfloat16": lambda: tiny().bfloat16(),
    "quantized": quantized,
}


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_5_moe_text", "gemma3", *OTHERS])
def test_slots_work_on_any_causal_model(tmp_path, monkeypatch, family):
    monkeypatch.setattr(FrozenModel, "continuation", lambda self, prompt, made: bytes(made))
    model = shared(family) if family in ("gpt2", *MORE_FAMILIES) else OTHERS[family]()
    with open_slots(tmp_path, model, window=128) as reader:
        reader.read(text := [*SECRET.encode(), *noise(160)])
        assert reader.score(SECRET).loss < reader.score(SECRET, memory=False).loss / 2
        assert reader.generate(f". {SECRET[:36]}", max_new_tokens=8) == b"-4821-ZK"
        assert reader.verify(text) == 1


def test_a_model_may_rule_tokens_out(tmp_path):
    model = tiny()
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(7), -math.inf))
    with open_slots(tmp_path, model) as reader:
        assert reader.read(IDS[:50]).accepted


def test_both_memories_add_up(tmp_path):
    losses = {}
    for kind, options in dict(mlps={}, both=dict(slots=500)).items():
        with open_reader(tmp_path / kind, rate=0.02, **options) as reader:
            losses[kind] = reader.read(IDS).loss
            learned = {name: x for name, x in reader._state().learned.items() if name.endswith(".change")}
            assert reader._model.settings.kind == kind and reader.verify(IDS) == 1
            if kind == "mlps":
                alone = learned
    assert losses["both"] < losses["mlps"] - 0.5
    torch.testing.assert_close(learned, alone, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (dict(kind="slots", rate=0.1), "no use for rate"),
        (dict(kind="slots", periods=[4, 8]), "one period"),
        (dict(kind="mlps", slots=9), "no use for slots"),
        (dict(kind="cache"), "kind is 'cache'; give one of"),
        (dict(slots=0), "slots is 0"),
        (dict(slots=True), "slots is True"),
        (dict(slots=10**9), "from 1 to 4194304"),
        (dict(passages="no"), "passages is 'no'"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(tmp_path, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        open_slots(tmp_path / "memory", **options)
    assert not (tmp_path / "memory").exists()


def test_one_period_sets_the_chunk_of_slots(tmp_path):
    with open_slots(tmp_path, kind="slots", window=32, periods=[28]) as reader:
        reader.read(IDS[:60])
        assert len(reader._state().learned["slots.values"]) == 56
    with open_slots(tmp_path, kind="slots", window=32, periods=[28]) as reader:
        assert reader.verify(IDS[:60]) == 1


@pytest.mark.parametrize(
    "setting",
    [dict(rate=0.01), dict(retention=0.9), dict(layers=[1]), dict(max_change=0.1), dict(periods=[4])],
)
def test_a_setting_of_the_mlps_makes_them_learn_and_leaves_the_slots_on(tmp_path, setting):
    with open_slots(tmp_path, kind=None, **setting) as reader:
        reader.read(IDS[:24])
        assert {"1.change", "slots.keys"} <= reader._state().learned.keys()


def test_a_setting_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(ValueError, match="one period"):
        open_reader(tmp_path, "mag", periods=[4, 8])
    open_slots(tmp_path).close()
    with pytest.raises(ValueError, match="leave out keep"):
        open_slots(tmp_path, read_only=True, keep=2)


def test_a_folder_keeps_its_kind(tmp_path):
    open_slots(tmp_path / "slots", slots=50).close()
    open_reader(tmp_path / "mlps").close()
    open_slots(tmp_path / "slots", slots=50, kind="slots").close()
    for folder, options in [
        ("slots", dict(slots=51)),
        ("slots", dict(rate=0.0016)),
        ("slots", dict(kind="both")),
        ("slots", dict(passages=False)),
        ("mlps", dict(slots=50)),
    ]:
        with pytest.raises(ValueError, match="new folder"):
            open_slots(tmp_path / folder, **options)
    with pytest.raises(ValueError, match="own rule; leave out slots"):
        fw.Reader.open(tmp_path / "ours", shared("mag"), tokenizer=TOKENIZER, slots=50)


def test_the_guards_cover_slots(tmp_path, monkeypatch):
    with open_slots(tmp_path, probe_margin=0.1) as reader:
        memory = reader._model.memory
        with monkeypatch.context() as patch:  # A mixer that never lets the model speak.
            patch.setattr(memory._slots.networks.mixer.model[-1].bias, "data", torch.tensor([-99.0]))
            for length in (50, 5):  # 5 fill no chunk.
                with pytest.raises(fw.reader.RejectedRead, match="the probe is"):
                    reader.read(noise(length))
        hook = memory._inner.model.lm_head.register_forward_hook(lambda *call: call[2] * math.nan)
        with hook, pytest.raises(fw.reader.RejectedRead, match="not finite"):
            reader.read(noise(50))
        assert reader.revision == 0 and not list(tmp_path.glob("text-*"))
        reader.read("Some plain words. " * 3)
        assert reader.log()[-1].probe < -1 and reader.log()[-1].change == 48 / 65536
