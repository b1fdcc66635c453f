"""Where a model's weights are, and arithmetic that repeats bit for bit on a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Lock

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.common.errors import InputError


def running_device(module: nn.Module) -> torch.device:
    """Where `module` computes. The weights of an offloaded one are there only during a call."""
    return next(loaded_parameters(module.modules())).device


def loaded_parameters(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Each module's own parameters. Offloaded ones are fetched, a module at a time."""
    for module in modules:
        with align_module_device(module):
            parameters = list(module.parameters(recurse=False))
        _check_loaded(parameters)
        yield from parameters


def check_resident(model: PreTrainedModel) -> None:
    if any(map(has_offloaded_params, model.modules())):
        raise InputError(
            "a reader cannot use an offloaded model, as its backward pass holds all the weights at once; "
            "load it with a device_map that offloads nothing to the disk or the CPU"
        )
    _check_loaded(model.parameters())


def _check_loaded(parameters: Iterable[Tensor]) -> None:
    if any(parameter.is_meta for parameter in parameters):
        raise InputError("some of the model's weights are on the meta device; load them first")


def repeats_itself(device: torch.device) -> bool:
    """Whether the default kernels add in a fixed order. A GPU's add in the order in which threads finish."""
    return device.type == "cpu"


class _DeterministicAlgorithms:
    """torch's switch is one for the process, so it stays on until the last thread is done with it."""

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._was_on = self._warned_only = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_on = torch.are_deterministic_algorithms_enabled()
                self._warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
                if not self._was_on:
                    # An operation with no such form should cost `verify`, and not the read.
                    torch.use_deterministic_algorithms(True, warn_only=True)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.use_deterministic_algorithms(self._was_on, warn_only=self._warned_only)


DETERMINISTIC_ALGORITHMS = _DeterministicAlgorithms()


@contextmanager
def plain_attention(model: PreTrainedModel) -> Iterator[None]:
    """Attention as matrix products. The backward passes of the fused kernels do not repeat their bits."""
    before = model.config.get_text_config()._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)
