"""`LeastSquaresMemory`, held to its objective, which the reference minimises over all the pairs at once."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastweights as fw
from fastweights.layers import LeastSquaresMemory, least_squares

KEY_SIZE = 6


@pytest.fixture(autouse=True, scope="module")
def small_limits():
    """So that a few pairs cross each of them."""
    with pytest.MonkeyPatch.context() as patch:
        for name, limit in dict(_MOST_WAITING=12, _BLOCK=16, _BATCH=20).items():
            patch.setattr(least_squares, name, limit)
        yield


def make(value_size=1, **options):
    return LeastSquaresMemory(KEY_SIZE, value_size, **{"features": 32} | options)


def draw(count, seed=0, classes=4):
    generator = torch.Generator().manual_seed(seed)
    keys = F.normalize(torch.randn(count, KEY_SIZE, generator=generator, dtype=torch.float64))
    return keys, torch.randint(classes, (count,), generator=generator)


QUERIES = draw(25, seed=99)[0]


def reference(memory, keys, values, weights=1.0):
    """The reads of W = argmin Σ c ‖φW − v‖² + λ‖W‖², as one overdetermined system."""
    features, root = memory.feature_map(keys), torch.as_tensor(weights).double().sqrt().view(-1, 1)
    eye = torch.eye(features.shape[1], dtype=torch.float64)
    left = torch.cat([root * features, memory.ridge**0.5 * eye])
    right = torch.cat([root * values, eye.new_zeros(len(eye), values.shape[1])])
    return memory.feature_map(QUERIES) @ torch.linalg.lstsq(left, right, driver="gelsd").solution


def close(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=1e-9)


def test_reversed_and_read_only_arrays_are_taken():
    memory, (keys, labels), weights = make(), draw(9), torch.linspace(1, 2, 9).double()
    k, v, c, queries = (x.numpy()[::-1] for x in (keys, labels, weights, QUERIES))
    k.flags.writeable = False
    expected = reference(memory, keys, F.one_hot(labels), weights)
    close(memory.read(queries, memory.write(k, v, weights=c)).flip(0), expected)


STEPS = st.tuples(
    st.sampled_from(["write", "write", "erase", "merge", "decay"]),
    st.sampled_from([0, 1, 1, 1, 3, 12, 13, 45]),
    st.booleans(),
)


@given(st.lists(STEPS, max_size=12), st.sampled_from([0, 32]))
@settings(max_examples=60)
def test_any_history_gives_the_minimiser_and_changes_no_earlier_state(steps, features):
    memory, (keys, labels), weights = make(features=features), draw(2), torch.ones(2).double()
    state, kept = memory.write(keys, labels), []
    for seed, (action, count, reads) in enumerate(steps, 1):
        if action == "decay":
            state, weights = memory.decay(0.7, state), 0.7 * weights
        elif action == "erase":
            gone = torch.randperm(len(keys), generator=torch.Generator().manual_seed(seed))[:count]
            state = memory.erase(keys[gone], labels[gone], state, weights=weights[gone])
            weights = weights.index_fill(0, gone, 0)
        else:
            k, v = draw(count, seed, classes=4 + seed)
            c = 2 * k[:, 0].abs()
            after = memory.write(k, v, state if action == "write" else None, weights=c)
            state = after if action == "write" else memory.merge(state, after)
            keys, labels, weights = torch.cat([keys, k]), torch.cat([labels, v]), torch.cat([weights, c])
        kept.append((state, reference(memory, keys, F.one_hot(labels), weights)))
        if reads:  # From here on, a few pairs correct this solution.
            close(memory.read(QUERIES, state), kept[-1][1])
    for state, expected in kept:
        close(memory.read(QUERIES, state), expected)
        close(memory.read(QUERIES, state.detach()), expected)


def test_one_pair_corrects_the_solution_and_copies_no_sum(monkeypatch):
    memory, (keys, labels) = make(), draw(30)
    first = state = memory.write(keys[:20], labels[:20])
    memory.read(QUERIES, state)
    monkeypatch.delattr(least_squares.Solution, "of")
    for key, label in zip(keys[20:].numpy(), labels[20:].tolist(), strict=True):
        state = memory.write(key, label, state)
    close(memory.read(QUERIES, state), reference(memory, keys, F.one_hot(labels)))
    assert state._gram is first._gram


def test_a_thousand_writes_and_erasures_leave_no_drift_and_do_not_grow_the_state():
    memory, (keys, labels) = make(), draw(520)
    state = memory.write(keys[:20], labels[:20])
    for old in range(500):
        state = memory.erase(keys[old], labels[old], memory.write(keys[old + 20], labels[old + 20], state))
        assert len(state._waiting) <= 12 and len(state._solution(memory.ridge).gains) <= 12
    close(memory.read(QUERIES, state), reference(memory, keys[500:], F.one_hot(labels[500:])))


def test_an_erased_class_is_as_if_never_seen_in_float32_and_under_autocast():
    memory, (keys, labels) = make(4), draw(200)
    keys, gone = keys.float(), labels == 2
    with torch.autocast("cpu"):
        erased = memory.erase(keys[gone].flip(0), labels[gone], memory.write(keys, labels))
        scores = memory.read(QUERIES, erased)
    close(scores, memory.read(QUERIES, memory.write(keys[~gone], labels[~gone])))
    assert scores[:, 2].abs().max() < 1e-9 < scores[:, 1].abs().min()


def test_values_of_any_shape_and_another_ridge_on_the_same_state():
    memory, keys, values = make(3), draw(30)[0], draw(30, seed=1)[0][:, :3]
    state = memory.write(keys.view(5, 6, -1), values.view(5, 6, 3))
    for reader in (memory, make(3, ridge=5.0), memory):
        close(reader(QUERIES.view(5, 5, -1), state), reference(reader, keys, values).view(5, 5, 3))
    assert memory.read(QUERIES[0].bfloat16(), state).dtype == torch.float32
    assert memory.read(QUERIES[:0], state).shape == (0, 3)
    assert torch.equal(memory.read(QUERIES[0], None), torch.zeros(3).double())


def test_the_features_stand_for_a_gaussian_kernel_and_so_learn_what_no_matrix_can():
    features = make(features=20_000, width=0.8).feature_map(QUERIES)[:, KEY_SIZE:]
    kernel = (-torch.cdist(QUERIES, QUERIES).square() / (2 * 0.8**2)).exp()
    torch.testing.assert_close(features @ features.T, kernel, rtol=0, atol=0.03)

    corners, parity = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]]), [0, 1, 1, 0]
    for features, learns in [(0, False), (64, True)]:
        memory = LeastSquaresMemory(2, features=features)
        assert (memory.read(corners, memory.write(corners, parity)).argmax(1).tolist() == parity) == learns


def test_gradients_reach_the_queries_alone_whatever_the_mode_of_the_writes():
    memory, (keys, labels) = make(), draw(20)
    with torch.inference_mode():
        state = memory.write(keys * 1, labels)
        memory.read(QUERIES, state)
        state = memory.write(keys[0] * 1, 1, state)
    assert torch.autograd.gradcheck(lambda q: memory.read(q, state), QUERIES[:2].clone().requires_grad_())
    assert not memory.read(QUERIES, memory.write(keys.requires_grad_(), labels, state)).requires_grad


def test_a_caller_may_reuse_its_tensors_and_convert_the_module():
    memory, keys, values = make(KEY_SIZE, features=0), draw(5)[0], draw(5, seed=1)[0]
    expected, state = reference(memory, keys, values), memory.write(keys, values)
    keys.zero_(), values.zero_()
    close(memory.bfloat16().read(QUERIES, state), expected)


def test_writes_disabled_stops_writes_and_decay():
    memory, (keys, labels) = make(), draw(10)
    state = memory.write(keys, labels)
    with fw.writes_disabled(memory):
        later = memory.decay(0.5, memory.write(keys, labels, state))
    close(memory.read(QUERIES, later), memory.read(QUERIES, state))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, k, v, s: m.write(k[:, :5], v, s), r"keys must be \[..., 6\]"),
        (lambda m, k, v, s: m.read(k[:, :5], s), r"queries must be \[..., 6\]"),
        (lambda m, k, v, s: m.write(k, v[:2], s), "integer labels"),
        (lambda m, k, v, s: m.write(k, v.float(), s), "integer labels"),
        (lambda m, k, v, s: m.write(k, ["a", "b", "c"], s), "labels must be numbers"),
        (lambda m, k, v, s: m.write(k, v - 100, s), "labels must be from 0"),
        (lambda m, k, v, s: m.write(k, v + 10**9, s), "labels must be from 0"),
        (lambda m, k, v, s: m.write(k / 0, v, s), "finite"),
        (lambda m, k, v, s: m.write(k, k[:, :1] * torch.nan, s), "finite"),
        (lambda m, k, v, s: m.write(k, v, s, weights=-1), "at least 0"),
        (lambda m, k, v, s: m.write(k, v, s, weights=[1, 2]), "weights must be a number or"),
        (lambda m, k, v, s: m.erase(-k[0], v[0], s), "more was erased"),
        (lambda m, k, v, s: m.erase(*draw(30, seed=5), s), "more was erased"),
        (lambda m, k, v, s: m.erase(k, v, m.erase(k, v, s)), "more was erased"),
        (lambda m, k, v, s: m.erase(k, v, m.decay(0.5, s)), "more was erased"),
        (lambda m, k, v, s: m.decay(1.5, s), "retention"),
        (lambda m, k, v, s: m.merge(s, make(seed=1).write(k, v)), "another model"),
        (lambda m, k, v, s: m.merge(s, s._map(torch.neg)), "other random features"),
        (lambda m, k, v, s: m.read(k, s.to(torch.float32)), "float64"),
        (lambda m, k, v, s: s.select([0]), "no rows"),
        (lambda m, k, v, s: make(features=33), "even"),
        (lambda m, k, v, s: make(ridge=0), "above 0"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(call, message):
    memory, (keys, labels) = make(), draw(3)
    state = memory.write(keys, labels)
    before = memory.read(QUERIES, state)
    with pytest.raises(ValueError, match=message):
        call(memory, keys, labels, state)
    close(memory.read(QUERIES, state), before)
