"""Reading a prompt of any length in flat memory, where attention slides.

`generate` hands a model its whole prompt at once, and wants only the last logits. The cache has a fixed size,
but one pass would still hold activations for every token. So such a call is cut into pieces.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from fastweights.pretrained.sliding import SPAN

# Any other argument may speak of the whole text, as labels and the marks of packed documents do.
_DIVISIBLE = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep"}
_DIVISIBLE |= {"cache", "use_cache", "return_dict"}


def forward_in_pieces(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `forward`, the model's own."""
    call = (
        {**dict(zip(inspect.signature(forward).parameters, args, strict=False)), **kwargs} if args else kwargs
    )
    given = {name: value for name, value in call.items() if value is not None and value is not False}
    name = "input_ids" if "input_ids" in given else "inputs_embeds"
    tokens, keep, mask = given.get(name), given.get("logits_to_keep"), given.get("attention_mask")
    use_cache = (
        model.config.get_text_config().use_cache if call.get("use_cache") is None else call["use_cache"]
    )
    if (
        tokens is None
        or not (isinstance(keep, int) and tokens.ndim > 1 and 0 < keep < tokens.shape[1] - SPAN)
        or torch.is_grad_enabled()
        or not (use_cache and given.keys() <= _DIVISIBLE)
        or (mask is not None and (mask.ndim != 2 or mask.max() > 1))
    ):
        return forward(*args, **kwargs)

    time = tokens.shape[1]
    starts = range(0, time - keep + 1, SPAN)
    for start, stop in zip(starts, [*starts[1:], time], strict=True):
        piece = {name: tokens[:, start:stop]}
        if mask is not None:
            piece["attention_mask"] = mask[:, : mask.shape[1] - time + stop]
        if "position_ids" in given:
            piece["position_ids"] = given["position_ids"][..., start:stop]
        if stop < time:
            call = call | {
                "cache": forward(**call | piece | {"logits_to_keep": 1, "return_dict": True}).cache
            }
    return forward(**call | piece)
