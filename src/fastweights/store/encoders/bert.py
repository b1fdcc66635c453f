"""BERT on ONNX Runtime, without torch. MiniLM, E5 and BGE have this architecture.

The graph is built from the model's own safetensors file, so it needs no exported copy. Short texts run as one
sequence, in which each attends to itself alone, so nothing is spent on padding.
"""

from typing import Any

import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer

from fastweights.store.encoders.files import model_file, model_json
from fastweights.store.encoders.graph import Graph

_WORDS = "embeddings.word_embeddings.weight"
# In tokens. A longer run gains little from reading the weights once, and its attention is mostly masked.
_RUN = 96


class Bert:
    """A model that `supports` accepts."""

    def __init__(self, name: str) -> None:
        self._config = model_json(name, "config.json")
        self._file = model_file(name, "model.safetensors")
        # The table of words is over half of the file. It stays mapped, so only the rows in use take memory.
        self._tensors = safe_open(self._file, "numpy")
        self._prefix = "" if _WORDS in self._tensors.keys() else "bert."  # noqa: SIM118
        self._words = self._tensors.get_slice(self._prefix + _WORDS)
        self._positions = self._weight("embeddings.position_embeddings.weight")
        self._first_type = self._weight("embeddings.token_type_embeddings.weight")[0]
        self._tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json")))
        self._tokenizer.no_padding()
        stated = (model_json(name, "tokenizer_config.json") or {}).get("model_max_length")
        self.most_tokens = int(min(len(self._positions), stated or len(self._positions)))
        self._session = self._graph().session()

    @staticmethod
    def supports(name: str) -> bool:
        config: dict[str, Any] = model_json(name, "config.json") or {}
        return (
            (config.get("model_type"), config.get("hidden_act")) == ("bert", "gelu")
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not config.get("is_decoder")
            and "bfloat16" not in (config.get("dtype"), config.get("torch_dtype"))  # NumPy lacks it.
            and all(model_file(name, file) for file in ("model.safetensors", "tokenizer.json"))
        )

    def states(self, texts: list[str], longest: int) -> list[np.ndarray]:
        """`[tokens, dim]` for each text, which is cut to `longest` tokens."""
        self._tokenizer.enable_truncation(min(longest, self.most_tokens))
        runs: list[list[list[int]]] = []
        for ids in (self._tokenizer.encode(text).ids or [0] for text in texts):
            if not runs or sum(map(len, runs[-1])) + len(ids) > _RUN:
                runs.append([])
            runs[-1].append(ids)
        return [states for run in runs for states in self._run(run)]

    def prompt_length(self, prompt: str) -> int:
        """How many of a text's first tokens belong to `prompt`."""
        special = self._tokenizer.encode(prompt).special_tokens_mask
        return len(special) - special[-1]

    def _run(self, texts: list[list[int]]) -> list[np.ndarray]:
        lengths = list(map(len, texts))
        words = np.stack([self._words[id] for ids in texts for id in ids])
        x = words + self._first_type + np.vstack([self._positions[:length] for length in lengths])
        owner = np.repeat(np.arange(len(texts)), lengths)
        mask = np.where(owner[:, None] == owner, np.float32(0), np.float32(-np.inf))
        return np.split(
            self._session.run(None, {"x": x, "mask": mask})[0], np.cumsum(lengths[:-1], dtype=int)
        )

    def _weight(self, name: str) -> np.ndarray:
        # A map of its own for each tensor, or every page that was read would count as the process's memory.
        with safe_open(self._file, "numpy") as tensors:
            return tensors.get_tensor(self._prefix + name).astype(np.float32, copy=False)

    def _graph(self) -> Graph:
        graph, heads = Graph("x", "mask"), self._config["num_attention_heads"]
        size = self._config["hidden_size"] // heads

        def linear(x: str, name: str) -> str:
            return graph.add(
                "Gemm", x, self._weight(f"{name}.weight"), self._weight(f"{name}.bias"), transB=1
            )

        def norm(x: str, name: str) -> str:
            scale, shift = self._weight(f"{name}.LayerNorm.weight"), self._weight(f"{name}.LayerNorm.bias")
            return graph.add("LayerNormalization", x, scale, shift, epsilon=self._config["layer_norm_eps"])

        def by_head(x: str, order: list[int]) -> str:
            return graph.add("Transpose", graph.add("Reshape", x, np.array([-1, heads, size])), perm=order)

        def attention(x: str, name: str) -> str:
            q, v = (by_head(linear(x, f"{name}.{part}"), [1, 0, 2]) for part in ("query", "value"))
            scores = graph.add("MatMul", q, by_head(linear(x, f"{name}.key"), [1, 2, 0]))
            scaled = graph.add("Mul", scores, np.array([size**-0.5], np.float32))
            shares = graph.add("Softmax", graph.add("Add", scaled, "mask"))
            mixed = graph.add("Transpose", graph.add("MatMul", shares, v), perm=[1, 0, 2])
            return graph.add("Reshape", mixed, np.array([-1, heads * size]))

        def residual(x: str, branch: str, name: str) -> str:
            return norm(graph.add("Add", x, linear(branch, f"{name}.dense")), name)

        x = norm("x", "embeddings")
        for layer in (f"encoder.layer.{index}" for index in range(self._config["num_hidden_layers"])):
            x = residual(x, attention(x, f"{layer}.attention.self"), f"{layer}.attention.output")
            x = residual(x, graph.add("Gelu", linear(x, f"{layer}.intermediate.dense")), f"{layer}.output")
        return graph
