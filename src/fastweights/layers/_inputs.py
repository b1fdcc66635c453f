"""Checks that the layers share."""

from typing import Any, Literal

from torch import Tensor

from fastweights.ops._scan import check_sizes

PlainBackend = Literal["auto", "chunked", "reference"]


def check_heads(dim: int, heads: int) -> None:
    check_sizes(dim=dim, heads=heads)
    if dim % heads:
        raise ValueError(f"the width {dim} does not divide into {heads} heads; use a multiple of {heads}")


def check_input(x: Tensor, dim: int) -> None:
    if x.ndim != 3 or x.shape[-1] != dim:
        raise ValueError(f"the input must be [batch, time, {dim}], got {list(x.shape)}")


def check_state(state: Any, owner: str, rows: int) -> None:
    """Raises unless `state` has `rows` rows, and is from a layer with the settings that `owner` lists."""
    if getattr(state, "_owner", None) != owner:
        maker = getattr(state, "_owner", type(state).__name__)
        raise ValueError(
            f"the state is from another model ({maker}), not this one ({owner}); "
            "pass a state that this model returned, or None to start afresh"
        )
    if state._rows() != rows:
        raise ValueError(
            f"the state has {state._rows()} rows but the input has {rows}; choose rows with state.select"
        )
