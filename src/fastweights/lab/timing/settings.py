"""The options of `bench`. This module does not import torch, so that `--help` is quick."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastweights.common.checks import Size
from fastweights.common.errors import InputError
from fastweights.common.options import BackendName, TrainingDtypeName, option, parse_lengths


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """What every layer in a comparison shares. `bench.json` stores these fields under their names."""

    lengths: Sequence[Size] = option(
        (1024, 4096, 16384),
        "Tokens in a sample, with commas between.",
        parse=lambda flag, text: sorted(set(parse_lengths(flag, text))),
    )
    batch_size: Size = option(1, "Samples in a batch.")
    width: Size = option(256, "The size of a layer's input and output.")
    heads: Size = option(4, "Heads in a layer.")
    dtype: TrainingDtypeName = option("auto", "The activations' type. auto is bfloat16 on a GPU that has it.")
    device: str = option(
        "auto", "cpu, cuda or cuda:1 and so on. auto is cuda if it is there.", metavar="NAME"
    )
    backend: BackendName = option("auto", "NeuralMemory's backend.")
    repeats: Size = option(5, "Timed steps in each case; the median counts.")
    forward_only: bool = option(False, "Time reading, without gradients.")

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads, which is {self.heads}")
