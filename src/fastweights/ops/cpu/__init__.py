"""The fused CPU backend, for depths 1 and 2. Numba compiles it for the processor at hand, on first use.

    vectors, matrices   the arithmetic that every kernel is written in
    launch, caching     compiling a kernel, keeping it, and running it on torch's threads
    pieces              a scan cut into runs of at most 64 tokens
    forward, backward   the scan's two kernels, which `passes` calls from PyTorch
    self_modifying      Hope's memory, built on those two
    level               a level of Hope's continuum
    convolution         what comes before a layer's scan
    window, pointwise   the rest of a block, for many tokens: attention, the norms and SwiGLU
    step, attention, rows, continuum   one decoded token
    errors              the same for an error memory
    heads               the same for a converted model

Numba is slow to import, so other packages load these modules with `ops.fusing.kernels`.
"""
