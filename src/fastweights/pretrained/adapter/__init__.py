"""A trainable Titans memory in the attention of a pretrained model. Each module imports only those below it.

model       the adapted model as the commands train and measure it
attach      attaching, saving and loading
file        the stored formats
attention   the source "attention": a sliding window, and a memory for each head
branch      the sources "block" and "embeddings": a `NeuralMemory` beside attention
slots       the slot memory, after the head of a model whose attention slides
prompts     a long prompt in pieces
peft        training together with peft's adapters
inputs      preparing each call: its cache, padding and documents
calls       what all branches share
"""

from fastweights.pretrained.adapter.attach import (
    ModelWithMemoryLoader,
    attach_memory,
    load_memory,
    save_memory,
)
from fastweights.pretrained.adapter.file import WholeConfig

__all__ = ["ModelWithMemoryLoader", "WholeConfig", "attach_memory", "load_memory", "save_memory"]
