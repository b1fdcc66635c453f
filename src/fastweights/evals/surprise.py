"""`fastweights eval surprise`: what a memory did at each token of a text."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, progress_bars
from fastweights.evals.result_files import result_folder
from fastweights.evals.results import write_results
from fastweights.evals.settings import ModelChoice, Texts
from fastweights.evals.subject import Subject
from fastweights.evals.surprise_page import surprise_page
from fastweights.evals.token_losses import token_losses
from fastweights.layers.neural_memory import MemoryLayer
from fastweights.pretrained.context import PIECE_TOKENS

_TRACED = {"surprise": "surprise", "rate": "lr", "forgetting": "forgetting"}


def run_surprise(choice: ModelChoice, texts: Texts, max_tokens: int, layer: int | None, out: Path) -> None:
    subject = Subject.load(choice)
    memories = sum(isinstance(module, MemoryLayer) for module in subject.model.modules())
    if layer is not None and layer >= memories:
        raise InputError(f"{subject.name} has {memories} memories, so none is number {layer}; change --layer")
    ids, pieces, cut = _first_tokens(subject, texts, max_tokens)
    with result_folder(out):
        if memories:
            layer = memories - 1 if layer is None else layer
            values, about = _traced(subject, ids, layer), f"the memory of layer {layer}, mean of its heads"
        else:
            values, about = {"loss": _losses(subject, ids)}, "no memory, so its next-token loss is shown"
        if not all(np.isfinite(series).all() for series in values.values()):
            raise InputError(f"some values are not finite; check the weights of {subject.name}")
    title = f"{escaped(subject.name)}: {about}. {'The first ' * cut}{len(ids):,} tokens."
    print(title)
    content = {
        "settings": {"texts": asdict(texts), "max_tokens": max_tokens, "layer": layer},
        "tokens": pieces,
        "values": {name: series.tolist() for name, series in values.items()},
    }
    write_results(out, "surprise", subject, content, _plot(values), surprise_page(title, pieces, values))


def _first_tokens(subject: Subject, texts: Texts, limit: int) -> tuple[list[int], list[str], bool]:
    """The ids, each one's text, and whether more follow. A character belongs to its last token."""
    ids: list[int] = []
    pieces: list[str] = []
    for text in next(texts.documents()):
        tokens = subject.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        if "offset_mapping" not in tokens:
            raise InputError(f"the tokenizer of {subject.name} gives no offsets; use a model with a fast one")
        starts = [0, *(start for start, _ in tokens["offset_mapping"][1:])]
        ids += tokens["input_ids"]
        pieces += [text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True) if tokens["input_ids"]]
        if len(ids) > limit:
            break
    if len(ids) < 2:
        raise InputError("the text has fewer than two tokens; give more")
    return ids[:limit], pieces[:limit], len(ids) > limit


@torch.inference_mode()
def _traced(subject: Subject, ids: list[int], layer: int) -> dict[str, np.ndarray]:
    tokens, cache, parts = torch.tensor([subject.start() + ids], device=subject.model.device), None, []
    with progress_bars() as bars:
        for piece in bars.track(tokens.split(PIECE_TOKENS, 1), description="Reading"):
            output = subject.model(piece, cache=cache, use_cache=True, logits_to_keep=1, output_traces=True)
            cache = output.cache
            parts.append(
                torch.stack([getattr(output.traces[layer], f)[0].mean(-1) for f in _TRACED.values()])
            )
    return dict(zip(_TRACED, torch.cat(parts, 1)[:, -len(ids) :].float().cpu().numpy(), strict=True))


def _losses(subject: Subject, ids: list[int]) -> np.ndarray:
    losses = torch.zeros(0 if subject.start() else 1)
    with progress_bars() as bars:
        bar = bars.add_task("Reading", total=len(ids))
        for more in token_losses(subject, [ids]):
            losses = torch.cat([losses, more])
            bars.update(bar, completed=len(losses))
    return losses.numpy()


def _plot(values: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(9, 1 + 1.6 * len(values)), layout="constrained")
    for row, (name, series) in enumerate(values.items(), 1):
        figure.add_subplot(len(values), 1, row, ylabel=name).plot(series, linewidth=0.5)
    figure.axes[-1].set_xlabel("token")
    return figure
