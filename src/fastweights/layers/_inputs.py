"""Checks that the layers share."""

from typing import Any

from torch import Tensor

from fastweights.ops._scan import check_sizes


def check_heads(dim: int, heads: int) -> None:
    check_sizes(dim=dim, heads=heads)
    if dim % heads:
        raise ValueError(f"the width {dim} does not divide into {heads} heads; use a multiple of {heads}")


def check_input(x: Tensor, dim: int) -> None:
    if x.ndim != 3 or x.shape[-1] != dim:
        raise ValueError(f"the input must be [batch, time, {dim}], got {list(x.shape)}")


def check_state(state: Any, kind: type, owner: str) -> None:
    """Raises unless `state` was made by a layer of this `kind` with the settings that `owner` lists."""
    if not isinstance(state, kind) or state._owner != owner:
        maker = getattr(state, "_owner", type(state).__name__)
        raise ValueError(
            f"the state is from another model ({maker}), not this one ({owner}); "
            "pass a state that this model returned, or None to start afresh"
        )
