"""Hashes that say which tensors, and which base model, a file belongs to."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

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


# MERGED: Which commit on the hub a model is from. transformers does not say, so the download cache is asked.


def commit_of(name: str, model: PreTrainedModel) -> str:
    """Empty for a model from a folder, or from another cache than the default one."""
    snapshots = _snapshots(name)
    if len(snapshots) < 2:
        return next(iter(snapshots), "")
    # The model may have been loaded at any revision. Commits often share their weights; then it is `main`.
    own = set(map(values_digest, model.parameters()))
    config = try_to_load_from_cache(name, "config.json")
    main = Path(config).parent.name if isinstance(config, str) else None

    def likeness(commit: str) -> tuple[int, bool]:
        return len(own.intersection(_digests(snapshots[commit], model.dtype))), commit == main

    return max(snapshots, key=likeness)


def at_commit(name: str, commit: str) -> str:
    """What to load `name` by: the cache's folder of `commit`, as `main` may have moved on, or else `name`."""
    snapshot = _snapshots(name).get(commit)
    return str(snapshot) if snapshot and any(snapshot.glob("tokenizer*")) else name


def _snapshots(name: str) -> dict[str, Path]:
    """The cache's folders with weights of `name`, by commit."""
    if not name or Path(name).is_dir():
        return {}
    try:
        repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    except HFValidationError:
        return {}
    weights = (file for end in ("safetensors", "bin") for file in repository.glob(f"snapshots/*/*.{end}"))
    return {file.parent.name: file.parent for file in sorted(weights)}


def _digests(snapshot: Path, dtype: torch.dtype) -> Iterator[str]:
    for file in snapshot.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118
                yield values_digest(stored.get_tensor(key).to(dtype))
