"""The source "attention": a sliding window with a sink, and a memory for each head."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from adapter_cases import BOUNDS, POSITIONS, ROWS, close
from helpers import perturb
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tiny_models import IDS, TOKENIZER, offloaded, save_tiny, tiny
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, pipeline

import fastweights as fw
from fastweights.cli import main
from fastweights.layers.head_memory import HeadInputs, HeadMemory
from fastweights.ops.fusing import kernels
from fastweights.pretrained import sliding
from fastweights.pretrained.adapter import attention
from fastweights.pretrained.adapter.attention import RULES, slide

FAMILIES = ["llama", "qwen3", "mistral", "gemma3_text"]
WINDOW = 6


def converted(family="llama", base=None, **options):
    """With memories that matter, as after training."""
    base = tiny(family, num_attention_heads=4, num_key_value_heads=2) if base is None else base
    model = fw.attach_memory(base, [1, 2], **{"window": WINDOW} | options)
    for module in model.modules():
        if isinstance(module, HeadMemory):
            perturb(module, 0.1)
    return model


def cache_bytes(cache):
    storages = {}
    for state in cache.layers[0].states.values():
        state._map(lambda x: storages.update({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes()}))
    return sum(storages.values())


def scoring_of(positions, size, window, keeps_sink=True):
    angles = torch.arange(positions)[:, None] * 100 ** -torch.linspace(0, 1, size // 2).double().repeat(2)
    return sliding.Scoring(angles.cos(), angles.sin(), 0.3, window, None if keeps_sink else window)


def attend_by_the_equations(q, pairs, rotate, window, keeps_sink):
    """One document, `[time, heads, size]`, a token at a time."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in pairs.chunk(2, 1))
    outputs, shares = [], []
    for t in range(len(q)):
        keys = torch.tensor(sorted({*range(max(0, t - window + 1), t + 1), *[0] * keeps_sink}))
        turned = rotate(k[keys][None], window - (t - keys).clamp(max=window))[0]
        query = rotate(q[None, t : t + 1], slice(window, window + 1))[0, 0]
        weights = (0.3 * torch.einsum("hd,khd->hk", query, turned)).softmax(1)
        outputs.append(torch.einsum("hk,khd->hd", weights, v[keys]))
        shares.append(weights[:, 0].clamp(min=1e-7).log())
    return torch.stack(outputs), torch.stack(shares)


@given(
    st.integers(0, 2**16), st.integers(2, 9), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.data()
)
def test_any_split_padding_and_packing_equal_the_equations(seed, window, pieces, data):
    torch.manual_seed(seed)
    time, keeps_sink, is_plain = sum(pieces), data.draw(st.booleans()), data.draw(st.booleans())
    q, pairs, scoring = (
        *torch.randn(2, 2, time, 4, 8).double(),
        scoring_of(window + 12, 8, window, keeps_sink),
    )
    mask = torch.rand(2, time) > (0 if is_plain else 0.2)
    reset = mask & (torch.rand(2, time) < (0 if is_plain else 0.08))
    ages, state, outputs, shares = torch.zeros(2, dtype=torch.long), None, [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding, "SPAN", 7)
        patch.setattr(sliding, "_QUERIES", 3)
        for x, y, real, first in zip(*(x.split(pieces, 1) for x in (q, pairs, mask, reset)), strict=True):
            places = sliding.Places(ages, x.shape[1], *((None, None) if is_plain else (real, first)))
            order = places.lookback(x.device)
            attended, state = sliding.attend(order.compact(x), order.compact(y), state, places, scoring)
            ages = places.after.tokens
            outputs.append(order.restore(attended.output))
            shares.append(order.restore(attended.sink_share))
    output, share = torch.cat(outputs, 1), torch.cat(shares, 1)
    for row in range(2):
        documents = reset[row].cumsum(0)
        for number in documents[mask[row]].unique():
            own = mask[row] & (documents == number)
            expected = attend_by_the_equations(
                q[row, own], pairs[row, own], scoring.rotate, window, keeps_sink
            )
            torch.testing.assert_close(output[row, own], expected[0])
            if keeps_sink:
                torch.testing.assert_close(share[row, own][window:], expected[1][window:])


