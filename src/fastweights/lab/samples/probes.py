"""Synthetic tasks that each isolate one skill of a sequence model.

A probe is a function `(rng, rows, training, **settings)` that returns `Samples`. One of its settings is
`vocab_size`. `training` is False for the samples that a model is scored on.

MQAR is from Zoology (arXiv 2312.04927), and the next four are from MAD (arXiv 2403.17844). The rest are the
formal languages of Nested Learning's table 5.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from numpy.random import Generator

from fastweights.common.checks import Amount, Size, Within, check
from fastweights.common.errors import InputError

IGNORED = -100
# Ids and targets, both `[rows, time]`. A target is what to predict once the id in its place is read, so
# nothing is shifted later. It is `IGNORED` where nothing is asked.
Samples = tuple[np.ndarray, np.ndarray]
Probe = Callable[..., Samples]


def mqar(
    rng: Generator,
    rows: int,
    training: bool,
    *,
    pairs: int = 8,
    length: int | None = None,
    vocab_size: int = 8192,
    power: float = 0.01,
    noise: bool = True,
) -> Samples:
    """Multi-query associative recall: pairs, and then each key once more, at which its value is the target.

        ids       2 8 4 7 . . 4 . 2 .
        targets   . . . . . . 7 . 8 .

    Keys are from the vocabulary's lower half and values from its upper half, and neither repeats. A query
    takes the nth even place after the pairs with a weight of n^(power − 1). The other places hold random
    tokens, or 0 without `noise`. `length` is 4 × `pairs` by default, which is the least.
    """
    check(Size, pairs=pairs)
    length = 4 * pairs if length is None else length
    at_least(4 * pairs, length=length)
    at_least(2 * pairs + 2, vocab_size=vocab_size)
    check(Amount, power=power)
    check(bool, noise=noise)
    half = vocab_size // 2
    keys = 1 + _distinct(rng, (rows,), half - 1, pairs)
    values = half + _distinct(rng, (rows,), vocab_size - half, pairs)

    # The largest of the log weights plus Gumbel noise are a weighted draw without replacement.
    log_weights = (power - 1) * np.log(np.arange(1, length // 2 - pairs + 1))
    gaps = np.argsort(-log_weights - rng.gumbel(size=(rows, len(log_weights))))[:, :pairs]

    ids = rng.integers(vocab_size if noise else 1, size=(rows, length))
    targets = np.full_like(ids, IGNORED)
    ids[:, : 2 * pairs] = _in_turn(keys, values)
    np.put_along_axis(ids, 2 * (pairs + gaps), keys, 1)
    np.put_along_axis(targets, 2 * (pairs + gaps), values, 1)
    return ids, targets


def recall(rng: Generator, rows: int, training: bool, *, length: int = 128, vocab_size: int = 16) -> Samples:
    """Pairs in which a key always has the same value. That value is scored whenever its key comes again.

        ids       1 9 3 8 1 9 3
        targets   . . . . 9 . 8

    The last key is always a repeat, and its value is left off, so a row has `length` − 1 ids. Training is on
    every next token, as in MAD.
    """
    at_least(4, length=length, vocab_size=vocab_size)
    half, row = vocab_size // 2, np.arange(rows)[:, None]
    keys = rng.integers(half, size=(rows, _pairs_in(length)))
    shown = np.zeros((rows, half), bool)
    shown[row, keys[:, :-1]] = True
    keys[:, -1] = np.where(shown, rng.random(shown.shape), -1).argmax(1)

    values = rng.integers(half, vocab_size, (rows, half))[row, keys]
    repeats = _first_places(keys) < np.arange(length // 2)
    return _next_tokens(_in_turn(keys, values), _in_turn(np.zeros_like(repeats), repeats) | training)


def fuzzy_recall(
    rng: Generator,
    rows: int,
    training: bool,
    *,
    length: int = 128,
    vocab_size: int = 16,
    key_size: int = 3,
    value_size: int = 3,
) -> Samples:
    """`recall`, where a key is 1 to `key_size` distinct tokens and a value 1 to `value_size`.

    The keys of scored samples all have the full size. The highest id pads a row on the left.
    """
    check(Size, key_size=key_size, value_size=value_size)
    widest, padding = key_size + value_size, vocab_size - 1
    at_least(3 * widest, length=length)
    at_least(2 * max(key_size, value_size) + 1, vocab_size=vocab_size)
    half, row, shape = padding // 2, np.arange(rows)[:, None], (rows, length // 2)

    def words(first: int, count: int, shortest: int, size: int) -> np.ndarray:
        """More words than fit in a row, `[rows, pairs, size]`. Shorter ones end in padding."""
        sizes = rng.integers(shortest, size + 1, (*shape, 1))
        return np.where(np.arange(size) < sizes, first + _distinct(rng, shape, count, size), padding)

    keys = words(0, half, 1 if training else key_size, key_size)
    _, numbers = np.unique(keys.reshape(-1, key_size), axis=0, return_inverse=True)
    first = _first_places(numbers.reshape(shape))
    pairs = np.concatenate([keys, words(half, padding - half, 1, value_size)[row, first]], -1)
    repeats = first < np.arange(shape[1])

    # Keep the pairs that leave room for one more, and let that one repeat any of them.
    count = ((pairs != padding).sum(2).cumsum(1) <= length - widest).sum(1, keepdims=True)
    pairs[row, count], repeats[row, count] = pairs[row, rng.integers(count)], True
    pairs[np.arange(shape[1]) > count] = padding

    scored = repeats[..., None] & (np.arange(widest) >= key_size) & (pairs != padding)
    tokens, scored = pairs.reshape(rows, -1), scored.reshape(rows, -1)
    padding_first = np.argsort(tokens != padding, kind="stable")[:, -length:]
    ids, asked = (x[row, padding_first] for x in (tokens, scored))
    return _next_tokens(ids, asked | training)


def selective_copy(
    rng: Generator, rows: int, training: bool, *, length: int = 256, vocab_size: int = 16, tokens: int = 16
) -> Samples:
    """`tokens` tokens strewn among blanks, then a mark, and then blanks at which to give them in order.

        ids       _ 3 _ _ 1 # _ _
        targets   . . . . . . 3 1

    The blank and the mark are the two highest ids.
    """
    check(Size, tokens=tokens)
    at_least(2 * tokens + 2, length=length)
    at_least(4, vocab_size=vocab_size)
    blank, mark = vocab_size - 2, vocab_size - 1
    copied = rng.integers(blank, size=(rows, tokens))
    blanks_before = rng.multinomial(length - 2 * tokens - 1, np.full(tokens, 1 / tokens), rows)

    ids, targets = np.full((rows, length), blank), np.full((rows, length), IGNORED)
    np.put_along_axis(ids, (blanks_before + 1).cumsum(1) - 1, copied, 1)
    ids[:, -tokens - 1], targets[:, -tokens:] = mark, copied
    return ids, targets


def memorization(
    rng: Generator, rows: int, training: bool, *, length: int = 32, vocab_size: int = 256
) -> Samples:
    """Keys, each followed by a mark at which its value is the target. No value is ever among the ids.

        ids       2 # 0 # 2 #
        targets   . 7 . 5 . 7

    All samples share one table of values. The mark is the highest id.
    """
    at_least(2, length=length)
    at_least(3, vocab_size=vocab_size)
    mark = vocab_size - 1
    table = np.random.default_rng(0).permutation(np.arange(mark // 2, mark))
    keys = rng.integers(mark // 2, size=(rows, _pairs_in(length)))
    return _in_turn(keys, np.full_like(keys, mark)), _in_turn(np.full_like(keys, IGNORED), table[keys])


def _language(draw: Callable[..., tuple], shortest: int, symbols: int, default: int) -> Probe:
    """A probe that trains on every place of `length`, and is scored at some places of `scored_length`.

    `draw` gives the ids, the targets and those places. It needs a `vocab_size` of `symbols` or more.
    """

    def probe(
        rng: Generator,
        rows: int,
        training: bool,
        length: int = 64,
        scored_length: int | None = None,
        vocab_size: int = default,
    ) -> Samples:
        scored_length = length if scored_length is None else scored_length
        at_least(shortest, length=length, scored_length=scored_length)
        at_least(symbols, vocab_size=vocab_size)
        ids, targets, scored = draw(rng, rows, length if training else scored_length, training, vocab_size)
        return ids, np.where(scored | training, targets, IGNORED)

    return probe


def _parity(rng: Generator, rows: int, length: int, _: bool, vocab_size: int) -> tuple:
    """Random bits, and the parity of those so far. A larger `vocab_size` gives the sum modulo that.

    Only the last place is scored, as the first few are easy.
    """
    ids = rng.integers(vocab_size, size=(rows, length))
    return ids, ids.cumsum(1) % vocab_size, np.arange(length) == length - 1


def _repeated(word: list[int], rng: Generator, rows: int, length: int, *_: object) -> tuple:
    """(aa)* and (abab)*: `word` again and again, and a target of 1 wherever a repeat ends.

    The second half is scored, at the symbols that the word ends in. So guessing scores a half.
    """
    ids, places = np.tile(np.resize(word, length), (rows, 1)), np.arange(length)
    return ids, (places + 1) % len(word) == 0, (places >= length // 2) & (ids == word[-1])


def _counted(runs: int, rng: Generator, rows: int, length: int, training: bool, _: int) -> tuple:
    """aⁿbⁿ and aⁿbⁿcⁿ: n of each of `runs` symbols, and then the blank `runs`. The target is the next id.

        ids       0 0 1 1 2 2 3
        targets   0 0 1 2 2 3 .

    In the first run, 0 stands for "0 or 1". A scored word fills over half of its row. Only the last two
    places of each later run are scored, where a wrong count shows. So guessing scores a half.
    """
    most, places = length // runs, np.arange(length)
    n = rng.integers(1 if training else most // 2 + 1, most + 1, (rows, 1))
    ids = np.minimum(places // n, runs)
    targets = np.where(ids < runs, (ids > 0) * ((places + 1) // n), IGNORED)
    return ids, targets, (ids > 0) & (places % n >= n - 2)


def _shuffle(rng: Generator, rows: int, length: int, *_: object) -> tuple:
    """Brackets of two kinds: 0 and 1 open, and 2 and 3 close. A target has a bit for each open kind.

        ids       0 1 0 2 2 3
        targets   1 3 3 3 2 0

    Each symbol is of a random kind. It closes half of the time, if that kind is open. The second half is
    scored, where the symbol closes, as opening needs no count.
    """
    kinds, steps = rng.integers(2, size=(rows, length)), rng.choice([-1, 1], (rows, length))
    # The size of a free walk is a walk that turns back at zero.
    depths = np.abs((np.eye(2, dtype=int)[kinds] * steps[..., None]).cumsum(1))
    closes = np.diff(depths.sum(2), prepend=0) < 0
    return kinds + 2 * closes, (depths > 0) @ [1, 2], closes & (np.arange(length) >= length // 2)


PROBES: dict[str, Probe] = {
    "mqar": mqar,
    "recall": recall,
    "fuzzy-recall": fuzzy_recall,
    "selective-copy": selective_copy,
    "memorization": memorization,
    "parity": _language(_parity, shortest=1, symbols=2, default=2),
    "aa": _language(partial(_repeated, [0, 0]), shortest=4, symbols=2, default=2),
    "abab": _language(partial(_repeated, [0, 1, 0, 1]), shortest=8, symbols=2, default=2),
    "anbn": _language(partial(_counted, 2), shortest=4, symbols=3, default=4),
    "anbncn": _language(partial(_counted, 3), shortest=6, symbols=4, default=4),
    "shuffle-2": _language(_shuffle, shortest=8, symbols=4, default=4),
}


def at_least(least: int, /, **sizes: object) -> None:
    check(Annotated[int, Within(least)], **sizes)


def _pairs_in(length: int) -> int:
    if length % 2:
        raise InputError(f"length is {length}; give an even number")
    return length // 2


def _distinct(rng: Generator, shape: tuple[int, ...], below: int, count: int) -> np.ndarray:
    """`[*shape, count]` numbers under `below`, in random order and without a repeat along the last axis."""
    return rng.permuted(np.broadcast_to(np.arange(below), (*shape, below)), axis=-1)[..., :count]


def _in_turn(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    return np.stack([even, odd], -1).reshape(len(even), -1)


def _first_places(keys: np.ndarray) -> np.ndarray:
    """For each of `keys` `[rows, count]`, where its row first has it."""
    return (keys[:, :, None] == keys[:, None]).argmax(2)


def _next_tokens(tokens: np.ndarray, asked: np.ndarray) -> Samples:
    """Samples in which each of the `asked` tokens is the target of the one before it."""
    return tokens[:, :-1], np.where(asked, tokens, IGNORED)[:, 1:]
