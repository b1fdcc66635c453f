"""The chunked backend: each chunk's writes and reads as matrix products in PyTorch.

    passes, tables, writes   the built-in parts, with a hand-written backward pass; start at `passes`
    layerwise, unrolling     users' parts, under a linear rule
    blockwise                any parts, under a block rule
    continuum                a level of a continuum memory

`layerwise` can run the built-in parts too. But a layer's training step then takes 1.15 to 1.4 times as long,
with a third more memory, and `torch.compile` cannot hold it in one graph.
"""
