"""Each probe is solved here by a plain loop that reads only the ids, and never looks ahead."""

import re
from itertools import groupby

import numpy as np
import pytest

from fastweights.lab.samples import probes
from fastweights.lab.samples.probes import IGNORED, PROBES


def samples(probe, rows=40, training=False, seed=0, **settings):
    ids, targets = probe(np.random.default_rng(seed), rows, training, **settings)
    return list(zip(ids.tolist(), targets.tolist(), strict=True))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", [name for name in PROBES if name not in ("aa", "abab")])
def test_the_seed_alone_decides_the_samples(name, training):
    first, again, other = (samples(PROBES[name], 8, training, seed) for seed in (0, 0, 1))
    assert first == again != other and first.count(first[0]) < 8


@pytest.mark.parametrize(("pairs", "length", "vocab_size"), [(1, None, 4), (8, None, 18), (5, 61, 101)])
def test_mqar_asks_once_for_each_value(pairs, length, vocab_size):
    for ids, targets in samples(probes.mqar, pairs=pairs, length=length, vocab_size=vocab_size, noise=False):
        table = dict(zip(ids[: 2 * pairs : 2], ids[1 : 2 * pairs : 2], strict=True))
        assert len(set(table.values())) == pairs and len(ids) == (length or 4 * pairs)
        assert 0 < min(table) <= max(table) < vocab_size // 2 <= min(table.values())
        answers = [table.pop(token) if token else IGNORED for token in ids[2 * pairs :]]
        assert targets == [IGNORED] * 2 * pairs + answers and not table


def test_noise_fills_only_mqars_empty_places():
    quiet, noisy = (np.array(samples(probes.mqar, length=64, noise=noise)) for noise in (False, True))
    assert (noisy[quiet != 0] == quiet[quiet != 0]).all() and len(set(noisy[quiet == 0])) > 1000


@pytest.mark.parametrize("power", [0.01, 1.0])
def test_mqars_gaps_follow_the_power_law(power):
    _, targets = probes.mqar(
        np.random.default_rng(0), 8000, False, pairs=1, length=12, vocab_size=4, power=power
    )
    weights = np.arange(1, 6) ** (power - 1)
    assert (targets != IGNORED).mean(0)[2::2] == pytest.approx(weights / weights.sum(), abs=0.02)


