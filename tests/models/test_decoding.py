"""A decoded token's paths, the CPU kernels and a compiled step, against reading all tokens at once."""

from collections import Counter
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import HOPES, VARIANTS, make_model, perturb, state_tensors
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from transformers import CompileConfig

from fastweights.layers import WindowAttention, functional
from fastweights.layers.decoding.rows import swiglu
from fastweights.layers.norm import RMSNorm
from fastweights.ops.cpu import attention, continuum, rows, step

# Heads of 16 fill the kernels' vectors. The feed-forward width leaves a remainder.
SIZES = dict(hidden_size=32, intermediate_size=42, num_hidden_layers=1)
CASES = {
    **{variant: dict(variant=variant) for variant in VARIANTS},
    **{variant: dict(variant=variant, continuum_periods=[4]) for variant in HOPES},
    "hope-rate-2": dict(variant="hope", continuum_periods=[4], memory_rate=2),
    "mac-linear": dict(variant="mac", memory_depth=1, persistent_tokens=0),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def launches(monkeypatch):
    """How often each kernel of a decoded token has run."""
    counts = Counter()

    def counted(name, function):
        def spy(*arguments):
            counts[name] += 1
            function(*arguments)

        return spy

    for name in ("project", "rms_norm", "swiglu"):
        monkeypatch.setattr(rows, name, counted(name, getattr(rows, name)))
    for kernel in (
        attention.attend,
        continuum.read_levels,
        step.step,
        step.self_modifying_step,
        step.convolve,
        step.recall,
    ):
        monkeypatch.setattr(kernel, "run", counted(kernel.__name__, kernel.run))
    return counts


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def model_for(case):
    return make_model(**SIZES, **CASES[case]).double()


def decode(model, ids, prompt=3):
    """The logits after the prompt, a token at a time."""
    cache, logits = model(ids[:, :prompt]).cache, []
    for token in ids[:, prompt:].split(1, 1):
        output = model(token, cache=cache)
        cache, logits = output.cache, [*logits, output.logits]
    return torch.cat(logits, 1)


@pytest.mark.parametrize("case", CASES)
def test_token_by_token_equals_all_at_once(case, launches):
    model, ids = model_for(case), torch.randint(32, (2, 24))
    mask, starts = torch.ones_like(ids), torch.zeros_like(ids)
    mask[0, :2] = mask[1, 9] = 0  # The rows' segments and chunks then end at different times.
    starts[0, 14] = 1
    whole = model(ids, mask, position_ids=1 - starts)
    cache, logits = model(ids[:, :3], mask[:, :3]).cache, []
    for t in range(3, 24):
        before = deepcopy(state_tensors(cache._content))
        output = model(ids[:, t, None], mask[:, t, None], cache, position_ids=1 - starts[:, t, None])
        torch.testing.assert_close(state_tensors(cache._content), before, rtol=0, atol=0)
        cache, logits = output.cache, [*logits, output.logits]
    real = mask[:, 3:].bool()
    close(torch.cat(logits, 1)[real], whole.logits[:, 3:][real])
    close(*(model(ids[:, :5], cache=each).logits for each in (cache, whole.cache)))
    assert launches["project"] and bool(launches["attend"]) == (model.config.variant not in ("lmm", "hope"))
    assert bool(launches["recall"]) == bool(launches["convolve"]) == case.startswith("mac")
    assert bool(launches["self_modifying_step"]) == (model.config.variant == "hope")
    assert bool(launches["read_levels"]) == (model.config.variant in HOPES)


@pytest.mark.parametrize("case", ["mac", "mag", "full"])
def test_beams_on_padded_rows_equal_those_without_a_cache(case, launches):
    model, ids = model_for(case), torch.randint(32, (2, 6))
    mask = (torch.arange(6) >= torch.tensor([[0], [4]])).long()
    options = dict(attention_mask=mask, max_new_tokens=7, num_beams=2, return_dict_in_generate=True)
    cached, uncached = (
        model.generate(ids, use_cache=use, output_logits=True, **options) for use in (True, False)
    )
    assert launches["attend"] and torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits)


