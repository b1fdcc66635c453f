"""`fastweights eval perplexity`: a model's loss on whole documents, overall and by position.

The model reads each document as one stream, with its state carried throughout. The losses are gathered in
blocks of 128 tokens, and each block also counts towards a band of positions: up to 128, up to 256, up to 512
and so on.

A loss that falls from band to band may only mean that a document's later parts are easier. So the same tokens
are scored again with a short past, and the difference is what the model gains from older text.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars
from fastweights.data.documents import Texts
from fastweights.lab.evals.model import EvaluatedModel, ModelChoice, planned_reading
from fastweights.lab.evals.results import Z_95, write_results
from fastweights.lab.result_files import result_folder
from fastweights.pretrained.loading import encode

# Neighbouring tokens' losses are correlated, so an interval treats blocks as the independent samples.
_BLOCK_TOKENS = 128
_SHORT_PAST = 512
_MIN_BLOCKS = 8  # for an interval
_LARGEST_EXPONENT = 709  # exp(710) overflows a float


class MeanLoss:
    """The mean loss per token and its 95% interval, from running sums, so that no loss need be kept.

    Block i has a summed loss s_i over n_i tokens. The mean is m = Σ s_i / Σ n_i. With B blocks, its standard
    error is that of a ratio: sqrt(B / (B − 1) · Σ (s_i − m n_i)²) / Σ n_i.
    """

    def __init__(self) -> None:
        self.blocks = 0
        self.sums = np.zeros(2)  # Σ (s_i, n_i)
        self.products = np.zeros((2, 2))  # Σ of that pair's outer product with itself

    def add(self, losses: Tensor) -> None:
        """Takes one block's losses, `[tokens]`."""
        block = np.array([losses.double().sum().item(), len(losses)])
        self.blocks += 1
        self.sums += block
        self.products += np.outer(block, block)

    def as_json(self) -> dict[str, Any]:
        nats, tokens = self.sums
        loss, interval = nats / tokens, None
        if self.blocks >= _MIN_BLOCKS:
            residual = np.array([1, -loss])
            variance = max(0, residual @ self.products @ residual) * self.blocks / (self.blocks - 1)
            interval = [loss + sign * Z_95 * math.sqrt(variance) / tokens for sign in (-1, 1)]
        return {"tokens": int(tokens), "loss": loss, "interval": interval}


class Tally:
    """The losses of some tokens: in the stream and, if it is measured, with a short past."""

    def __init__(self) -> None:
        self.stream, self.short, self.saved = MeanLoss(), MeanLoss(), MeanLoss()

    def add(self, stream: Tensor, short: Tensor | None = None) -> None:
        """Takes one block's losses, each `[tokens]`."""
        self.stream.add(stream)
        if short is not None:
            self.short.add(short)
            self.saved.add(short - stream)  # Paired, it has a far narrower interval than either loss.

    def as_json(self) -> dict[str, Any]:
        if not self.short.blocks:
            return self.stream.as_json() | {"short_past": None}
        saved = self.saved.as_json()
        gain = {
            "gain": _gain(saved["loss"]),
            "gain_interval": saved["interval"] and list(map(_gain, saved["interval"])),
        }
        return self.stream.as_json() | {"short_past": self.short.as_json() | gain}


def run_perplexity(
    choice: ModelChoice, texts: Texts, max_tokens: int | None, out: Path, short_past: int | None = None
) -> None:
    """Prints the perplexity, and writes `perplexity.json` and `perplexity.png` to `out`.

    A `short_past` of 0 is not measured. None is 512 tokens, if the model sees more than that.
    """
    evaluated = EvaluatedModel.load(choice)
    reach = evaluated.window or math.inf
    if short_past is None:
        short_past = _SHORT_PAST if reach > _SHORT_PAST else 0
    elif short_past >= reach:
        raise InputError(f"the model sees at most {reach} tokens; lower --short-past")
    with result_folder(out):
        result = _measure(evaluated, texts, max_tokens, short_past)
    interval, documents = result["interval"], result["documents"]
    spread = " (95% interval {:.3f} to {:.3f})".format(*map(_perplexity, interval)) if interval else ""
    print(f"Perplexity {result['perplexity']:.3f}{spread}, {result['bits_per_byte']:.4f} bits per byte")
    print(f"on {result['tokens']:,} tokens of {documents:,} document{'s' if documents > 1 else ''}")
    if evaluated.window:
        print(f"The model saw at most {evaluated.window:,} tokens at once.")
    if short := result["short_past"]:
        interval = short["gain_interval"]
        spread = " (95% interval {:.1%} to {:.1%})".format(*interval) if interval else ""
        print(f"With only {_last(short_past)}, perplexity is {_perplexity(short['loss']):.3f},")
        print(f"so older text gains {short['gain']:.1%}{spread}.")
    settings = {"texts": asdict(texts), "max_tokens": max_tokens, "short_past": short_past}
    figure = _plot(result["by_position"], short_past)
    write_results(out, "perplexity", {"settings": settings, **result}, figure, evaluated=evaluated)


