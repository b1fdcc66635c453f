"""Opening a saved model's folder. No pickle or code is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError, first_line
from fastweights.common.integrity import check_model_files
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.pretrained.loading import load_pretrained, load_weights
from fastweights.training.folder import RunFolder


def load_model(folder: Path, device: str = "auto", dtype: str = "auto") -> CausalLM:
    """The folder's model. `device` and `dtype` are as the options of those names."""
    place = find_device(device)
    with _loading(folder, "config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if not isinstance(config, Config):
            raise ValueError(f"it is a {config.model_type} model")
        return load_weights(str(folder), config, place, dtype)


def load_named(
    name: str, device: str = "auto", dtype: str = "auto"
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Any causal model and its tokenizer, for a command."""
    check_finished(Path(name))
    quiet_loading()
    return load_pretrained(name, device=device, dtype=dtype)


def quiet_loading() -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()


def load_saved_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    with _loading(folder, "tokenizer_config.json"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def check_finished(folder: Path) -> None:
    run = RunFolder(folder)
    if run.plan_file.exists() and not run.metrics_file.exists():
        raise InputError(f"the run in {folder} has not finished; run: {run.resume_command()}")


@contextmanager
def _loading(folder: Path, needed: str) -> Iterator[None]:
    check_finished(folder)
    if not (folder / needed).is_file():
        raise InputError(
            f"{folder} holds no model ({needed} is missing); give the --out of fastweights train"
        )
    quiet_loading()
    try:
        yield
    except Exception as error:  # A damaged file raises anything, and tokenizers has no class of its own.
        check_model_files(folder, f"fastweights cannot load {folder} until it is restored")
        raise InputError(
            f"cannot load {folder} ({first_line(error)}); give a whole folder from fastweights train"
        ) from None
