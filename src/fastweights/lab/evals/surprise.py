"""`fastweights eval surprise`: what a memory did at each token of a text.

One layer's trace gives three numbers a token: the surprise, the learning rate and the forgetting. A web page
shows the text once for each, with every token coloured by its number. An error memory's surprise is the
model's own next-token loss, so a model that has one shows that too. A model with no memory shows only that.
"""

from dataclasses import asdict
from html import escape
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, progress_bars
from fastweights.data.documents import Texts
from fastweights.lab.evals.model import EvaluatedModel
from fastweights.lab.evals.settings import ModelChoice, SurpriseSettings
from fastweights.lab.plots import plot_by_token
from fastweights.lab.result_files import result_folder
from fastweights.models.base import CausalLM
from fastweights.pretrained.adapter.model import AdaptedModel
from fastweights.pretrained.context import PIECE_TOKENS, planned_reading

# Each series' name in the results, and the field of `MemoryTrace` that it comes from.
_TRACED = {"surprise": "surprise", "rate": "lr", "forgetting": "forgetting"}


def run_surprise(choice: ModelChoice, settings: SurpriseSettings, texts: Texts, out: Path) -> None:
    """Writes `surprise.json`, `surprise.png` and `surprise.html` to `out`."""
    model, layer = (evaluated := EvaluatedModel(choice)).model, settings.layer
    memories = model.settings["layers"] if isinstance(model, AdaptedModel) else []
    if isinstance(model, CausalLM):
        memories = [number for number, block in enumerate(model.layers) if block.has_trace]
    if layer is not None and layer not in memories:
        remedy = f"choose --layer from {', '.join(map(str, memories))}" if memories else "leave out --layer"
        raise InputError(f"{evaluated.name} has no memory in layer {layer}; {remedy}")
    ids, token_texts, cut = _first_tokens(evaluated, texts, settings.max_tokens)
    if memories and evaluated.window and len(ids) >= evaluated.window:
        raise InputError(f"{evaluated.name} has only {evaluated.window} positions; lower --max-tokens")
    with result_folder(out), planned_reading(model, len(ids), 1):
        values, shown = {}, []
        if memories:
            layer = memories[-1] if layer is None else layer
            values = _traced(evaluated, ids, memories.index(layer))
            shown.append(f"the memory of layer {layer}, mean of its heads")
        if (errors := getattr(model.config, "error_memory_size", None)) or not memories:
            values["loss"] = _losses(evaluated, ids)
            shown.append("the next-token loss" if errors else "no memory, so its next-token loss is shown")
        if not all(np.isfinite(series).all() for series in values.values()):
            raise InputError(f"some values are not finite; check the weights of {evaluated.name}")
    about = ", and ".join(shown)
    title = f"{escaped(evaluated.name)}: {about}. {'The first ' if cut else ''}{len(ids):,} tokens."
    print(title)
    content = {
        "settings": asdict(settings) | {"layer": layer},
        "tokens": token_texts,
        "values": {name: series.tolist() for name, series in values.items()},
    }
    columns = [_column(name, token_texts, series) for name, series in values.items()]
    page = _PAGE.format(title=escape(title), columns="\n".join(columns))
    evaluated.write(out, "surprise", content, plot_by_token(values), page)


def _first_tokens(evaluated: EvaluatedModel, texts: Texts, limit: int) -> tuple[list[int], list[str], bool]:
    """Up to `limit` ids of the first document, each one's text, and whether the document goes on.

    Where a character takes several tokens, the last of them has the character and the others have "".
    """
    ids, token_texts = list[int](), list[str]()
    as_text = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    for text in next(texts.documents()):
        tokens = evaluated.tokenizer(text, return_offsets_mapping=True, **as_text)
        if "offset_mapping" not in tokens:
            raise InputError(f"the tokenizer of {evaluated.name} gives no offsets; use a fast one")
        starts = [0, *(start for start, _ in tokens["offset_mapping"][1:])]
        ids += tokens["input_ids"]
        if tokens["input_ids"]:
            token_texts += [text[start:end] for start, end in pairwise([*starts, len(text)])]
        if len(ids) > limit:
            break
    if len(ids) < 2:
        raise InputError("the text has fewer than two tokens; give more")
    return ids[:limit], token_texts[:limit], len(ids) > limit


@torch.inference_mode()
def _traced(evaluated: EvaluatedModel, ids: list[int], memory: int) -> dict[str, np.ndarray]:
    """Each series of `_TRACED` as `[tokens]`: the mean over the heads of the `memory`-th memory."""
    tokens = torch.tensor([evaluated.start_ids + ids], device=evaluated.model.device)
    cache, parts = None, []
    with progress_bars() as bars:
        for piece in bars.track(tokens.split(PIECE_TOKENS, 1), description="Reading"):
            output = evaluated.model(piece, cache=cache, use_cache=True, logits_to_keep=1, output_traces=True)
            cache, trace = output.cache, output.traces[memory]
            parts.append(torch.stack([getattr(trace, field)[0].mean(-1) for field in _TRACED.values()]))
    return dict(zip(_TRACED, torch.cat(parts, 1)[:, -len(ids) :].float().cpu().numpy(), strict=True))


def _losses(evaluated: EvaluatedModel, ids: list[int]) -> np.ndarray:
    """`[tokens]`. A first token that nothing predicts is given a loss of zero."""
    with progress_bars() as bars:
        pieces = bars.track(evaluated.token_losses([ids]), len(ids) / PIECE_TOKENS, description="Reading")
        return torch.cat([torch.zeros(0 if evaluated.start_ids else 1), *pieces]).numpy()


# The page has no scripts, and its policy forbids them.
_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; margin: 1.5em; color: #111; background: #fff; }}
h1 {{ font-size: 1.1em; }}
main {{ display: flex; gap: 2em; }}
section {{ flex: 1; min-width: 0; }}
h2 {{ position: sticky; top: 0; margin: 0; padding: .5em 0; font-size: 1em; background: #fff; }}
small {{ display: block; font-weight: normal; color: #555; }}
p {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
span {{ background: hsl(var(--hue) 90% 62% / var(--a)); }}
</style>
<h1>{title}</h1>
<main>
{columns}
</main>
</html>
"""
_HUES = {"surprise": 15, "rate": 205, "forgetting": 130, "loss": 280}
# Values from this quantile up get the full colour. With the maximum, one outlier would make the rest pale.
_FULL_COLOUR_QUANTILE = 0.99


def _column(name: str, token_texts: list[str], series: np.ndarray) -> str:
    low, high = series.min(), np.quantile(series, _FULL_COLOUR_QUANTILE)
    high = high if high > low else series.max()
    spans, unshown = [], []
    for text, value in zip(token_texts, series, strict=True):
        unshown.append(value)
        if text:  # A character of several tokens shows their mean.
            mean, unshown = np.mean(unshown), []
            share = min(1, (mean - low) / (high - low)) if high > low else 0
            spans.append(f'<span style="--a:{share:.2f}" title="{mean:.3g}">{escape(text)}</span>')
    heading = f"<h2>{name.capitalize()}<small>white is {low:.3g}, and full colour {high:.3g}</small></h2>"
    return f'<section style="--hue:{_HUES[name]}">{heading}<p>{"".join(spans)}</p></section>'
