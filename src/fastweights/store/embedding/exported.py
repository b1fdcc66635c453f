"""A model's published ONNX file, on ONNX Runtime. It needs no torch, and starts ten times sooner."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from threading import Lock

import numpy as np
from tokenizers import Tokenizer

from fastweights.store.embedding.files import ModelFiles
from fastweights.store.embedding.runtime import Workers, session

# Exports that are published apart from their model, each tested against it.
_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
# These count their positions from after the padding's index.
_SKIP_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}
# The most tokens in one call of the model, with their padding. More would not stay in the cache.
_RUN = 512
# A call reads all of the weights, which takes about as long as this many tokens do.
_CALL = 16
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(16, _CORES)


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
    """Threads can share it."""

    def __init__(self, files: ModelFiles, export: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(files.path("tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizing = Lock()
        config = files.json("config.json")
        positions = config.get("max_position_embeddings") or 512
        if config.get("model_type") in _SKIP_POSITIONS:
            positions -= config.get("pad_token_id", 1) + 1
        stated = (files.json("tokenizer_config.json") or {}).get("model_max_length")
        self.most_tokens = int(min(positions, stated or positions))
        self._session = session(export)
        outputs = {each.name for each in self._session.get_outputs()}
        self._output = "token_embeddings" if "token_embeddings" in outputs else "last_hidden_state"
        self._run([[0]])  # An export with other inputs or outputs fails now.

    def states(self, texts: list[str], longest: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each text's index and its `[tokens, dim]`, in any order. A text is cut to `longest` tokens."""
        with self._tokenizing:
            self._tokenizer.enable_truncation(min(longest, self.most_tokens))
            ids = [self._tokenizer.encode(text).ids or [0] for text in texts]

        def run(indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
            return zip(indices, self._run([ids[index] for index in indices]), strict=True)

        runs = _runs(list(map(len, ids)))
        if len(runs) == 1 or THREADS == 1:
            yield from chain.from_iterable(map(run, runs))
        else:
            with Workers(THREADS) as pool:
                yield from chain.from_iterable(pool.map(run, runs))

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's first tokens belong to `prompt`."""
        with self._tokenizing:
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


def _runs(lengths: list[int]) -> list[list[int]]:
    """The indices of the texts of each call, longest first. A call's padding costs less than a call."""
    runs: list[list[int]] = []
    # Calls are short enough for every thread to get some, and for the last ones to end together.
    most = min(_RUN, max(4 * _CALL, sum(lengths) // (2 * THREADS - 1)))
    room = padding = width = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[index]
        if not room or padding > _CALL:
            runs.append([])
            width = lengths[index]
            room, padding = max(1, most // width), 0
        runs[-1].append(index)
        room -= 1
    return runs
