"""Telling which model and which tensors a stored file belongs to.

A memory is meaningful only on the base model that it was made with. So its files hold SHA-256 digests of
that model's weights and, for a model from the Hugging Face hub, the commit. The digests are part of the
stored formats: changing how one is computed would lock users out of their files.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError, safe_open
from torch import Tensor

if TYPE_CHECKING:  # A layer's state is saved without transformers.
    from transformers import PreTrainedModel

from fastweights.common.integrity import text_digest

# A weight is hashed this many numbers at a time, so that its float32 copy stays small.
_SLICE = 1 << 22


def ids_digest(ids: Iterable[int]) -> str:
    return text_digest("ids:" + ",".join(map(str, ids)))


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """A digest of the tensors' names, types, shapes and bytes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def values_digest(tensor: Tensor) -> str:
    """A digest of the values as float32, so a bfloat16 weight that is loaded in float32 has the same."""
    digest = hashlib.sha256()
    for part in tensor.detach().flatten().split(_SLICE):
        digest.update(part.to("cpu", torch.float32).numpy().data)
    return digest.hexdigest()


def weights_digest(parameters: Iterable[Tensor]) -> str:
    """A digest of a model's weights as a set, so transformers may rename, reorder or tie them."""
    return text_digest(" ".join(sorted(set(map(values_digest, parameters)))))


# The hub's commit. A loaded model does not say which one it is from, so the download cache is asked.


def commit_of(name: str, model: "PreTrainedModel") -> str:
    """The cached commit of `name` whose weights are most like those of `model`.

    It is "" for a model from a folder, or from another cache than the default one.
    """
    snapshots = _snapshots(name)
    if len(snapshots) < 2:
        return next(iter(snapshots), "")
    # The model may have been loaded at any revision. Commits often share their weights, and `main` wins ties.
    own = set(map(values_digest, model.parameters()))
    config = try_to_load_from_cache(name, "config.json")
    main = Path(config).parent.name if isinstance(config, str) else None

    def likeness(commit: str) -> tuple[int, bool]:
        stored: set[str] = set()
        for file in snapshots[commit].glob("*.safetensors"):
            with suppress(OSError, SafetensorError), safe_open(file, "pt") as weights:
                for key in weights.keys():  # noqa: SIM118
                    stored.add(values_digest(weights.get_tensor(key).to(model.dtype)))
        return len(own & stored), commit == main

    return max(snapshots, key=likeness)


def at_commit(name: str, commit: str) -> str:
    """The cache's folder of `name` at `commit`, as `main` may have moved on. Without one, `name` itself."""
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
