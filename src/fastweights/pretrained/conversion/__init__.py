"""Turning a pretrained model into a Titans model. Each module imports only those below it.

run         `convert`: the stages in order, and the files from which a stopped conversion goes on
report      the closing table: the memory beside its controls, on held-out text
fitting     training the memories: each block alone, and then all together
choosing    which heads need a memory, and how large
blocks      running the base one block at a time
samples     cutting the user's texts into samples
settings    the options, which the command reads without importing torch
"""
