"""Running a module whose weights accelerate keeps on a disk or on another device.

accelerate is not in the default install. But whoever has an offloaded model has it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch import nn


def is_dispatched(model: nn.Module) -> bool:
    """Whether accelerate places this model's weights, as it does under a `device_map`."""
    return "_hf_hook" in vars(model)


def is_offloaded(module: nn.Module) -> bool:
    """Whether the module's own weights are fetched for each call."""
    return getattr(vars(module).get("_hf_hook"), "offload", False)


def own_weights_loaded(module: nn.Module) -> AbstractContextManager[None]:
    """Inside the block, the module's own weights are present. Those of its submodules may not be."""
    if not is_offloaded(module):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


@contextmanager
def weights_loaded(*modules: nn.Module) -> Iterator[None]:
    """Inside the block, all the weights of `modules` are present.

    accelerate loads a submodule's weights only while it is called. A memory uses some without a call.
    """
    with ExitStack() as stack:
        for part in filter(is_offloaded, nn.ModuleList(modules).modules()):
            stack.enter_context(own_weights_loaded(part))
            # Otherwise its hook would drop the weights again at the end of a call.
            stack.callback(setattr, part._hf_hook, "offload", True)
            vars(part)["_hf_hook"].offload = False
        yield
