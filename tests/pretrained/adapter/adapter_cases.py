"""What the adapter's test files share."""

import torch
from helpers import perturb
from tiny_models import IDS, tiny

import fastweights as fw

SMALL = dict(dim=16, heads=2, depth=2, chunk_size=4)
ROWS = torch.tensor([IDS[:26], IDS[40:66]])
FILE = "memory_adapter.safetensors"
# Three documents, of 11, 1 and 14 tokens, packed into one of the rows.
POSITIONS = torch.cat([torch.arange(11), torch.arange(1), torch.arange(14)])[None]
BOUNDS, DOCUMENTS = torch.tensor([0, 11, 12, 26]), (POSITIONS == 0).cumsum(1)


def trained(family="llama", **options):
    """With its gates open, as after training."""
    model = fw.attach_memory(tiny(family), [0, 2], **SMALL | options)
    for name, module in model.named_modules():
        if name.endswith("memory_branch"):
            perturb(module, 0.3)
    return model


def close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-3)
