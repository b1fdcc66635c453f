"""Memory for pretrained models: learning while reading, and a trainable adapter."""

from fastweights.adapter.attach import attach_memory, load_memory, save_memory
from fastweights.reader.learning import Reading
from fastweights.reader.log import LogEntry
from fastweights.reader.reader import Reader

__all__ = ["LogEntry", "Reader", "Reading", "attach_memory", "load_memory", "save_memory"]
