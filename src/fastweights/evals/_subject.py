"""The model under test: one of ours, or any causal model from transformers. No pickle or code is loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from fastweights._errors import InputError, first_line
from fastweights.evals._settings import ModelChoice
from fastweights.layers._learner import Learner, has_writes
from fastweights.training._processes import default_device
from fastweights.training._saved import check_finished
from fastweights.training._stream import position_limit


@dataclass(frozen=True)
class Subject:
    """`window` is the most tokens that the model is shown at once, if there is a limit."""

    name: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    window: int | None

    @classmethod
    def load(cls, choice: ModelChoice) -> "Subject":
        model, tokenizer = _load(choice.name)
        if not choice.writes:
            if not has_writes(model):
                raise InputError(f"{choice.name} has no memory that writes; leave out --no-writes")
            for module in model.modules():
                if isinstance(module, Learner):
                    module.writes = False
        limit = position_limit(model)
        if limit and choice.window and choice.window > limit:
            raise InputError(f"{choice.name} has only {limit} positions; lower --window")
        return cls(choice.name, model, tokenizer, choice.window or limit)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "type": self.model.config.model_type,
            "parameters": self.model.num_parameters(),
            "writes": has_writes(self.model),
            "window": self.window,
        }

    def start(self) -> list[int]:
        """The token that comes before a document, if the tokenizer has one."""
        return [token for token in [self.tokenizer.bos_token_id] if token is not None]


def _load(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    check_finished(Path(name))
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    device = default_device()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            config=AutoConfig.from_pretrained(name, trust_remote_code=False),
            dtype=torch.float32 if device.type == "cpu" else "auto",
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        model, report = loaded
        if report["missing_keys"] or report["mismatched_keys"]:
            raise ValueError("its weights do not fill a language model of its config.json")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not len(tokenizer.all_special_ids) < len(tokenizer) <= model.get_input_embeddings().num_embeddings:
            raise ValueError("its tokenizer is missing, or is another model's")
        if _sees_ahead(model.to(device)):
            raise ValueError("it is not causal")
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"cannot load {name} ({first_line(error)}); give the folder or Hugging Face name of a causal "
            "model with safetensors weights and a tokenizer"
        ) from None
    return model, tokenizer


@torch.inference_mode()
def _sees_ahead(model: PreTrainedModel) -> bool:
    """transformers loads an encoder as a causal model too. It would be shown every answer."""
    first, second = (model(torch.tensor([[1, last]], device=model.device)).logits[0, 0] for last in (2, 3))
    return bool((first - second).abs().max() > 1e-2 * first.float().std())