@pytest.mark.parametrize(("length", "vocab_size"), [(4, 16), (128, 16), (30, 129)])
def test_recall_scores_every_repeated_key(length, vocab_size):
    for ids, targets in samples(probes.recall, length=length, vocab_size=vocab_size):
        table, answers = {}, []
        for place, token in enumerate(ids):
            assert (token >= vocab_size // 2) == place % 2
            answers.append(table.get(token, IGNORED))
            if place % 2:
                assert table.setdefault(ids[place - 1], token) == token
        assert answers == targets and targets[-1] != IGNORED and len(ids) == length - 1


@pytest.mark.parametrize(("length", "vocab_size", "key_size"), [(128, 16, 3), (18, 7, 3), (40, 12, 1)])
def test_fuzzy_recall_scores_every_token_of_a_repeated_value(length, vocab_size, key_size):
    padding, sizes = vocab_size - 1, set()
    for ids, targets in samples(probes.fuzzy_recall, length=length, vocab_size=vocab_size, key_size=key_size):
        table, answers, key, value = {}, [IGNORED] * ids.count(padding), (), ()
        for token in ids[len(answers) :]:
            if token >= padding // 2:
                value += (token,)
            elif value:
                assert table.setdefault(key, value) == value and len(set(key)) == len(key) == key_size
                key, value = (token,), ()
            else:
                key += (token,)
            answers.append([*table.get(key, ()), *[IGNORED] * 4][len(value)])
        assert answers == targets and targets[-1] != IGNORED and len(ids) == length - 1
        sizes |= set(map(len, table.values()))
    assert sizes == {1, 2, 3}


def test_fuzzy_recall_trains_on_keys_of_every_size():
    ids, _ = samples(probes.fuzzy_recall, training=True)[0]
    assert {len(list(run)) for is_key, run in groupby(ids, lambda token: token < 7) if is_key} == {1, 2, 3}


@pytest.mark.parametrize("probe", [probes.recall, probes.fuzzy_recall])
def test_recall_trains_on_every_next_token(probe):
    for ids, targets in samples(probe, training=True):
        assert targets[:-1] == ids[1:]


@pytest.mark.parametrize(("length", "tokens"), [(256, 16), (8, 3)])
def test_selective_copy_asks_for_the_tokens_in_order(length, tokens):
    layouts = set()
    for ids, targets in samples(probes.selective_copy, length=length, tokens=tokens):
        seen = [token for token in ids[: ids.index(15)] if token != 14]
        assert targets == [IGNORED] * (length - tokens) + seen and ids[-tokens - 1 :] == [15] + [14] * tokens
        layouts.add(tuple(token == 14 for token in ids))
    assert len(layouts) > 2


def test_memorization_is_solved_by_a_table_from_training_alone():
    table = {}
    for ids, targets in samples(probes.memorization, 200, training=True, seed=1):
        table |= dict(zip(ids[::2], targets[1::2], strict=True))
    assert len(set(table.values())) == len(table) == 127 and table.keys().isdisjoint(table.values())
    for ids, targets in samples(probes.memorization):
        assert targets == [table[ids[n - 1]] if token == 255 else IGNORED for n, token in enumerate(ids)]


def test_parity_trains_on_every_place_and_scores_the_last():
    for ids, targets in samples(PROBES["parity"], training=True):
        assert targets == [ids[: place + 1].count(1) % 2 for place in range(64)]
    for ids, targets in samples(PROBES["parity"]):
        assert targets == [IGNORED] * 63 + [ids.count(1) % 2]


def next_in_runs(runs, text):
    """For aⁿbⁿ and the like: the run of the next symbol, `runs` at the end, and 0 while n is not known."""
    n = text.count("a")
    word = "".join(symbol * n for symbol in "abc"[:runs])
    assert word.startswith(text)
    return 0 if len(text) == n else len(text) // n


def open_kinds(text):
    depths = [text.count(opening) - text.count(closing) for opening, closing in ("ac", "bd")]
    assert min(depths) >= 0
    return (depths[0] > 0) + 2 * (depths[1] > 0)


LANGUAGES = {
    "parity": lambda text: text.count("b") % 2,
    "aa": lambda text: bool(re.fullmatch("(aa)*", text)),
    "abab": lambda text: bool(re.fullmatch("(abab)*", text)),
    "anbn": lambda text: next_in_runs(2, text),
    "anbncn": lambda text: next_in_runs(3, text),
    "shuffle-2": open_kinds,
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", LANGUAGES)
def test_a_language_is_scored_past_the_length_that_it_trains_on(name, training):
    places = set()
    for ids, targets in samples(PROBES[name], training=training, length=12, scored_length=24):
        text, asked = "".join("abcd"[i] for i in ids), [t for t, x in enumerate(targets) if x != IGNORED]
        assert len(ids) == (12 if training else 24)
        assert [targets[t] for t in asked] == [LANGUAGES[name](text[: t + 1]) for t in asked]
        assert training or not asked or asked[-1] >= 12
        places |= set(asked)
    assert places == set(range(12)) if training else 23 in places


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mqar", {"pairs": 8, "length": 31}),
        ("mqar", {"pairs": 8, "vocab_size": 17}),
        ("mqar", {"power": "flat"}),
        ("mqar", {"noise": "no"}),
        ("recall", {"length": 9}),
        ("fuzzy-recall", {"vocab_size": 6}),
        ("selective-copy", {"length": 33}),
        ("memorization", {"length": 9}),
        ("parity", {"length": 0.5}),
        ("abab", {"scored_length": 7}),
        ("anbncn", {"vocab_size": 3}),
    ],
)
def test_settings_that_cannot_be_met_are_refused(name, settings):
    with pytest.raises(ValueError, match=f"{list(settings)[-1]} is .*; give"):
        samples(PROBES[name], **settings)
