"""Making a memory and peft's adapters train and save together, whichever is added first.

peft freezes all that is not its own, and leaves it out of its checkpoints, unless a config lists it in
`modules_to_save`. So the branches are listed there:

- If peft came first, `attach_memory` calls `share_with_adapters`.
- If the memory came first, `get_peft_model` calls nothing of ours. So `_on_wrapping`, a hook that torch calls
  whenever any module gains a submodule, notices peft wrapping a model that has a memory.

peft is optional, so nothing here imports it before the caller has.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fastweights.pretrained.adapter.calls import BRANCH, Branch, by_name


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. Any other model is itself."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"give a loaded transformers model, not a {type(model).__name__}")
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def share_with_adapters(model: Any, attention: list[nn.Module]) -> None:
    """Hands new branches to the adapters that `model` already has, as if their configs had listed them."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    first, *others = model.peft_config
    # Prompt tuning adds no layer, so there only the `PeftModel` knows which adapter is active.
    active = next((m for m in model.modules() if isinstance(m, BaseTunerLayer)), model).active_adapters
    for module in attention:
        wrapper = ModulesToSaveWrapper(module.get_submodule(BRANCH), first)
        for name in others:
            wrapper.update(name)
        wrapper.set_adapter(active[:1])
        module.add_module(BRANCH, wrapper.train(module.training))
    for config in model.peft_config.values():
        _list_branches(config)
    for wrapper in model.modules():
        for name, child in wrapper.named_children():
            _on_wrapping(wrapper, name, child)  # For the adapters that are added later.


def branch_in_use(holder: Any) -> Branch:
    """The branch that runs in `holder`, which is a branch or peft's wrapper around one.

    The wrapper has a copy for each adapter, and the original for when the adapters are disabled.
    """
    if isinstance(holder, Branch):
        return holder
    active = [] if holder.disable_adapters else holder.active_adapters
    return holder.modules_to_save[active[0]] if active else holder.original_module


def base_modules(module: nn.Module) -> Iterator[nn.Module]:
    """`module` and its submodules, without the branches and without what peft added."""
    children = dict(module.named_children())
    if (wrapped := children.get("base_layer", children.get("original_module"))) is not None:
        yield from base_modules(wrapped)
        return
    yield module
    for name, child in children.items():
        if name != BRANCH:
            yield from base_modules(child)


def _list_branches(config: Any) -> None:
    if BRANCH not in (listed := getattr(config, "modules_to_save", None) or []):
        config.modules_to_save = [*listed, BRANCH]


def _add_adapter(parent: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the `method` by which a tuner adds LoRA and its like, or a `PeftModel` adds prompts."""
    add = getattr(type(parent), method)
    call = by_name(add, (parent, *args), kwargs)
    config = call.get("peft_config") or parent.peft_config[call["adapter_name"]]
    if not config.inference_mode:  # Loaded for inference, it holds what its config lists, and no more.
        _list_branches(config)
    return add(parent, *args, **kwargs)


def _on_wrapping(parent: Any, name: str, child: nn.Module | None) -> None:
    """If `parent` is peft's and `child` has a memory, makes `parent` list the branches in new adapters."""
    if name not in ("model", "base_model") or child is None or not (peft := sys.modules.get("peft")):
        return
    from peft.tuners.tuners_utils import BaseTuner

    tunes = isinstance(parent, BaseTuner)
    prompts = isinstance(parent, peft.PeftModel) and not isinstance(child, BaseTuner)
    if (tunes or prompts) and any(isinstance(module, Branch) for module in child.modules()):
        method = "inject_adapter" if tunes else "add_adapter"
        setattr(parent, method, partial(_add_adapter, parent, method))


register_module_module_registration_hook(_on_wrapping)
