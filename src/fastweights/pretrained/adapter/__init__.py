"""A trainable Titans memory beside the attention of a pretrained model."""

from fastweights.pretrained.adapter.attach import attach_memory, load_memory, save_memory

__all__ = ["attach_memory", "load_memory", "save_memory"]
