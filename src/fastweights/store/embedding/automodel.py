"""An encoder of any architecture, through transformers. It has the interface of `ExportedEncoder`."""

import os
from collections.abc import Iterator
from threading import Lock
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import logging

from fastweights.store.embedding.files import ModelFiles

_BATCH = 32

if hasattr(os, "register_at_fork"):
    # A forked child has none of torch's threads, and would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class AutoEncoder:
    def __init__(self, files: ModelFiles) -> None:
        if not (files.path("model.safetensors") or _has_shards(files)):
            raise files.lacking("onnx/model.onnx and no model.safetensors")
        offline = bool(files.is_folder or files.hub_failure)
        self._tokenizer = AutoTokenizer.from_pretrained(
            files.name, trust_remote_code=False, mistral_format=False, local_files_only=offline
        )
        self._tokenizer.padding_side = "right"  # Or a text's positions would depend on its batch.
        self._model = model = _model(files.name)
        self._lock = Lock()  # Each call sets the tokenizer's length, and uses all of torch's threads.
        positions = getattr(model.config, "max_position_embeddings", 0)
        # RoBERTa and MPNet count their positions from after the padding's index.
        unused = getattr(getattr(model, "embeddings", None), "padding_idx", -1) + 1
        usable = positions - unused if positions > 0 else 512
        self.most_tokens = int(min(self._tokenizer.model_max_length, usable))

    def states(self, texts: list[str], longest: int) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, len(texts), _BATCH):
            with self._lock:
                states = self._run(texts[start : start + _BATCH], longest)
            yield from enumerate(states, start)

    def prompt_length(self, prompt: str) -> int:
        with self._lock:
            ids = self._tokenizer(prompt).input_ids
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    @torch.inference_mode()
    def _run(self, texts: list[str], longest: int) -> list[np.ndarray]:
        longest = min(longest, self.most_tokens)
        batch = self._tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        states = self._model(**batch).last_hidden_state.float().numpy()
        return [each[:length] for each, length in zip(states, batch.attention_mask.sum(1), strict=True)]


def _has_shards(files: ModelFiles) -> bool:
    index = files.json("model.safetensors.index.json")
    return bool(index) and all(map(files.path, set(index["weight_map"].values())))


def _model(name: str) -> Any:
    options: dict[str, Any] = dict(trust_remote_code=False, local_files_only=True)
    config = AutoConfig.from_pretrained(name, **options)
    kind: Any = MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), AutoModel)
    kind = kind if kind.__name__.endswith("EncoderModel") else AutoModel  # T5 and its relatives have one.
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # It would print a table of the heads that an encoder does not use.
    logging.disable_progress_bar()
    try:
        model, report = kind.from_pretrained(
            name, config=config, use_safetensors=True, output_loading_info=True, **options
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    if missing := [key for key in report["missing_keys"] if not key.startswith(("pooler.", "decoder."))]:
        raise ValueError(f"its weights lack {min(missing)}")
    model = model.float().eval()
    if model.config.is_encoder_decoder:
        try:
            model(input_ids=torch.zeros(1, 2, dtype=torch.long))  # BART makes its decoder's input itself.
        except (ValueError, TypeError):
            return model.get_encoder()
    return model
