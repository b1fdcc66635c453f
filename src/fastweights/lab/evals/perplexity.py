"""`fastweights eval perplexity`: a model's loss on whole documents, overall and by position.

The model reads each document as one stream. The losses are gathered in blocks of 128 tokens, and each block
also counts towards a band of positions: up to 128, up to 256, up to 512 and so on.

A loss that falls from band to band may only mean that a document's later parts are easier. So the same tokens
are scored again with a short past. The gain from older text is 1 − perplexity / perplexity with that past.
"""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice, tee
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars
from fastweights.data.documents import Texts
from fastweights.lab.evals.model import EvaluatedModel
from fastweights.lab.evals.settings import ModelChoice, PerplexitySettings
from fastweights.lab.plots import Json, plot_by_position
from fastweights.lab.result_files import Z_95, result_folder
from fastweights.pretrained.context import planned_reading
from fastweights.pretrained.loading import encode

# Neighbouring tokens' losses are correlated, so an interval treats blocks as the independent samples.
_BLOCK_TOKENS = 128
_SHORT_PAST = 512
_MIN_BLOCKS = 8  # for an interval
_LARGEST_EXPONENT = 709  # exp(710) overflows a float


def mean_loss(nats: np.ndarray, tokens: np.ndarray) -> Json:
    """The mean loss per token, and its 95% interval, from each block's summed loss s_i over n_i tokens.

    The mean is m = Σ s_i / Σ n_i. With B blocks, its standard error is that of a ratio:
    sqrt(B / (B − 1) · Σ (s_i − m n_i)²) / Σ n_i.
    """
    loss, interval = nats.sum() / tokens.sum(), None
    if (count := len(nats)) >= _MIN_BLOCKS:
        error = math.sqrt(count / (count - 1) * np.square(nats - loss * tokens).sum()) / tokens.sum()
        interval = [loss - Z_95 * error, loss + Z_95 * error]
    return {"tokens": int(tokens.sum()), "loss": loss, "interval": interval}


def _summary(blocks: np.ndarray) -> Json:
    """Each row of `blocks` has its band, its tokens, its nats in the stream, and any with a short past."""
    _, tokens, stream, *short = blocks.T
    if not short:
        return mean_loss(stream, tokens) | {"short_past": None}
    saved = mean_loss(short[0] - stream, tokens)  # Paired, it has a far narrower interval than either loss.
    gain, *interval = (1 - _perplexity(-nats) for nats in (saved["loss"], *(saved["interval"] or ())))
    gains = {"gain": gain, "gain_interval": interval or None}
    return mean_loss(stream, tokens) | {"short_past": mean_loss(short[0], tokens) | gains}


def run_perplexity(choice: ModelChoice, settings: PerplexitySettings, texts: Texts, out: Path) -> None:
    """Prints the perplexity, and writes `perplexity.json` and `perplexity.png` to `out`."""
    evaluated = EvaluatedModel(choice)
    reach, past = evaluated.window or math.inf, settings.short_past
    if past is None:
        past = _SHORT_PAST if reach > _SHORT_PAST else 0
    elif past >= reach:
        raise InputError(f"the model sees at most {reach} tokens; lower --short-past")
    with result_folder(out):
        result = _measure(evaluated, texts, settings.max_tokens, past)
    interval, documents = result["interval"], result["documents"]
    spread = " (95% interval {:.3f} to {:.3f})".format(*map(_perplexity, interval)) if interval else ""
    print(f"Perplexity {result['perplexity']:.3f}{spread}, {result['bits_per_byte']:.4f} bits per byte")
    print(f"on {result['tokens']:,} tokens of {documents:,} document{'s' if documents > 1 else ''}")
    if evaluated.window:
        print(f"The model saw at most {evaluated.window:,} tokens at once.")
    last = f"the last {past // 2:,} to {past:,} tokens" if past else None
    if short := result["short_past"]:
        interval = short["gain_interval"]
        spread = " (95% interval {:.1%} to {:.1%})".format(*interval) if interval else ""
        print(f"With only {last}, perplexity is {_perplexity(short['loss']):.3f},")
        print(f"so older text gains {short['gain']:.1%}{spread}.")
    content = {"settings": asdict(settings) | {"short_past": past}, **result}
    evaluated.write(out, "perplexity", content, plot_by_position(result["by_position"], last))


