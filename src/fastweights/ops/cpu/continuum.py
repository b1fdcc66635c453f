"""A continuum's reads for one decoded token. `layers/continuum.py` has the equations. Widths are free."""

from fastweights.ops.cpu.elementwise import activate, clear, scale, sigmoid
from fastweights.ops.cpu.launch import for_each_task
from fastweights.ops.cpu.rows import add_row_product, dot_each, normalize_row
from fastweights.ops.cpu.vectors import Array, array_at, local, round_up


@for_each_task
def read_levels(
    row: int,
    x: Array,
    levels: Array,
    width: int,
    shares_at: int,
    epsilon: float,
    y: Array,
    keys: Array,
    lr: Array,
) -> None:
    """Adds the levels' reads to `y`, and fills `keys` with their inputs.

    Args:
        x, y: `[batch, 1, dim]`. `keys` has such an array for each level.
        levels: for each, the addresses of its norm's weight, its rate's weight and bias, and its matrices.
        width: their hidden size.
        shares_at: the address of the levels' shares if they run side by side, and 0 if in sequence.
        lr: `[levels, batch, 1, 1]`, the largest rates. Each is multiplied by its gate.
    """
    (batch, _, dim), shares = x.shape, array_at(shares_at, x, len(levels))
    hidden, logit = local(x, round_up(width)), local(x, 1)
    for i, (norm_at, rate_at, bias_at, up_at, down_at) in enumerate(levels):
        key = keys[i, row, 0]
        for j in range(dim):
            key[j] = x[row, 0, j] if shares_at else x[row, 0, j] + y[row, 0, j]
        normalize_row(key, key, norm_at, epsilon)
        dot_each(logit, array_at(rate_at, x, 1, dim), key, False)
        lr[i, row, 0, 0] *= sigmoid(logit[0] + array_at(bias_at, x, 1)[0])

        clear(hidden)
        add_row_product(hidden, key, array_at(up_at, x, batch, dim, width)[row])
        activate(hidden, hidden)
        if shares_at:
            scale(hidden, hidden, shares[i])
        add_row_product(y[row, 0], hidden, array_at(down_at, x, batch, width, dim)[row])