def _measure(
    evaluated: EvaluatedModel, texts: Texts, max_tokens: int | None, short_past: int
) -> dict[str, Any]:
    """The figures of `perplexity.json`."""
    # A first pass only counts: tokens for the progress bar, and bytes for the bits per byte.
    documents = tokens = scored_bytes = 0
    for document in texts.documents():
        documents += 1
        for number, (ids, size) in enumerate(_encoded(evaluated, document, max_tokens)):
            # Without a start token, nothing predicts a document's first token.
            unscored = ids[:1] if number == 0 and not evaluated.start_ids() else []
            tokens += len(ids) - len(unscored)
            scored_bytes += size - _byte_count(evaluated, unscored)

    total = Tally()
    by_position: dict[int, Tally] = defaultdict(Tally)
    passes = 3 if short_past else 1  # With a short past, each token is read twice more.
    with planned_reading(evaluated.model, passes * tokens, documents), progress_bars() as bars:
        bar = bars.add_task("Reading", total=tokens)
        for document in texts.documents():
            pieces = (ids for ids, _ in _encoded(evaluated, document, max_tokens))
            for number, losses in enumerate(_scored_blocks(evaluated, pieces, short_past)):
                total.add(*losses)
                by_position[_BLOCK_TOKENS * 2 ** number.bit_length()].add(*losses)
                bars.advance(bar, len(losses[0]))
    if not total.stream.blocks:
        raise InputError("no document has a token to predict; give more text")
    result = total.as_json()
    if not math.isfinite(result["loss"]):
        raise InputError(f"the loss is {result['loss']}; check the weights of {evaluated.name}")
    return result | {
        "perplexity": _perplexity(result["loss"]),
        "bits_per_byte": result["loss"] * result["tokens"] / scored_bytes / math.log(2),
        "documents": documents,
        "by_position": [{"below": end, **mean.as_json()} for end, mean in sorted(by_position.items())],
    }


def _scored_blocks(
    evaluated: EvaluatedModel, document: Iterable[list[int]], short_past: int
) -> Iterator[tuple[Tensor, ...]]:
    """For each block of a document: its losses in the stream, and with any `short_past`."""
    if not short_past:
        return zip(_blocks(evaluated.token_losses(document)), strict=True)
    first, second = tee(document)
    both = evaluated.token_losses(first), _with_short_past(evaluated, second, short_past)
    return zip(*map(_blocks, both), strict=True)


def _with_short_past(evaluated: EvaluatedModel, document: Iterable[list[int]], size: int) -> Iterator[Tensor]:
    """As `token_losses`, but each `size / 2` tokens are read afresh, behind the `size / 2` before them."""
    ids = chain.from_iterable(document)
    before: list[int] = []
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


def _gain(nats_saved: float) -> float:
    """The share by which perplexity falls."""
    return 1 - _perplexity(-nats_saved)


def _last(short_past: int) -> str:
    return f"the last {short_past // 2:,} to {short_past:,} tokens"


def _plot(bands: list[dict[str, Any]], short_past: int) -> Figure:
    figure = Figure(figsize=(6, 6 if short_past else 4), layout="constrained")
    ends = [band["below"] for band in bands]
    panels = figure.subplots(2 if short_past else 1, sharex=True, squeeze=False)[:, 0]

    def draw(axes: Any, points: list[dict[str, Any]], value: str, interval: str, label: str) -> None:
        errors = [abs(point[value] - point[interval][0]) if point[interval] else 0 for point in points]
        axes.errorbar(ends, [point[value] for point in points], errors, fmt="o-", label=label)

    draw(panels[0], bands, "loss", "interval", "in the stream")
    panels[0].set_ylabel("loss in nats per token")
    if short_past:
        short = [band["short_past"] for band in bands]
        draw(panels[0], short, "loss", "interval", f"with only {_last(short_past)}")
        panels[0].legend()
        draw(panels[1], short, "gain", "gain_interval", "gain")
        panels[1].set_ylabel("perplexity gain from older text")
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].set_xlabel("position in the document, up to")
    panels[-1].set_xscale("log", base=2)
    return figure
