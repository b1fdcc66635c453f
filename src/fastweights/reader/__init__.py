"""Memory for pretrained models: learning while reading, and a trainable adapter."""

from fastweights.reader._adapter import attach_memory, load_memory, save_memory
from fastweights.reader._learning import Reading
from fastweights.reader._log import LogEntry
from fastweights.reader._reader import Reader

__all__ = ["LogEntry", "Reader", "Reading", "attach_memory", "load_memory", "save_memory"]
