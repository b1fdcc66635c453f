"""The fused CPU backend, for depths 1 and 2. Numba compiles it for the processor at hand, on first use.

    vectors, elementwise, matrices, rows  the arithmetic that every kernel is written in
    launch, caching                       compiling a kernel, keeping it, and running it on torch's threads
    plans, pieces                         a scan cut into runs of at most 64 tokens
    forward, backward                     the scan's two kernels, which `passes` calls from PyTorch
    self_modifying, level                 Hope's memory, built on those two, and a level of its continuum
    window, convolution, pointwise        the rest of a block, for many tokens
    step, attention, continuum            one decoded token, which `layers/decoding` hands over
    errors, heads                         the same for an error memory, and for a converted model

Numba is slow to import, so other packages load these modules with `ops.fusing.kernels`.
"""
