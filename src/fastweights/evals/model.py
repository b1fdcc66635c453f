"""The model that an evaluation measures: one of ours, or any causal model from transformers.

`ModelChoice` is what the command line asked for. `EvaluatedModel` is that model, loaded with its tokenizer.
"""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.layers.base import FastWeightLayer, has_writes
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.ops.backends import Backend
from fastweights.pretrained.anatomy import position_limit
from fastweights.pretrained.context import CachedContext
from fastweights.pretrained.loading import load_named, use_backend


@dataclass(frozen=True)
class ModelChoice:
    """A model's folder or Hugging Face name, and the options of `fastweights eval` that say how to run it."""

    name: str
    _: KW_ONLY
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
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    window: int | None
    backend: Backend

    @classmethod
    def load(cls, choice: ModelChoice) -> Self:
        model, tokenizer = load_named(choice.name, choice.device, choice.dtype, choice.code)
        use_backend(model, choice.backend)
        if not choice.writes:
            if not has_writes(model):
                raise InputError(f"{choice.name} has no memory that writes; leave out --no-writes")
            for module in model.modules():
                if isinstance(module, FastWeightLayer):
                    module.writes = False
        limit = position_limit(model)
        if limit and choice.window and choice.window > limit:
            raise InputError(f"{choice.name} has only {limit} positions; lower --window")
        return cls(choice.name, model, tokenizer, choice.window or limit, choice.backend)

    def describe(self) -> dict[str, Any]:
        """The `model` field of a result file."""
        return {
            "name": self.name,
            "type": self.model.config.model_type,
            "parameters": self.model.num_parameters(),
            "writes": has_writes(self.model),
            "window": self.window,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "backend": self.backend,
        }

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
            return F.cross_entropy(logits[0], tokens[0, 1:].to(logits.device), reduction="none").cpu()

        for piece in document:
            unread += piece
            while len(unread) > context.piece_tokens:
                # The extra token is this call's last target, and stays to be the next call's first input.
                yield losses(unread[: context.piece_tokens + 1])
                del unread[: context.piece_tokens]
        if len(unread) > 1:
            yield losses(unread)
