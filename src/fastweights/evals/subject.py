"""The model under test: one of ours, or any causal model from transformers."""

from dataclasses import dataclass
from typing import Any

from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from fastweights.common.errors import InputError
from fastweights.evals.settings import ModelChoice
from fastweights.layers.base import FastWeightLayer, has_writes
from fastweights.pretrained.anatomy import position_limit
from fastweights.pretrained.loading import load_named, use_backend


@dataclass(frozen=True)
class Subject:
    """`window` is the most tokens that the model is shown at once, if there is a limit."""

    name: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    window: int | None
    backend: str = "auto"

    @classmethod
    def load(cls, choice: ModelChoice) -> "Subject":
        model, tokenizer = load_named(choice.name, choice.device, choice.dtype)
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
        return {
            "name": self.name,
            "type": self.model.config.model_type,
            "parameters": self.model.num_parameters(),
            "writes": has_writes(self.model),
            "window": self.window,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "backend": self.backend,
        }

    def start(self) -> list[int]:
        """The token that comes before a document, if the tokenizer has one."""
        return [token for token in [self.tokenizer.bos_token_id] if token is not None]
