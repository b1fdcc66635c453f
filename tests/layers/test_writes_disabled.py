"""`writes_disabled` freezes exactly what it is given, or refuses it."""

import pytest
import torch
from helpers import make_model, perturb

import fastweights as fw


def moved(before, after):
    return [not torch.equal(a.weights[0], b.weights[0]) for a, b in zip(before, after, strict=True)]


@pytest.mark.parametrize("backend", ["chunked", "reference"])
@pytest.mark.parametrize("form", ["sequential", "nested"])
@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("piece", [1, 16])
@torch.no_grad()
def test_one_level_of_a_continuum_freezes_alone(backend, form, frozen, piece):
    layer, x = fw.layers.ContinuumMemory(8, periods=[4, 8], form=form, backend=backend), torch.randn(2, 19, 8)
    before = state = layer(x[:, :3])[1]
    with fw.writes_disabled(layer.levels[frozen]):
        with fw.writes_disabled(layer):  # Leaving this must not thaw the level.
            assert not layer.memory_levels()
        for tokens in x[:, 3:].split(piece, 1):
            state = layer(tokens, state)[1]
    assert moved(before.levels, state.levels) == [frozen != 0, frozen != 1]
    assert moved(state.levels, layer(x, state)[1].levels) == [True, True]


@torch.no_grad()
def test_freezing_hopes_memory_leaves_its_continuum_learning():
    model, ids = make_model(variant="hope", num_hidden_layers=1), torch.randint(32, (1, 17))

    def memories(cache):
        ((memory, continuum),) = cache._content.blocks
        return memory.memory, *continuum.levels

    before = model(ids[:, :1]).cache
    with fw.writes_disabled(model.layers[0].mixer):
        after = model(ids[:, 1:], cache=before).cache
    assert moved(memories(before), memories(after)) == [False, True, True, True]


@torch.no_grad()
def test_a_frozen_error_memory_keeps_its_unfinished_step_for_later():
    layer, x = perturb(fw.layers.ErrorMemory(8, 16, chunk_size=4)), torch.randn(2, 6, 8)
    inputs = dict(embeddings=x, table=torch.randn(5, 8))
    before = layer(x, **inputs)[1]
    with fw.writes_disabled(layer):
        after = layer(x, before, reset=torch.arange(12).view(2, 6) == 8, **inputs)[1].memory
    assert torch.equal(after.weights[0], before.memory.weights[0]) and not after.step[1].any()
    assert torch.equal(after.step[0], before.memory.step[0]) and after.step[0].any()


@pytest.mark.parametrize("part", ["memory.gates", "memory.initial_weights", "attention"])
def test_a_part_that_has_no_switch_is_refused(part):
    module = make_model().layers[0].mixer.get_submodule(part)
    with pytest.raises(ValueError, match="holds no memory"), fw.writes_disabled(module):
        pass
