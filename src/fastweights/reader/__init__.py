"""`Reader`: a pretrained model that remembers what it reads, with no training beforehand.

Start at reader.py. `attach_memory`, `load_memory` and `save_memory` belong to `pretrained.adapter`, and are
public under both names.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastweights.assistant import Answer, Source
from fastweights.reader.log import LogEntry

if TYPE_CHECKING:
    from fastweights.pretrained.adapter.attach import attach_memory, load_memory, save_memory
    from fastweights.reader.drafts import RejectedRead
    from fastweights.reader.learning import Reading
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

# These load on first use, so that a served model can answer from a folder without torch.
_HOMES = {"Reader": "reader.reader", "Reading": "reader.learning", "RejectedRead": "reader.drafts"}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"fastweights.{_HOMES.get(name, 'pretrained.adapter')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