def test_a_heads_memory_and_its_gradients_equal_the_equations():
    memory, time = HeadMemory([3], (4, 2, 8), 24).double(), 12
    memory.align(*torch.randn(3, 50, 4, 8), torch.rand(50, 4))
    perturb(memory, 0.2)
    q, leaving, output = torch.randn(3, 1, time, 4, 8).double()
    share = -torch.rand(1, time, 4).double()
    added, _ = memory(HeadInputs(q, leaving, output, share, sinks=None), None)

    def features(side, x):
        white = (x - memory.centre[side, 0]) @ memory.whitening[side, 0]
        z = white @ memory.turn[side, 0] + memory.shift[side, 0]
        cube = F.relu(z @ memory.features[0] + memory.thresholds[0]) ** 3
        return white / 8, cube / (cube @ cube + 1e-8).sqrt()

    M, expected = torch.zeros(24, 8).double(), []
    for t in range(time):
        (k, key), (white_q, query) = features(1, leaving[0, t, 1]), features(0, q[0, t, 3])
        v = (leaving[0, t, 3] - memory.centre[2, 0]) / memory.value_scale[0]
        write, forget = torch.cat([k, key, v / 8]) @ memory.write_weight[0] + 2 * memory.write_bias[0]
        theta = (F.relu(write.sigmoid() - 0.05) / 0.95) ** 2
        M = (-theta * F.softplus(forget)).exp() * M - theta * key[:, None] * (key @ M - v)
        y, p = query @ M, share[0, t, 3, None]
        signals = torch.cat([white_q, query, p, (y.square().mean()[None] + 1e-5).log() / 2])
        g, h = (signals @ memory.read_weight[0] + 2 * memory.read_bias[0] + p).sigmoid()
        c = memory.centre[2, 0] + memory.value_scale[0] * memory.constant[0]
        expected.append(
            g * (c - output[0, t, 3]) + 2 * h * memory.value_scale[0] * (y + y @ memory.mix[0] / 4)
        )
    results = added[0, :, 0], torch.stack(expected)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), memory.parameters()) for x in results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen2", "gemma3", "mixtral"])
def test_inside_the_window_the_logits_are_the_bases(family, dtype):
    model, expected = converted(base=tiny(family).to(dtype)), tiny(family).to(dtype)(ROWS).logits
    logits, inside = model(ROWS).logits, WINDOW + 1
    tolerance = dict(rtol=0, atol=1e-4 if dtype == torch.float32 else 0.1)
    torch.testing.assert_close(logits[:, :inside], expected[:, :inside], **tolerance)
    assert (logits[:, inside:] - expected[:, inside:]).abs().max() > 0.2


def test_a_block_whose_own_window_is_no_wider_stays_as_it_was():
    slide(model := tiny("mistral"), 12)
    close(model(ROWS).logits, tiny("mistral")(ROWS).logits)
    logits = converted(base=tiny("gemma3_text"), window=16)(ROWS).logits
    close(logits[:, :17], tiny("gemma3_text")(ROWS).logits[:, :17])


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in FAMILIES]
    + [("llama", dict(key_size=40)), ("llama", dict(depth=2, momentum=True, chunk_size=4))]
    + [pytest.param("llama", dict(rule=r, chunk_size=4), marks=pytest.mark.slow) for r in RULES[1:]],
)
def test_pieces_equal_one_pass_and_every_parameter_learns(family, options):
    model, cache, logits = converted(family, **options), None, []
    whole = model(ROWS, labels=ROWS, use_cache=False)
    whole.loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    with torch.no_grad():
        for piece in ROWS.split([5, 1, 1, 1, 1, 8, 1, 1, 1, 6], 1):
            output = model(piece, cache=cache, use_cache=True)
            cache = output.cache
            logits.append(output.logits)
        close(torch.cat(logits, 1), whole.logits)
        with fw.writes_disabled(model):
            assert not torch.allclose(model(ROWS).logits, whole.logits, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "decay", "dtype"),
    [
        ("llama", True, torch.float32),
        ("gemma3_text", False, torch.float32),
        ("llama", True, torch.float16),
        ("llama", True, torch.bfloat16),
    ],
)
def test_the_fused_decoding_step_equals_one_pass(family, decay, dtype, monkeypatch):
    base = tiny(family, num_attention_heads=4, num_key_value_heads=2, head_dim=32).to(dtype)
    model, calls = converted(base=base, window=10, key_size=48, decay=decay), []
    for name in ("run_attention", "run_memory"):
        real = getattr(kernels("heads"), name)
        monkeypatch.setattr(kernels("heads"), name, lambda *x, f=real: calls.append(f.__name__) or f(*x))
    mask = torch.arange(26) >= torch.tensor([[0], [2]])
    expected = model(ROWS, attention_mask=mask).logits
    with torch.no_grad():
        cache = model(ROWS[:, :3], attention_mask=mask[:, :3]).cache
        steps = [model(ROWS[:, t, None], attention_mask=mask[:, : t + 1], cache=cache) for t in range(3, 26)]
    tolerance = dict(rtol=0, atol={torch.float32: 1e-4, torch.float16: 0.02}.get(dtype, 0.16))
    torch.testing.assert_close(torch.cat([x.logits for x in steps], 1), expected[:, 3:], **tolerance)
    assert (calls.count("run_attention"), calls.count("run_memory")) == (3 * 23, 2 * 12)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_with_padding_equals_each_row_alone(family, beams, monkeypatch):
    monkeypatch.setattr(attention, "_PROMPT_PIECE", 4)
    model = converted(family)
    options = dict(max_new_tokens=7, min_new_tokens=7, num_beams=beams, pad_token_id=256)
    ids, mask = ROWS[:, :14].clone(), torch.ones(2, 14, dtype=torch.long)
    ids[1, :9], mask[1, :9] = 256, 0
    together = model.generate(ids, attention_mask=mask, **options)[:, 14:]
    for row, prompt in enumerate((ids[:1], ids[1:, 9:])):
        assert torch.equal(model.generate(prompt, use_cache=False, **options)[0, -7:], together[row])


