"""A trainable Titans memory in the attention of a pretrained model. Each module imports only those below it.

model       the adapted model as the commands load, train and measure it
saving      saving and loading a memory, alone or with its model
attach      adding a memory to a model
file        the stored formats
slots       the slot memory, after the head of a model whose attention slides
attention   the source "attention": a sliding window, and a memory for each head
branch      the sources "block" and "embeddings": a `NeuralMemory` beside attention
peft        training together with peft's adapters
calls       what a call tells the branches, and their states between calls
"""

from fastweights.pretrained.adapter.attach import attach_memory
from fastweights.pretrained.adapter.file import WholeConfig
from fastweights.pretrained.adapter.saving import ModelWithMemoryLoader, load_memory, save_memory

# The folder of a model that was saved whole imports the two classes from here.
__all__ = ["ModelWithMemoryLoader", "WholeConfig", "attach_memory", "load_memory", "save_memory"]
