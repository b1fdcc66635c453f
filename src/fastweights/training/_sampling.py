"""Text from the model in a run's folder."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    TextStreamer,
    set_seed,
)
from transformers.utils import logging

from fastweights._errors import InputError, first_line
from fastweights.models._causal_lm import CausalLM
from fastweights.models._config import Config
from fastweights.training._folder import RunFolder
from fastweights.training._tokenizer import encode

_GREEDY_BELOW = 1e-6


def print_continuation(folder: Path, prompt: str, tokens: int, temperature: float, seed: int | None) -> None:
    """Prints `prompt`, then up to `tokens` more as they are made."""
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; set the terminal to UTF-8") from None
    model, tokenizer = load_model(folder)
    if seed is not None:
        set_seed(seed)
    start = [] if model.config.bos_token_id is None else [model.config.bos_token_id]
    ids = torch.tensor([start + encode(tokenizer, prompt)], device=model.device)
    if not ids.numel():
        raise InputError("this model has no start token, so it needs a prompt; give some text")
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature >= _GREEDY_BELOW else {}
    )
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        pad_token_id=tokenizer.eos_token_id,
        use_cache=True,
        streamer=TextStreamer(tokenizer, skip_special_tokens=True),
        **sampling,
    )


def load_model(folder: Path) -> tuple[CausalLM, PreTrainedTokenizerBase]:
    """The folder's model, on the GPU if there is one, and its tokenizer. No pickle or code is loaded."""
    run = RunFolder(folder)
    if run.plan_file.exists() and not run.metrics_file.exists():
        raise InputError(
            f"the run in {folder} has not finished; run: fastweights train --out {folder} --resume"
        )
    for name in ("config.json", "tokenizer_config.json"):
        if not (folder / name).is_file():
            raise InputError(
                f"{folder} holds no model ({name} is missing); give the --out of fastweights train"
            )
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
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
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"cannot load {folder} ({first_line(error)}); give a whole folder from fastweights train"
        ) from None
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), tokenizer
