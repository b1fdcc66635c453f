"""Hashes that say which tensors, and which base model, a file belongs to."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_SLICE = 1 << 22


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def ids_digest(ids: Iterable[int]) -> str:
    return text_digest("ids:" + ",".join(map(str, ids)))


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Of names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def values_digest(tensor: Tensor) -> str:
    """Of values alone, so loading in a wider type changes nothing."""
    digest = hashlib.sha256()
    for part in tensor.detach().flatten().split(_SLICE):
        digest.update(part.to("cpu", torch.float32).numpy().data)
    return digest.hexdigest()


def weights_digest(parameters: Iterable[Tensor]) -> str:
    """Of the set of values, which transformers' renaming and tying do not change."""
    return text_digest(" ".join(sorted(set(map(values_digest, parameters)))))
