"""A model's published ONNX file, on ONNX Runtime. It needs no torch, and starts ten times sooner."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from fastweights.store.encoders.files import ModelFiles

# Exports that are published apart from their model, each tested against it.
_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
# These count their positions from after the padding's index.
_SKIP_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}
# The tokens of one call of the model, with their padding. More gain little, and take more memory.
_RUN = 256
_THREADS = min(4, os.cpu_count() or 1)


def find_export(files: ModelFiles) -> Path | None:
    """The model's ONNX file, where sentence-transformers or Optimum would have put it."""
    if not files.path("tokenizer.json"):
        return None
    names = ("onnx/model.onnx", "model.onnx")
    if own := next(filter(None, map(files.local, names)), None):
        return _with_weights(files, own)
    if not files.is_folder and files.name in _EXPORTS:
        return ModelFiles(_EXPORTS[files.name]).path(names[0])
    own = next(filter(None, map(files.path, names)), None)
    return own and _with_weights(files, own)


def _with_weights(files: ModelFiles, file: Path) -> Path:
    """A model of over 2 GB has only its graph in `file`, and its weights beside it."""
    if file.stat().st_size < 10**7:
        files.path("onnx/model.onnx_data" if file.parent.name == "onnx" else "model.onnx_data")
    return file


class ExportedEncoder:
    def __init__(self, files: ModelFiles, export: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(files.path("tokenizer.json")))
        self._tokenizer.no_padding()
        config = files.json("config.json")
        positions = config.get("max_position_embeddings") or 512
        if config.get("model_type") in _SKIP_POSITIONS:
            positions -= config.get("pad_token_id", 1) + 1
        stated = (files.json("tokenizer_config.json") or {}).get("model_max_length")
        self.most_tokens = int(min(positions, stated or positions))
        self._session = _session(export)
        outputs = {each.name for each in self._session.get_outputs()}
        self._output = "token_embeddings" if "token_embeddings" in outputs else "last_hidden_state"
        self._run([[0]])  # An export with other inputs or outputs fails now.

    def states(self, texts: list[str], longest: int) -> list[np.ndarray]:
        """`[tokens, dim]` for each text, which is cut to `longest` tokens."""
        self._tokenizer.enable_truncation(min(longest, self.most_tokens))
        runs: list[list[list[int]]] = []
        for ids in (self._tokenizer.encode(text).ids or [0] for text in texts):
            if not runs or max(map(len, [*runs[-1], ids])) * (len(runs[-1]) + 1) > _RUN:
                runs.append([])
            runs[-1].append(ids)
        if len(runs) == 1:
            return self._run(runs[0])
        with ThreadPoolExecutor(_THREADS) as pool:
            return [states for run in pool.map(self._run, runs) for states in run]

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's first tokens belong to `prompt`."""
        special = self._tokenizer.encode(prompt).special_tokens_mask
        return len(special) - special[-1]

    def _run(self, texts: list[list[int]]) -> list[np.ndarray]:
        lengths = np.array(list(map(len, texts)))
        positions = np.tile(np.arange(lengths.max()), (len(texts), 1))
        mask, ids = positions < lengths[:, None], np.zeros_like(positions)
        ids[mask] = np.concatenate(texts)
        known = dict(input_ids=ids, attention_mask=mask, token_type_ids=0 * ids, position_ids=positions)
        inputs = {each.name: known[each.name].astype(np.int64) for each in self._session.get_inputs()}
        states = self._session.run([self._output], inputs)[0].astype(np.float32, copy=False)
        return [each[:length] for each, length in zip(states, lengths, strict=True)]


def _session(export: Path) -> Any:
    # As it is imported, ONNX Runtime would store an id for this device, and start to report to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Some builds for Windows ignore the variable.
    options = onnxruntime.SessionOptions()
    # A forked child has none of the session's threads, and would wait for them for ever. So the session gets
    # none, and `states` has threads that end with the call.
    options.intra_op_num_threads = 1
    # Both keep buffers for each length of text that they have seen.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    options.log_severity_level = 4  # Its errors are raised too.
    return onnxruntime.InferenceSession(export, options, providers=["CPUExecutionProvider"])
