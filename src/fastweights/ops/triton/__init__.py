"""The Triton backend, for the rule "delta" at depths 1 and 2.

It has the chunked backend's three stages: tables, writes and reads. Only the writes go a chunk at a
time, and they do no more than the next chunk needs. No kernel uses atomics, so results repeat.

    passes                  the order of the kernels; start here
    tiles                   where the data lies, and how tiles are multiplied
    tables, writes, reads   the three stages
    step                    one decoded token

Three modules import without Triton. `fit` says which calls the kernels can take, and `trust` whether
"auto" gives them those. To decide, `trust` runs `check` in a child process.
"""
