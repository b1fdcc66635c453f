"""Running a module whose weights accelerate keeps on a disk or on another device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelerate.utils import align_module_device, has_offloaded_params
from torch import nn


def is_dispatched(model: nn.Module) -> bool:
    """Whether accelerate places this model's weights, as it does under a `device_map`."""
    return "_hf_hook" in vars(model)


@contextmanager
def weights_loaded(*modules: nn.Module) -> Iterator[None]:
    """Inside the block, all the weights of `modules` are present.

    accelerate loads a submodule's weights only while it is called. A memory uses some without a call.
    """
    with ExitStack() as stack:
        for part in filter(has_offloaded_params, nn.ModuleList(modules).modules()):
            stack.enter_context(align_module_device(part))
            # Otherwise its hook would drop the weights again at the end of a call.
            stack.callback(setattr, part._hf_hook, "offload", True)
            part._hf_hook.offload = False
        yield
