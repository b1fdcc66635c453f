"""The trained model that a run with `--init-from` starts from: one of ours, or a memory on a base.

`prepare` copies it into the new run's folder, so a resumed run does not need it.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError
from fastweights.common.integrity import check_model_files
from fastweights.lab.samples.tokenizer import byte_tokenizer, load_tokenizer
from fastweights.lab.training.adapters import stored_adapter
from fastweights.lab.training.processes import Trained
from fastweights.lab.training.settings import BYTES, Compute, TrainingSettings
from fastweights.models.presets import CONFIGS
from fastweights.models.user_code import UserCode
from fastweights.pretrained.adapter import StoredMemory, holds_adapter, holds_whole
from fastweights.pretrained.loading import check_tokenizer, load_model, load_saved_tokenizer

_TOKENIZER = "tokenizer_config.json"


def settled_by_origin(settings: TrainingSettings, given: Collection[str]) -> dict[str, Any]:
    """The settings of a new run that follow from its `init_from`. `given` names those that the user gave."""
    if holds_adapter(folder := Path(str(settings.init_from))):
        if not (base := settings.base or StoredMemory.read(folder).base.name):
            raise InputError(f"{folder} does not name its base; give it with --base")
        return {"base": base}
    if holds_whole(folder):
        raise InputError(f"{folder} holds a memory within its base; give a folder from fw.save_memory")
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds no model; give --init-from the folder of a run or a saved model")
    check_model_files(folder, "restore it from a copy")
    fields = json.loads((folder / "config.json").read_bytes())
    model = {config.model_type: name for name, config in CONFIGS.items()}.get(fields.get("model_type", ""))
    if model is None:
        raise InputError(f"{folder} is no Titans or Hope model; to give it a memory, use --base")
    if settings.base:
        raise InputError(f"{folder} is a whole model, and has no base; leave out --base")
    if (has_tokenizer := (folder / _TOKENIZER).exists()) and "tokenizer" in given:
        raise InputError(f"the model in {folder} keeps its own tokenizer; leave out --tokenizer")
    if not has_tokenizer and ("tokenizer" not in given or settings.bpe_size):
        raise InputError(
            f"{folder} has no tokenizer; name the one that it was trained with, with --tokenizer"
        )
    tokenizer = settings.tokenizer
    # Bytes need no tokenizer to be run, which is far faster.
    if has_tokenizer and load_saved_tokenizer(folder).get_vocab() != byte_tokenizer().get_vocab():
        tokenizer = str(folder)
    return {"model": model, "variant": fields.get("variant"), "tokenizer": tokenizer}


def load_origin(settings: TrainingSettings, compute: Compute) -> tuple[Trained, PreTrainedTokenizerBase]:
    """`settings` must be a new run's, as only those name code that the user has just asked for."""
    folder = Path(str(settings.init_from))
    if settings.base:
        return stored_adapter(folder, settings, compute, find_device(compute.device))
    model = load_model(folder, "cpu", "float32", UserCode(settings.memory, settings.rule, settings.mixers))
    if (folder / _TOKENIZER).exists():
        tokenizer = load_saved_tokenizer(folder)
    else:
        tokenizer = byte_tokenizer() if settings.tokenizer == BYTES else load_tokenizer(settings.tokenizer)
    try:
        check_tokenizer(tokenizer, model)
    except InputError:
        raise InputError(
            f"the tokenizer does not fit the model in {folder}; give the one that it was trained with"
        ) from None
    return model, tokenizer
