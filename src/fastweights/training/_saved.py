"""Opening a saved model's folder. No pickle or code is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import logging

from fastweights._errors import InputError, first_line
from fastweights.models._causal_lm import CausalLM
from fastweights.models._config import Config
from fastweights.training._folder import RunFolder
from fastweights.training._processes import default_device


def load_model(folder: Path) -> CausalLM:
    """The folder's model, on the GPU if there is one."""
    with _loading(folder, "config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if not isinstance(config, Config):
            raise ValueError(f"it is a {config.model_type} model")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        model, report = loaded
        if any(report.values()):
            raise ValueError("its weights are from another model than its config.json")
    return model.to(default_device())


def load_saved_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    with _loading(folder, "tokenizer_config.json"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def check_finished(folder: Path) -> None:
    run = RunFolder(folder)
    if run.plan_file.exists() and not run.metrics_file.exists():
        raise InputError(
            f"the run in {folder} has not finished; run: fastweights train --out {folder} --resume"
        )


@contextmanager
def _loading(folder: Path, needed: str) -> Iterator[None]:
    check_finished(folder)
    if not (folder / needed).is_file():
        raise InputError(
            f"{folder} holds no model ({needed} is missing); give the --out of fastweights train"
        )
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"cannot load {folder} ({first_line(error)}); give a whole folder from fastweights train"
        ) from None