@pytest.mark.parametrize("source", ["attention", "block"])
@torch.no_grad()
def test_a_cache_goes_on_in_a_copy_of_its_model_and_not_with_other_weights(source):
    model = converted(source=source)
    cache, twin = model(ROWS[:, :10]).cache, copy.deepcopy(model)
    close(twin(ROWS[:, 10:], cache=copy.deepcopy(cache)).logits, model(ROWS).logits[:, 10:])
    perturb(twin)
    with pytest.raises(ValueError, match="other weights"):
        twin(ROWS[:, 10:], cache=cache)


@pytest.mark.parametrize("window", [WINDOW - 2, WINDOW + 2])
@torch.no_grad()
def test_a_cache_with_another_window_is_refused(window):
    cache = converted()(ROWS[:, :25]).cache
    with pytest.raises(ValueError, match="another window"):
        converted(window=window)(ROWS[:, 25:], cache=cache)


@torch.no_grad()
def test_packed_documents_are_as_each_alone():
    model = converted()
    alone = torch.cat([model(document).logits for document in ROWS[:1].split([11, 1, 14], 1)], 1)
    close(model(ROWS[:1], cu_seqlens=BOUNDS).logits, alone)
    cache = model(ROWS[:1, :15], position_ids=POSITIONS[:, :15]).cache
    close(model(ROWS[:1, 15:], cache=cache).logits, alone[:, 15:])


@torch.no_grad()
def test_a_long_prompt_goes_in_pieces_into_a_cache_of_fixed_size(monkeypatch):
    monkeypatch.setattr(attention, "_PROMPT_PIECE", 32)
    model, ids, widths = converted(), torch.tensor([IDS * 3]), []  # Past the model's 128 positions.
    expected, short = model(ids, use_cache=False).logits[:, -3:], model(ids[:, :20]).cache
    model.model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    output = model(ids, logits_to_keep=3)
    close(output.logits, expected)
    assert sum(widths) == output.cache.get_seq_length() == ids.shape[1] and max(widths) < 32 + 3
    windows, memories = 3 * (WINDOW + 1) * 2 * 2 * 16, 2 * 4 * 16 * 16
    assert cache_bytes(output.cache) == cache_bytes(short) < 4 * (windows + memories) + 100


