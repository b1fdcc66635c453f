"""Building an ONNX graph from NumPy weights, and starting ONNX Runtime on it.

The `onnx` package could write the graph, but importing it takes longer than loading a model, and it adds a
tenth to the install. The field numbers here are those of onnx.proto, which never change.
"""

import os
from typing import Any

import numpy as np
import onnxruntime

_IR_VERSION, _OPSET = 9, 20
_ELEMENT_TYPES = {"float32": 1, "int64": 7}
_FLOAT, _INT, _INTS, _EXTERNAL = 1, 2, 7, 1


class Graph:
    """A function of float32 tensors, which have the names `inputs`. Its result is that of the last node."""

    def __init__(self, *inputs: str) -> None:
        self._inputs = inputs
        self._nodes: list[bytes] = []
        self._weights: dict[str, np.ndarray] = {}

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Appends a node, and returns the name of its output. An input is such a name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        settings = [_attribute(name, value) for name, value in attributes.items()]
        output = f"node{len(self._nodes)}"
        self._nodes.append(_message({1: names, 2: output, 4: operator, 5: settings}))
        return output

    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        # One short text gains nothing from more. The default would also pin each thread to a core.
        options.intra_op_num_threads = min(4, os.cpu_count() or 1)
        # Idle threads would otherwise spin after a call, and slow whatever the program does next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Both keep buffers for each length of text that they have seen.
        options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        large = {name: array for name, array in self._weights.items() if array.ndim > 1}
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
        options.add_external_initializers(list(large), values)
        return onnxruntime.InferenceSession(self._model(), options, providers=["CPUExecutionProvider"])

    def _constant(self, array: np.ndarray) -> str:
        self._weights[name := f"weight{len(self._weights)}"] = np.ascontiguousarray(array)
        return name

    def _model(self) -> bytes:
        floats = _message({1: _message({1: _ELEMENT_TYPES["float32"]})})
        *inputs, output = (
            _message({1: name, 2: floats}) for name in (*self._inputs, f"node{len(self._nodes) - 1}")
        )
        tensors = [_tensor(name, array) for name, array in self._weights.items()]
        graph = _message({1: self._nodes, 2: "graph", 5: tensors, 11: inputs, 12: output})
        return _message({1: _IR_VERSION, 7: graph, 8: _message({2: _OPSET})})


def _tensor(name: str, array: np.ndarray) -> bytes:
    """A matrix is only declared, and `Graph.session` hands it over, which saves two copies of it."""
    elsewhere = {13: _message({1: "location", 2: name}), 14: _EXTERNAL}
    content = elsewhere if array.ndim > 1 else {9: array.tobytes()}
    return _message({1: list(array.shape), 2: _ELEMENT_TYPES[array.dtype.name], 8: name, **content})


def _attribute(name: str, value: float | list[int]) -> bytes:
    if isinstance(value, float):
        return _message({1: name, 2: value, 20: _FLOAT})
    return _message(
        {1: name, 3: value, 20: _INT} if isinstance(value, int) else {1: name, 8: value, 20: _INTS}
    )


def _message(fields: dict[int, Any]) -> bytes:
    """A protobuf message, from values by field number. A list is a repeated field."""
    parts = []
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(number << 3), _varint(value)]
            elif isinstance(value, float):
                parts += [_varint(number << 3 | 5), np.array(value, "<f4").tobytes()]
            else:
                data = value.encode() if isinstance(value, str) else value
                parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
