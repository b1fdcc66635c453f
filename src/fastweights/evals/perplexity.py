"""`fastweights eval perplexity`: a model's loss on whole documents, overall and by position.

The model reads each document as one stream, with its state carried throughout. The losses are gathered in
blocks of 128 tokens, and each block also counts towards a band of positions: up to 128, up to 256, up to 512
and so on. A model that uses its long context shows a loss that keeps falling from band to band.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from fastweights.common.errors import InputError
from fastweights.common.result_files import result_folder
from fastweights.common.terminal import progress_bars
from fastweights.data.documents import Texts
from fastweights.evals.model import EvaluatedModel, ModelChoice
from fastweights.evals.results import Z_95, write_results
from fastweights.pretrained.loading import encode

# Neighbouring tokens' losses are correlated, so an interval treats blocks as the independent samples.
_BLOCK_TOKENS = 128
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


def run_perplexity(choice: ModelChoice, texts: Texts, max_tokens: int | None, out: Path) -> None:
    """Prints the perplexity, and writes `perplexity.json` and `perplexity.png` to `out`."""
    evaluated = EvaluatedModel.load(choice)
    with result_folder(out):
        result = _measure(evaluated, texts, max_tokens)
    interval, documents = result["interval"], result["documents"]
    spread = " (95% interval {:.3f} to {:.3f})".format(*map(_perplexity, interval)) if interval else ""
    print(f"Perplexity {result['perplexity']:.3f}{spread}, {result['bits_per_byte']:.4f} bits per byte")
    print(f"on {result['tokens']:,} tokens of {documents:,} document{'s' if documents > 1 else ''}")
    if evaluated.window:
        print(f"The model saw at most {evaluated.window:,} tokens at once.")
    content = {"settings": {"texts": asdict(texts), "max_tokens": max_tokens}, **result}
    write_results(out, "perplexity", content, _plot(result["by_position"]), evaluated=evaluated)


def _measure(evaluated: EvaluatedModel, texts: Texts, max_tokens: int | None) -> dict[str, Any]:
    # A first pass only counts: tokens for the progress bar, and bytes for the bits per byte.
    documents = tokens = scored_bytes = 0
    for document in texts.documents():
        documents += 1
        for number, (ids, size) in enumerate(_encoded(evaluated, document, max_tokens)):
            # Without a start token, nothing predicts a document's first token.
            unscored = ids[:1] if number == 0 and not evaluated.start_ids() else []
            tokens += len(ids) - len(unscored)
            scored_bytes += size - _byte_count(evaluated, unscored)

    total = MeanLoss()
    by_position: dict[int, MeanLoss] = defaultdict(MeanLoss)
    with progress_bars() as bars:
        bar = bars.add_task("Reading", total=tokens)
        for document in texts.documents():
            position, pieces = 0, (ids for ids, _ in _encoded(evaluated, document, max_tokens))
            for losses in evaluated.token_losses(pieces):
                for block in losses.split(_BLOCK_TOKENS):
                    total.add(block)
                    band_end = _BLOCK_TOKENS * 2 ** (position // _BLOCK_TOKENS).bit_length()
                    by_position[band_end].add(block)
                    position += len(block)
                bars.advance(bar, len(losses))
    if not total.blocks:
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


def _plot(bands: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="position in the document, up to", ylabel="loss in nats per token")
    errors = [band["loss"] - band["interval"][0] if band["interval"] else 0 for band in bands]
    axes.errorbar([band["below"] for band in bands], [band["loss"] for band in bands], errors, fmt="o-")
    axes.set_xscale("log", base=2)
    return figure
