"""Titans' family. Each file is written with the public interface alone, and serves as an example of it.

Each name makes a `NeuralMemory` from that class's arguments. All of them share its projections, convolution,
gates and output, and its queries, keys and values of unit length. So they differ in the memory alone.

Example:
    >>> layer = fw.memories.gated_deltanet(dim=64, heads=2)
    >>> layer(torch.randn(1, 100, 64))[0].shape
    torch.Size([1, 100, 64])
"""

from fastweights.memories.deltanet import gated_deltanet
from fastweights.memories.large_chunks import lact
from fastweights.memories.miras import memora, moneta, yaad
from fastweights.memories.omega import atlas
from fastweights.memories.ttt import ttt_linear, ttt_mlp

__all__ = ["atlas", "gated_deltanet", "lact", "memora", "moneta", "ttt_linear", "ttt_mlp", "yaad"]

# The names that configs and the command line use.
MEMORIES = {
    "ttt-linear": ttt_linear,
    "ttt-mlp": ttt_mlp,
    "gated-deltanet": gated_deltanet,
    "lact": lact,
    "atlas": atlas,
    "moneta": moneta,
    "yaad": yaad,
    "memora": memora,
}
