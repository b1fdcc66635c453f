"""Kernels that are wrong on purpose. As a program, this is the check with one that crashes."""

import json
import os
import resource
import sys

import triton
import triton.language as tl

from fastweights.ops.triton import check, reads, step, tables, writes
from fastweights.ops.triton.tiles import store_rows
from fastweights.ops.triton.writes import retreat


@triton.jit
def retreat_without_momentum(rows, layer, reading, dD, dS, after, last, PARTS: tl.constexpr):
    return retreat(rows, layer, reading, dD, 0 * dS, after, last, PARTS)


@triton.jit
def store_nan_in_one_row(vectors, rows, tile):
    store_rows(vectors, rows, tl.where(rows == 3, float("nan"), tile))


@triton.jit
def times_a_little_more(x, W):
    return 1.01 * tl.sum(x[:, None] * W, 0)


@triton.jit
def store_far_away(places, chunks, heads, gates, shares, ending):
    tl.store(shares.writes + (1 << 58), 0.0)


# Each as the arguments of `setattr`.
WRONG_GRADIENT = writes, "retreat", retreat_without_momentum
WRONG_STEP = step, "_times", times_a_little_more
NAN = reads, "store_rows", store_nan_in_one_row

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open("children.jsonl", "a") as log:  # noqa: PTH123
        print(json.dumps(list(os.environ)), file=log)
    tables.unroll = store_far_away
    check.main(*sys.argv[1:])
