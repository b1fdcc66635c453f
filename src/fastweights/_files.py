"""Writing a file so that a kill or a full disk leaves the old one or the new one."""

import os
from pathlib import Path

DRAFT = ".draft"
# Every memory folder has one.
MEMORY_LOCK = "memory.lock"


def write_whole(file: Path, content: bytes) -> None:
    draft = file.with_name(file.name + DRAFT)
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # Without this, a power cut could undo the rename.
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
