"""The model that an evaluation measures: one of ours, an adapter on its base, or any causal model.

`ModelChoice` is what the command line asked for. `EvaluatedModel` is that model, loaded with its tokenizer.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.layers.base import has_writes
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.ops import workload
from fastweights.ops.backends import Backend
from fastweights.ops.losses import cross_entropies
from fastweights.pretrained.adapter import AdaptedModel, holds_adapter
from fastweights.pretrained.anatomy import position_limit
from fastweights.pretrained.context import PIECE_TOKENS, CachedContext, LanguageModel
from fastweights.pretrained.loading import load_named, stop_writes, use_backend


def planned_reading(model: LanguageModel, tokens: int, calls: int) -> AbstractContextManager[None]:
    """Chooses once whether `model` takes the CPU kernels, for `tokens` in so many texts or `calls`."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    # A pass without gradients is a third of a training step.
    return workload.planned((calls + tokens / PIECE_TOKENS) / 3, tokens / 3, parameters)


@dataclass(frozen=True)
class ModelChoice:
    """A model's folder or Hugging Face name, and the options of `fastweights eval` that say how to run it."""

    name: str
    _: KW_ONLY
    base: str | None = None
    writes: bool = True
    window: int | None = None
    backend: Backend = "auto"
    device: str = "auto"
    dtype: str = "auto"
    code: UserCode = NO_CODE


@dataclass(frozen=True)
class EvaluatedModel:
    """A loaded model. `window` is the most tokens that it is shown at once, or None if there is no limit."""

    name: str
    model: LanguageModel
    tokenizer: PreTrainedTokenizerBase
    window: int | None
    backend: Backend

    @classmethod
    def load(cls, choice: ModelChoice) -> Self:
        model: LanguageModel
        if holds_adapter(folder := Path(choice.name)):
            model, tokenizer = AdaptedModel.load(
                folder, choice.base, choice.device, choice.dtype, choice.code
            )
            if model.window and choice.window:
                raise InputError(f"{choice.name} has its own window, of {model.window}; leave out --window")
            limit = model.position_limit
        elif choice.base is not None:
            raise InputError(f"{choice.name} is not an adapter's folder; leave out --base")
        else:
            model, tokenizer = load_named(choice.name, choice.device, choice.dtype, choice.code)
            limit = position_limit(model)
        use_backend(model, choice.backend)
        if not choice.writes:
            stop_writes(model, choice.name)
        if limit and choice.window and choice.window > limit:
            raise InputError(f"{choice.name} has only {limit} positions; lower --window")
        return cls(choice.name, model, tokenizer, choice.window or limit, choice.backend)

    def describe(self) -> dict[str, Any]:
        """The `model` field of a result file."""
        whole, adapter = self.model, {}
        if isinstance(self.model, AdaptedModel):
            whole, adapter = (
                self.model.base,
                {"adapter": {"base": self.model.identity.name, **self.model.settings}},
            )
        return {
            "name": self.name,
            "type": self.model.config.model_type,
            "parameters": sum(parameter.numel() for parameter in whole.parameters()),
            "writes": has_writes(self.model),
            "window": self.window,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "backend": self.backend,
            **adapter,
        }

    def state_is_bounded(self) -> bool:
        """Whether the model's cache stops growing, however long the text."""
        if isinstance(self.model, AdaptedModel):
            return self.model.window is not None
        return isinstance(self.model.config, Config) and self.model.config._state_is_bounded()

    def traced_blocks(self) -> list[int]:
        """The blocks that `output_traces=True` gives a trace for."""
        if isinstance(self.model, AdaptedModel):
            return self.model.settings["layers"]
        blocks = self.model.layers if isinstance(self.model, CausalLM) else ()
        return [number for number, block in enumerate(blocks) if block.has_trace]

    def start_ids(self) -> list[int]:
        """What comes before a document: the tokenizer's start token, or nothing if it has none."""
        return [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]

    def token_losses(self, document: Iterable[list[int]]) -> Iterator[Tensor]:
        """The loss in nats on each token of one document, as consecutive `[tokens]` tensors.

        The document's ids may come in pieces of any size, and the model's state is carried through them all.
        Without a start token, nothing predicts the first token, so it has no loss.
        """
        context, unread = CachedContext(self.model, self.window), self.start_ids()

        def losses(ids: list[int]) -> Tensor:
            tokens = torch.tensor([ids])
            logits = context.read(tokens[:, :-1], keep=len(ids) - 1)
            assert logits is not None
            return cross_entropies(logits[0], tokens[0, 1:].to(logits.device)).cpu()

        for piece in document:
            unread += piece
            while len(unread) > context.piece_tokens:
                # The extra token is this call's last target, and stays to be the next call's first input.
                yield losses(unread[: context.piece_tokens + 1])
                del unread[: context.piece_tokens]
        if len(unread) > 1:
            yield losses(unread)
