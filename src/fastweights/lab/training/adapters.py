"""The model of a run with `--base`: a frozen pretrained model, and the memory that is attached to it."""

import inspect
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase, set_seed

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError
from fastweights.common.terminal import warn
from fastweights.lab.training.loop import training_dtype
from fastweights.lab.training.settings import Compute, TrainingSettings
from fastweights.models.base import CausalLM
from fastweights.pretrained.adapter import AdaptedModel, attach_memory, holds_adapter, identify_base
from fastweights.pretrained.anatomy import has_recurrent_layers
from fastweights.pretrained.loading import load_named, use_backend

# The arguments of `attach_memory` that `--set` takes.
_SETTABLE = [
    name for name in inspect.signature(attach_memory).parameters if name not in ("model", "freeze", "slots")
]
# Without a window, attention would do the memory's work.
_DEFAULT_WINDOW = 128


def new_adapter(settings: TrainingSettings, compute: Compute) -> tuple[AdaptedModel, PreTrainedTokenizerBase]:
    """The run's base with a new memory, and its tokenizer."""
    name, arguments = str(settings.base), dict(settings.changes)
    arguments.setdefault("window", _DEFAULT_WINDOW)
    for setting in arguments:
        if setting not in _SETTABLE:
            raise InputError(
                f"with --base, --set cannot change {setting!r}; choose from {', '.join(_SETTABLE)}"
            )
    if arguments["window"] is None:
        raise InputError("a run with --base needs a window; to let attention see all, set it to --length")
    if isinstance(arguments.get("layers"), int):
        arguments["layers"] = [arguments["layers"]]
    if holds_adapter(Path(name)):
        raise InputError(f"{name} is an adapter; give --base its base, or go on with --init-from")

    device = find_device(compute.device)
    base, tokenizer = load_named(name, str(device), _dtype_name(compute, device))
    if isinstance(base, CausalLM) or has_recurrent_layers(base):
        raise InputError(
            f"a window cannot hold the recurrent layers of {name}; give a --base that has only attention"
        )
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer of {name} has no eos_token to separate documents; give it one")
    identity = identify_base(name, base)
    set_seed(settings.seed)
    try:
        attach_memory(base, **arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{error}; see --base and --set") from None
    model = AdaptedModel(base, identity)
    use_backend(model, compute.backend)
    if (longest := settings.length * settings.carry) <= arguments["window"]:
        warn(
            f"attention sees the whole of a sample of {longest} tokens, so the memory has little to learn; "
            "raise --length, or lower window with --set"
        )
    return model, tokenizer


def stored_adapter(
    folder: Path, settings: TrainingSettings, compute: Compute, device: torch.device
) -> tuple[AdaptedModel, PreTrainedTokenizerBase]:
    """The run's base on `device`, with the memory that is in `folder`, and the base's tokenizer."""
    model, tokenizer = AdaptedModel.load(folder, settings.base, str(device), _dtype_name(compute, device))
    use_backend(model, compute.backend)
    return model, tokenizer


def _dtype_name(compute: Compute, device: torch.device) -> str:
    return str(training_dtype(compute.dtype, device)).removeprefix("torch.")