@pytest.mark.parametrize(
    ("size", "window", "persistent", "with_context"),
    [(16, 1, 0, False), (48, 21, 19, False), (64, 21, 2, True), (48, None, 19, True), (16, None, 0, False)],
)
def test_the_attention_kernel_equals_torch(size, window, persistent, with_context, launches, monkeypatch):
    def in_shares(count, work, *arguments):
        """As threads would take it: one share ends inside a row, and the next spans two."""
        for share in ((4, count), (0, 1), (1, 4)):
            attention.attend(*share, *arguments)
        launches["shared"] += 1

    monkeypatch.setattr(attention.attend, "run", in_shares)
    layer = perturb(WindowAttention(3 * size, 3, window)).double()
    x, context = torch.randn(2, 2, 40, 3 * size, dtype=torch.float64)
    prefix = torch.randn(persistent, 3 * size, dtype=torch.float64)

    def read(span, state=None, mask=None):
        return layer(
            x[:, span], state, mask, prefix=prefix, context=context[:, span] if with_context else None
        )

    mask = torch.arange(40) >= torch.tensor([[0], [5]])
    y, state = read(slice(5), mask=mask[:, :5])
    for t in range(5, 40):
        step, state = read(slice(t, t + 1), state)
        y = torch.cat([y, step], 1)
    expected, end = read(slice(None), mask=mask)
    close((y, state_tensors(state)), (expected, state_tensors(end)))
    assert launches["shared"] == 35


@pytest.mark.parametrize("window", [40, None])
def test_the_attention_kernel_in_float32_takes_large_scores_and_late_positions(window, launches):
    layer, x = perturb(WindowAttention(32, 2, window)), 6 * torch.randn(1, 700, 32)
    y = layer(x[:, -1:], layer(x[:, :-1])[1])[0]
    torch.testing.assert_close(y, layer(x)[0][:, -1:], rtol=1e-3, atol=1e-3)
    assert launches["attend"] == 1


def test_a_state_that_does_not_fit_the_attention_kernel_is_refused():
    layer, x = WindowAttention(32, 2, 4), torch.randn(1, 1, 32)
    with pytest.raises(ValueError, match="pass a context to every call of a stream, or to none"):
        layer(x, layer(x)[1], context=x)