@torch.no_grad()
def test_only_writes_carry_a_token_beyond_the_reach_of_the_windows():
    model, ids = converted(), torch.tensor([IDS[:40]] * 2)
    ids[1, 1] += 1
    assert model(ids).logits[:, -1].diff(dim=0).abs().max() > 1e-4
    with fw.writes_disabled(model):
        torch.testing.assert_close(*model(ids).logits[:, -1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_save_pretrained_and_save_memory_round_trip(tmp_path, family):
    model = converted(base=tiny(family))
    expected = model(ROWS).logits
    model.save_pretrained(tmp_path / "whole")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert type(loaded) is type(model) and torch.equal(loaded(ROWS).logits, expected)
    assert all(p.requires_grad == ("memory_branch" in name) for name, p in loaded.named_parameters())
    fw.save_memory(loaded, tmp_path / "memory")
    assert torch.equal(fw.load_memory(tiny(family), tmp_path / "memory")(ROWS).logits, expected)

    loaded.save_pretrained(tmp_path / "again")
    half = AutoModelForCausalLM.from_pretrained(tmp_path / "again", dtype=torch.bfloat16)
    assert half.dtype == torch.bfloat16
    assert {p.dtype for p in half.parameters() if p.requires_grad} == {torch.float32}


@pytest.mark.slow
def test_a_program_without_our_import_gets_the_memory_or_an_error(tmp_path):
    (model := converted()).save_pretrained(tmp_path)
    script = f"""
import torch, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
try:
    load({str(tmp_path)!r}, trust_remote_code=False)
except ValueError:
    model = load({str(tmp_path)!r}, trust_remote_code=True)
    print(model(torch.tensor({ROWS.tolist()})).logits[0, -1].tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    close(torch.tensor(json.loads(result.stdout)), model(ROWS).logits[0, -1])


def test_copies_pickles_offloading_and_a_pipeline(tmp_path):
    model = converted(base=tiny())
    expected = model.generate(ROWS, max_new_tokens=4)
    fw.save_memory(model, tmp_path / "memory")
    on_disk = fw.load_memory(offloaded(tmp_path / "base"), tmp_path / "memory")
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), on_disk
    text = pipeline("text-generation", model, tokenizer=TOKENIZER)(
        "The whale saw", max_new_tokens=4, do_sample=False
    )
    ids = model.generate(**TOKENIZER("The whale saw", return_tensors="pt"), max_new_tokens=4)
    assert text[0]["generated_text"] == TOKENIZER.decode(ids[0], skip_special_tokens=True)
    perturb(model)
    assert all(torch.equal(other.generate(ROWS, max_new_tokens=4), expected) for other in others)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    plain = converted().train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        model(ROWS, labels=ROWS).loss.backward()
    torch.testing.assert_close(
        *([p.grad for p in m.parameters() if p.requires_grad] for m in (plain, checkpointed))
    )


@pytest.mark.parametrize("with_peft", [False, True])
def test_trainer_trains_the_memory_even_on_texts_that_fit_the_window(tmp_path, with_peft):
    model = converted()
    if with_peft:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    before = {name: p.clone() for name, p in model.named_parameters()}
    rows = [{"input_ids": ids, "labels": ids} for ids in (*ROWS, ROWS[0, :4])]
    arguments = TrainingArguments(
        tmp_path, num_train_epochs=2, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=rows).train()
    assert all(torch.equal(p, before[name]) != p.requires_grad for name, p in model.named_parameters())
    assert any("memory_branch" in name and p.requires_grad for name, p in model.named_parameters())
    if not with_peft:
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
        close(saved(ROWS).logits, model.eval()(ROWS).logits)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@torch.no_grad()
def test_a_rotation_that_depends_on_the_length_stays_that_of_a_short_text(kind):
    rope = dict(rope_type=kind, rope_theta=100.0, factor=4.0)
    if kind == "longrope":
        rope |= dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=24)
    base = tiny(rope_parameters=rope, max_position_embeddings=24 if kind == "dynamic" else 96)
    expected, model = base(ROWS[:, :20]).logits, converted(base=base, window=20)
    close(model(ROWS).logits[:, :20], expected)


def test_a_base_in_half_precision_takes_its_memory_which_stays_in_float32(tmp_path):
    fw.save_memory(model := converted(base=tiny()), tmp_path)
    half = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base"), dtype=torch.bfloat16)
    own = (
        [p for p in each.parameters() if p.requires_grad]
        for each in (fw.load_memory(half, tmp_path), model.bfloat16())
    )
    torch.testing.assert_close(*own, rtol=0, atol=0)
    changed = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    changed.model.norm.weight.data += 1
    with pytest.raises(ValueError, match="another base model"):
        fw.load_memory(changed, tmp_path)


@torch.no_grad()
def test_a_changed_base_with_slots_saves_whole_and_the_command_takes_it(tmp_path):
    model = converted(base=tiny(), slots=64, tokenizer=TOKENIZER)
    model(ROWS)
    model.resize_token_embeddings(270)
    perturb(model.model.layers[0].mlp, 0.3)
    model.save_pretrained(tmp_path)
    ids = ROWS.where(torch.arange(26) != 9, 265)
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    assert main(["generate", str(tmp_path), "The whale", "--tokens", "2"]) == 0

    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "lora")
    assert (tmp_path / "lora" / "adapter_config.json").exists()


def test_the_default_source_follows_the_model_and_the_settings_named():
    def source(model, **options):
        return fw.attach_memory(model, **options)._memory_settings["source"]

    assert [source(tiny(family)) for family in FAMILIES] == ["attention"] * 4
    assert source(tiny("gpt2")) == source(tiny("qwen3_5_text")) == source(tiny(), dim=16) == "block"
    assert source(tiny("cohere")) == "block"  # It rotates neighbouring channels.
    for family, options, phrase in [
        ("gpt2", dict(source="attention"), "cannot slide"),
        ("llama", dict(source="attention", dim=8), "no use for dim"),
        ("llama", dict(source="block", key_size=8), "no use for key_size"),
        ("llama", dict(depth=2, key_size=8), "only a linear memory"),
        ("llama", dict(rule="hebb"), "rule is .hebb.; give one of"),
        ("llama", dict(key_size=0), "key_size is 0"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            fw.attach_memory(model := tiny(family), **options)
        assert torch.equal(model(ROWS).logits, tiny(family)(ROWS).logits)
