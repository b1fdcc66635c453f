"""Faults that only a GPU would show: races between threads or programs, and accesses out of bounds.

The interpreter runs one program at a time, and a whole tile at once. So these tests judge its addresses.
"""

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE, draw_call
from torch.utils._pytree import tree_leaves

from fastweights.ops.triton.check import results

triton = pytest.importorskip("triton")
interpreter = pytest.importorskip("triton.runtime.interpreter")
tl = triton.language

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it needs the interpreter")


class Watcher:
    def launch(self, arguments):
        storages = [x.untyped_storage() for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        self.starts, self.sizes = np.array([(s.data_ptr(), s.nbytes()) for s in storages]).T
        self.loaded, self.stored, self.others_loaded, self.others_stored = set(), set(), set(), set()

    def start_program(self):
        self.others_loaded |= self.loaded
        self.others_stored |= self.stored
        self.loaded, self.stored = set(), set()
        self.barrier()

    def barrier(self):
        self.recent_loads, self.recent_stores = [], set()

    def load(self, tile):
        addresses = self._touch(tile)
        self.loaded |= addresses
        self.recent_loads.append((tile, addresses))

    def store(self, tile):
        addresses = self._touch(tile)
        assert len(addresses) == len(tile), "two threads store to one address"
        assert addresses.isdisjoint(self.others_loaded), "another program loads this"
        # A store to the one tile loaded is taken for an update in place, which waits for that load.
        loads = [loaded for loaded, seen in self.recent_loads if not addresses.isdisjoint(seen)]
        assert len(loads) <= 1 and all(np.array_equal(x, tile) for x in loads), "no barrier after a load"
        self.stored |= addresses
        self.recent_stores |= addresses

    def _touch(self, tile):
        offsets = tile[:, None] - self.starts
        assert ((offsets >= 0) & (offsets < self.sizes)).all(0).any(), "out of bounds"
        addresses = set(tile.tolist())
        assert addresses.isdisjoint(self.recent_stores), "no barrier after a store"
        assert addresses.isdisjoint(self.others_stored), "another program stores this"
        return addresses


@pytest.fixture(autouse=True)
def watched(monkeypatch, tuned_interpreter):
    def before(owner, name, hook):
        method = getattr(owner, name)

        def hooked(self, *arguments, **options):
            hook(*arguments)
            return method(self, *arguments, **options)

        monkeypatch.setattr(owner, name, hooked)

    def active(pointers, mask):
        return pointers.data[mask.data.astype(bool)].astype(np.int64)

    watcher, builder = Watcher(), interpreter.InterpreterBuilder
    before(interpreter.GridExecutor, "__call__", lambda *arguments: watcher.launch(arguments))
    before(builder, "set_grid_idx", lambda *_: watcher.start_program())
    before(builder, "create_barrier", watcher.barrier)
    before(builder, "create_masked_load", lambda at, mask, *_: watcher.load(active(at, mask)))
    before(builder, "create_masked_store", lambda at, _, mask, *__: watcher.store(active(at, mask)))
    return watcher


@pytest.mark.parametrize("sizes", [(64, 64), (32, 64, 32)], ids=str)
@pytest.mark.parametrize("time", [1, 20])
@pytest.mark.slow
def test_no_kernel_races_or_leaves_its_buffers(sizes, time, watched):
    """The first row resumes a document, and has plain chunks. The second starts two, and ends early."""
    call = draw_call(sizes, torch.float32, time, batch=2, chunk_size=8)
    mask, reset = torch.ones(2, time, dtype=torch.bool), torch.zeros(2, time, dtype=torch.bool)
    mask[1, 9:], reset[1, :9:5] = False, True
    results(call | dict(mask=mask, reset=reset), "triton", gradients=time > 1)
    assert watched.others_stored


@triton.jit
def faulty(x, y, FAULT: tl.constexpr):
    i = tl.arange(0, 4)
    own = tl.program_id(0) * 4 + i
    value = tl.load(x + own + (FAULT == "out of bounds"))
    if FAULT == "no barrier after a load":
        tl.store(x + (own ^ 1), value)
    if FAULT == "another program loads":
        tl.store(x + own, tl.load(x + 4 + i), tl.program_id(0) == 1)
    tl.store(y + (i if FAULT == "another program stores" else own), value)
    if FAULT != "no barrier after a store":
        tl.debug_barrier()
    tl.load(y + own)


@pytest.mark.parametrize(
    "fault",
    [
        "out of bounds",
        "no barrier after a load",
        "no barrier after a store",
        "another program loads",
        "another program stores",
    ],
)
def test_the_watcher_finds_each_fault(fault):
    faulty[2,](torch.zeros(8), torch.zeros(8), "none")
    with pytest.raises(interpreter.InterpreterError, match=fault):
        faulty[2,](torch.zeros(8), torch.zeros(8), fault)