@pytest.mark.parametrize("width", [3, 16, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_small_kernels_equal_torch_at_any_width(width, dtype, launches):
    linear, norm = nn.Linear(width, width + 2, dtype=dtype), perturb(RMSNorm(width)).to(dtype)
    x, z = torch.randn(2, 2, 1, width, dtype=dtype)
    z[0, 0, :2] = torch.tensor([-1e4, 1e4])
    for found, expected in [
        (functional.project(linear, x, "auto"), linear(x)),
        (functional.normed(norm, x, "auto"), norm(x)),
        (torch.from_numpy(swiglu(torch.cat([z, x], -1).numpy())), F.silu(z) * x),
    ]:
        torch.testing.assert_close(found, expected)
    assert launches == dict(project=1, rms_norm=1, swiglu=1)


class Adapted(nn.Module):
    """Like PEFT's wrappers: it shows its base's weight, and computes something else."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) * 0.9


def _hook(parent, name, part):
    part.register_forward_hook(lambda _, __, y: y * 0.9)


def _pre_hook(parent, name, part):
    part.register_forward_pre_hook(lambda _, inputs: inputs[0] + 0.1)


def _wrap(parent, name, part):
    setattr(parent, name, Adapted(part))


def _replace_forward(parent, name, part):
    forward = part.forward
    part.forward = lambda x: forward(x) * 0.9


def _transpose_storage(parent, name, part):
    part.weight = nn.Parameter(0.9 * part.weight.t().contiguous().t())


@pytest.mark.parametrize("change", [_hook, _pre_hook, _wrap, _replace_forward, _transpose_storage])
@pytest.mark.parametrize("case", ["mac", "mag", "mal"])
def test_what_is_done_to_a_projection_or_a_norm_applies_to_a_decoded_token(case, change, launches):
    model, ids = model_for(case), torch.randint(32, (1, 7))
    unchanged = decode(model, ids)
    for path, part in list(model.named_modules()):
        parent, _, name = path.rpartition(".")
        if type(part) is nn.Linear or (type(part) is RMSNorm and not parent.endswith("memory")):
            change(model.get_submodule(parent), name, part)
    logits = decode(model, ids)
    close(logits, model(ids).logits[:, 3:])
    assert launches["attend"] == 8 and not torch.allclose(logits, unchanged)


@pytest.mark.parametrize("case", ["lmm", "hope"])
def test_a_projection_that_a_hook_cuts_short_is_refused(case):
    model, ids = model_for(case), torch.randint(32, (1, 4))
    cache = model(ids[:, :3]).cache
    memory = next(module for module in model.modules() if hasattr(module, "qkv"))
    memory.qkv.register_forward_hook(lambda _, __, y: y[..., :16])
    with pytest.raises(ValueError, match="the memory's projections must give"):
        model(ids[:, 3:], cache=cache)


def test_hooks_on_a_convolution_and_on_all_modules_see_a_decoded_token():
    model, ids, seen = model_for("mac"), torch.randint(32, (1, 4)), []
    mixer, cache = model.layers[0].mixer, model(ids[:, :3]).cache
    with mixer.query_convolution.register_forward_hook(lambda module, *_: seen.append(module)):
        model(ids[:, 3:], cache=cache)
    assert seen == [mixer.query_convolution]
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(ids[:, 3:], cache=cache)
    assert {mixer.gate, mixer.write_norm, mixer.attention.query, model.lm_head} <= set(seen)


def test_a_backend_without_kernels_autocast_and_gradients_each_take_torch(launches):
    model, ids = model_for("mac"), torch.randint(32, (1, 5))
    with torch.autocast("cpu", torch.bfloat16):
        assert decode(model_for("window").float(), ids).dtype == torch.bfloat16
    with torch.enable_grad():
        assert decode(model, ids).requires_grad
    model.memory_backend = "chunked"
    decode(model, ids)
    assert not launches


def test_a_long_prompt_in_slices_equals_one_call_and_a_hook_sees_it_whole():
    model, ids, seen = make_model(variant="window", intermediate_size=512), torch.randint(32, (3, 400)), []
    expected = model(ids).logits
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, expected)
        model.layers[0].up.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape))
        model(ids)
    assert seen == [(3, 400, 16)]


@pytest.fixture
def one_process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("case", ["mag", "mac", "hope"])
@torch.no_grad()
def test_fsdp_can_free_its_parameters_after_a_prompt_and_its_tokens(case, one_process_group):
    model, ids = model_for(case), torch.randint(32, (1, 5))
    expected = model(ids).logits[:, -1]
    mesh = distributed.init_device_mesh("cpu", (1,))
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    cache = None
    for piece in ids.split([3, 1, 1], 1):
        output = model(piece, cache=cache)
        cache = output.cache
    torch.testing.assert_close(output.logits[:, -1], expected)


@pytest.mark.parametrize("case", VARIANTS + HOPES)
@pytest.mark.slow
def test_generate_compiles_its_step_once(case):
    """Nine steps cross the ends of chunks, periods, a window and a segment."""
    torch.compiler.reset()
    model, ids, graphs = model_for(case), torch.randint(32, (1, 5)), []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph.forward

    options = dict(max_new_tokens=10, return_dict_in_generate=True, output_logits=True)
    config = CompileConfig(fullgraph=True, backend=backend, mode="default")
    compiled = model.generate(ids, compile_config=config, **options)
    torch.testing.assert_close(compiled.logits, model.generate(ids, **options).logits)
    # A history that grows compiles a second time, with its length as a symbol.
    assert len(graphs) == (2 if case in ("full", "attention") else 1)
