"""Models that keep learning while they read."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastweights import memories, ops, optim, testing
    from fastweights.assistant import Assistant
    from fastweights.layers import NeuralMemory, writes_disabled
    from fastweights.models import HopeConfig, HopeForCausalLM, TitansConfig, TitansForCausalLM
    from fastweights.optim import describe_levels
    from fastweights.pretrained.adapter import attach_memory, load_memory, save_memory
    from fastweights.pretrained.conversion import convert
    from fastweights.reader import Reader
    from fastweights.states import load_state, save_state
    from fastweights.store import AgentMemory

__all__ = [
    "AgentMemory",
    "Assistant",
    "HopeConfig",
    "HopeForCausalLM",
    "NeuralMemory",
    "Reader",
    "TitansConfig",
    "TitansForCausalLM",
    "attach_memory",
    "convert",
    "describe_levels",
    "load_memory",
    "load_state",
    "memories",
    "ops",
    "optim",
    "save_memory",
    "save_state",
    "testing",
    "writes_disabled",
]

# Exports load on first use, so that the command line starts without torch.
_SUBPACKAGES = (
    "ops",
    "layers",
    "memories",
    "models",
    "optim",
    "reader",
    "store",
    "assistant",
    "testing",
    "data",
)
_HOMES = {
    "NeuralMemory": "layers",
    "writes_disabled": "layers",
    "TitansConfig": "models",
    "TitansForCausalLM": "models",
    "HopeConfig": "models",
    "HopeForCausalLM": "models",
    "describe_levels": "optim",
    "Reader": "reader",
    "attach_memory": "pretrained.adapter",
    "load_memory": "pretrained.adapter",
    "save_memory": "pretrained.adapter",
    "convert": "pretrained.conversion",
    "load_state": "states",
    "save_state": "states",
    "AgentMemory": "store",
    "Assistant": "assistant",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBPACKAGES, *_HOMES})
