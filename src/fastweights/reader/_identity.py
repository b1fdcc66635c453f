"""Hashes that say which tensors, and which base model, a file belongs to."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_SLICE = 1 << 22


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Of names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_digest(parameters: Iterable[Tensor]) -> str:
    """Of values alone. Loading in a wider type changes nothing, nor does transformers renaming or tying."""
    digests = set()
    for parameter in parameters:
        digest = hashlib.sha256()
        for part in parameter.detach().flatten().split(_SLICE):
            digest.update(part.to("cpu", torch.float32).numpy().data)
        digests.add(digest.hexdigest())
    return text_digest(" ".join(sorted(digests)))