def _measure(evaluated: EvaluatedModel, texts: Texts, max_tokens: int | None, short_past: int) -> Json:
    # A first pass only counts: tokens for the progress bar, and bytes for the bits per byte.
    documents = tokens = scored_bytes = 0
    for document in texts.documents():
        documents += 1
        for number, (ids, size) in enumerate(_encoded(evaluated, document, max_tokens)):
            unscored = ids[:1] if number == 0 and not evaluated.start_ids else []
            tokens += len(ids) - len(unscored)
            scored_bytes += size - _byte_count(evaluated, unscored)
    if not tokens:
        raise InputError("no document has a token to predict; give more text")

    figures = array("d")  # It grows by a quarter of a byte for each token.
    passes = 3 if short_past else 1  # With a short past, each token is read twice more.
    with planned_reading(evaluated.model, passes * tokens, documents), progress_bars() as bars:
        bar = bars.add_task("Reading", total=tokens)
        for document in texts.documents():
            pieces = (ids for ids, _ in _encoded(evaluated, document, max_tokens))
            streams = [evaluated.token_losses(pieces)]
            if short_past:
                first, second = tee(pieces)
                streams = [evaluated.token_losses(first), _with_short_past(evaluated, second, short_past)]
            for number, losses in enumerate(zip(*map(_blocks, streams), strict=True)):
                band, count = _BLOCK_TOKENS * 2 ** number.bit_length(), len(losses[0])
                figures.extend([band, count, *(x.double().sum().item() for x in losses)])
                bars.advance(bar, count)
    result = _summary(blocks := np.reshape(figures, (-1, 4 if short_past else 3)))
    if not math.isfinite(result["loss"]):
        raise InputError(f"the loss is {result['loss']}; check the weights of {evaluated.name}")
    bands = blocks[:, 0]
    return result | {
        "perplexity": _perplexity(result["loss"]),
        "bits_per_byte": result["loss"] * result["tokens"] / scored_bytes / math.log(2),
        "documents": documents,
        "by_position": [{"below": int(end), **_summary(blocks[bands == end])} for end in np.unique(bands)],
    }


def _with_short_past(evaluated: EvaluatedModel, document: Iterable[list[int]], size: int) -> Iterator[Tensor]:
    """As `token_losses`, but each `size / 2` tokens are read afresh, behind the `size / 2` before them."""
    ids, before = chain.from_iterable(document), list[int]()
    while new := list(islice(ids, size // 2 if before else size)):
        if losses := list(evaluated.token_losses([before + new])):
            yield torch.cat(losses)[-len(new) :]
        before = new[-(size // 2) :]


def _blocks(losses: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same losses, in whole blocks but for the last."""
    rest = torch.empty(0)
    for piece in losses:
        *whole, rest = torch.cat([rest, piece]).split(_BLOCK_TOKENS)
        yield from whole
    if len(rest):
        yield rest


def _encoded(
    evaluated: EvaluatedModel, document: Iterable[str], limit: int | None
) -> Iterator[tuple[list[int], int]]:
    """For each piece of text, its ids and its size in bytes. The document is cut after `limit` tokens."""
    room = limit or math.inf
    for text in document:
        if len(ids := encode(evaluated.tokenizer, text)) >= room:
            ids = ids[: int(room)]
            yield ids, _byte_count(evaluated, ids)
            return
        yield ids, len(text.encode())
        room -= len(ids)


def _byte_count(evaluated: EvaluatedModel, ids: list[int]) -> int:
    return len(str(evaluated.tokenizer.decode(ids)).encode())


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))
