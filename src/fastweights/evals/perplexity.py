"""`fastweights eval perplexity`: the loss on whole documents, in all and by position."""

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
from fastweights.common.terminal import progress_bars
from fastweights.evals.result_files import result_folder
from fastweights.evals.results import Z_95, write_results
from fastweights.evals.settings import ModelChoice, Texts
from fastweights.evals.subject import Subject
from fastweights.evals.token_losses import token_losses
from fastweights.pretrained.loading import encode

# Neighbouring losses are correlated, so intervals come from the means of blocks.
_BLOCK_TOKENS = 128
_FEWEST_BLOCKS = 8
_LARGEST_EXPONENT = 709


class Mean:
    """The mean loss of blocks of tokens, from running sums."""

    def __init__(self) -> None:
        self.blocks, self.sums, self.products = 0, np.zeros(2), np.zeros((2, 2))

    def add(self, losses: Tensor) -> None:
        block = np.array([losses.double().sum().item(), len(losses)])
        self.blocks += 1
        self.sums += block
        self.products += np.outer(block, block)

    def as_json(self) -> dict[str, Any]:
        nats, tokens = self.sums
        loss, interval = nats / tokens, None
        if self.blocks >= _FEWEST_BLOCKS:
            residual = np.array([1, -loss])
            variance = max(0, residual @ self.products @ residual) * self.blocks / (self.blocks - 1)
            interval = [loss + sign * Z_95 * math.sqrt(variance) / tokens for sign in (-1, 1)]
        return {"tokens": int(tokens), "loss": loss, "interval": interval}


def run_perplexity(choice: ModelChoice, texts: Texts, max_tokens: int | None, out: Path) -> None:
    subject = Subject.load(choice)
    with result_folder(out):
        result = _measure(subject, texts, max_tokens)
    spread = result["interval"] and " (95% interval {:.3f} to {:.3f})".format(*map(_exp, result["interval"]))
    print(f"Perplexity {result['perplexity']:.3f}{spread or ''}, {result['bits_per_byte']:.4f} bits per byte")
    print(
        "on {tokens:,} tokens of {documents:,} document".format_map(result) + "s" * (result["documents"] > 1)
    )
    if subject.window:
        print(f"The model saw at most {subject.window:,} tokens at once.")
    settings = {"texts": asdict(texts), "max_tokens": max_tokens}
    write_results(out, "perplexity", subject, {"settings": settings, **result}, _plot(result))


def _measure(subject: Subject, texts: Texts, max_tokens: int | None) -> dict[str, Any]:
    documents = tokens = scored_bytes = 0
    for document in texts.documents():
        documents += 1
        for number, (ids, size) in enumerate(_encoded(subject, document, max_tokens)):
            # Without a start token, nothing predicts a document's first token.
            unscored = [] if number or subject.start() else ids[:1]
            tokens += len(ids) - len(unscored)
            scored_bytes += size - _size(subject, unscored)

    total = Mean()
    by_position: dict[int, Mean] = defaultdict(Mean)
    with progress_bars() as bars:
        bar = bars.add_task("Reading", total=tokens)
        for document in texts.documents():
            position = 0
            for losses in token_losses(subject, (ids for ids, _ in _encoded(subject, document, max_tokens))):
                for block in losses.split(_BLOCK_TOKENS):
                    total.add(block)
                    by_position[(position // _BLOCK_TOKENS).bit_length()].add(block)
                    position += len(block)
                bars.advance(bar, len(losses))
    if not total.blocks:
        raise InputError("no document has a token to predict; give more text")
    result = total.as_json()
    if not math.isfinite(result["loss"]):
        raise InputError(f"the loss is {result['loss']}; check the weights of {subject.name}")
    return result | {
        "perplexity": _exp(result["loss"]),
        "bits_per_byte": result["loss"] * result["tokens"] / scored_bytes / math.log(2),
        "documents": documents,
        "by_position": [
            {"below": _BLOCK_TOKENS << band, **mean.as_json()} for band, mean in sorted(by_position.items())
        ],
    }


def _encoded(subject: Subject, document: Iterable[str], limit: int | None) -> Iterator[tuple[list[int], int]]:
    """The ids of each piece, up to `limit` in all, and the bytes of text that they stand for."""
    room = limit or math.inf
    for text in document:
        if len(ids := encode(subject.tokenizer, text)) >= room:
            ids = ids[: int(room)]
            yield ids, _size(subject, ids)
            return
        yield ids, len(text.encode())
        room -= len(ids)


def _size(subject: Subject, ids: list[int]) -> int:
    return len(str(subject.tokenizer.decode(ids)).encode())


def _exp(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


def _plot(result: dict[str, Any]) -> Figure:
    figure, bands = Figure(figsize=(6, 4), layout="constrained"), result["by_position"]
    axes = figure.add_subplot(xlabel="position in the document, up to", ylabel="loss in nats per token")
    errors = [band["loss"] - band["interval"][0] if band["interval"] else 0 for band in bands]
    axes.errorbar([band["below"] for band in bands], [band["loss"] for band in bands], errors, fmt="o-")
    axes.set_xscale("log", base=2)
    return figure
