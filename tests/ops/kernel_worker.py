"""A rank under `torchrun` whose first scan meets a kernel that crashes."""

import torch
import torch.distributed as dist

from fastweights.ops import backends, memory_scan
from fastweights.ops.triton import trust
from fastweights.ops.triton.check import draw_call

if __name__ == "__main__":
    trust._PROGRAM, backends._is_on_gpu = "faulty_kernels", lambda _: True
    dist.init_process_group("gloo")
    call = draw_call((32, 32), torch.float32, 5, device="cpu")
    dist.barrier()
    assert torch.equal(memory_scan(**call)[0], memory_scan(**call, backend="chunked")[0])
    dist.barrier()
    dist.destroy_process_group()
