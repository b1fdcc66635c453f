"""`--backend`. It is checked before any work starts, and a refusal is worded for the command line."""

import re

import torch
from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.models.backend import running_backend, set_backend
from fastweights.models.base import CausalLM
from fastweights.ops.backends import Backend


def use_backend(model: PreTrainedModel, backend: Backend, device: torch.device | None = None) -> None:
    """Puts `model`, which may be anyone's, on `backend`. It will run on `device`, or else where it is."""
    if backend == "auto":
        return
    try:
        if isinstance(model, CausalLM):
            model.memory_backend = backend
        else:
            set_backend(model, backend)
        running_backend(model, device or model.device, model.dtype)
    except ValueError as error:
        raise InputError(re.sub(r"use backend=.*", "leave out --backend", str(error))) from None
