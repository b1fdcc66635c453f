"""`Reader`: a pretrained model that remembers what it reads, with no training beforehand.

Start at reader.py. `attach_memory`, `load_memory` and `save_memory` belong to `pretrained.adapter`, and are
public under both names.
"""

from fastweights.pretrained.adapter.attach import attach_memory, load_memory, save_memory
from fastweights.reader.answering.answerer import Answer, Source
from fastweights.reader.drafts import RejectedRead
from fastweights.reader.learning import Reading
from fastweights.reader.log import LogEntry
from fastweights.reader.reader import Reader

__all__ = [
    "Answer",
    "LogEntry",
    "Reader",
    "Reading",
    "RejectedRead",
    "Source",
    "attach_memory",
    "load_memory",
    "save_memory",
]
