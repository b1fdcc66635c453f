"""A folder's texts, and what a user has said, as tenants that `Tenant.recall` searches.

The texts and the messages are the truth, and an index follows them. It must hold exactly what it is given, so
its items do not pass the gate, no capacity applies, and they do not age. Its store is in memory, and is saved
as a whole. So each process has its own view of one file, and needs no lock and no right to write.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable, progress_bars
from fastweights.data.passages import pieces
from fastweights.reader.folder import MemoryFolder, saving
from fastweights.reader.log import LogEntry
from fastweights.store import AgentMemory, Hit, lifecycle
from fastweights.store.embedding import Embedder, EmbedderSource, same_embedder
from fastweights.store.items import Record
from fastweights.store.texts.passages import PASSAGE, document_entries, estimate_tokens

INDEX = "index.db"
_TENANT = "index"
# Raise it when passages are stored differently. An index of another version is built again.
_VERSION = 2
_KEPT_VECTORS = 4096

_Passages = Mapping[str, dict[str, Any]]  # by each one's text, its metadata


class _Index:
    """Texts in groups, each with a key as its source. It is empty, or a copy of what `save` wrote."""

    def __init__(self, file: Path | None = None) -> None:
        self._memory = AgentMemory(":memory:", tiers={"semantic": {"half_life": None}})
        self.store, self.tenant = self._memory._store, self._memory.tenant(_TENANT)
        try:
            if file is not None:
                self.store.database.name = printable(str(file))
                self.store.database.copy_from(file)
            self.keys = {item.source for item in self.tenant.items()}
        except BaseException:
            self.close()
            raise

    def use(self, embedder: Embedder) -> bool:
        """Starts to use `embedder`, unless another one made the vectors. Returns whether it did."""
        own = self.store.setting("embedder")
        if fits := own is None or same_embedder(own, embedder.identity):
            self.store.adopt(embedder)
        return fits

    def add(self, key: str, passages: _Passages, vectors: Iterable[np.ndarray] | None = None) -> None:
        if vectors is None:
            vectors = self.store.embed(list(passages)) if passages else ()
        with self.store.records(_TENANT, write=True, create=True) as records:
            for (text, metadata), vector in zip(passages.items(), vectors, strict=True):
                record = Record.new(text, "semantic", key, "trusted", records.now)
                records.insert(replace(record, metadata=metadata), vector)
        self.keys.add(key)

    def remove(self, keys: set[str]) -> None:
        """Erases these groups, so that no byte of them is saved. It needs no embedder."""
        with self.store.records(_TENANT, write=True) as records:
            for key in keys:
                lifecycle.revoke(records, key)
        self.keys -= keys
        self.store.database.scrub()

    def save(self, file: Path) -> None:
        with saving(file) as draft:
            self.store.database.copy_to(draft)

    def close(self) -> None:
        self._memory.close()


class DocumentIndex:
    """The passages of a folder's texts. Nothing is loaded before it is needed."""

    def __init__(self, folder: MemoryFolder, embedder: EmbedderSource | None) -> None:
        self._folder, self._embedder, self._file = folder, embedder, folder.path / INDEX
        self._index: _Index | None = None
        self._reads, self._saves = dict[str, LogEntry](), False  # as of the last `update`
        self._hashes: dict[str, set[int]] = {}  # by key, the hashes of the passages that its text has

    def embedder(self) -> Embedder:
        """The one that the user named, or else that of the saved index, or else the default."""
        return self._loaded().store.embedder()

    def update(self, reads: Sequence[LogEntry], *, save: bool, progress: bool = False) -> None:
        """Makes the index hold the texts of `reads`, and no others."""
        index, self._saves = self._loaded(), save
        # With the hash, an index that was copied from another folder is not taken for this one's.
        self._reads = {f"{read.revision}:{read.passages_hash}:{PASSAGE}:{_VERSION}": read for read in reads}
        if index.keys == self._reads.keys():
            return
        index.remove(index.keys - self._reads.keys())
        missing = {key: read for key, read in self._reads.items() if key not in index.keys}
        with progress_bars(transient=True, hidden=not progress) as bars:
            bar = bars.add_task("Indexing", total=sum(read.tokens or 0 for read in missing.values()))
            for key, read in missing.items():
                index.add(key, self._passages(key))
                bars.advance(bar, read.tokens or 0)
        if save:
            # The file only spares the next reader this work. A full or read-only folder does without.
            with suppress(OSError, InputError), self._folder.changing_extras() as forgotten:
                index.remove(_keys_of(index, forgotten))
                index.save(self._file)

    def recall(self, query: str, k: int, **options: Any) -> list[Hit]:
        """From the reads of the last `update`. A hit's metadata has its read's "revision"."""
        index = self._loaded()
        hits = index.tenant.recall(query, k, **options)
        # The log has no hash of the index, which may have been edited. So each hit is looked up in its text.
        if wrong := {hit.source for hit in hits if not self._is_in_its_text(hit)}:
            index.remove(wrong)
            self.update(list(self._reads.values()), save=self._saves)
            hits = index.tenant.recall(query, k, **options)
        return [
            replace(hit, source=_name(read), metadata=hit.metadata | {"revision": read.revision})
            for hit in filter(self._is_in_its_text, hits)
            for read in [self._reads[hit.source]]
        ]

    def close(self) -> None:
        if self._index is not None:
            self._index.close()
        self._index = None

    def _is_in_its_text(self, hit: Hit) -> bool:
        if hit.source not in self._hashes:
            self._passages(hit.source)
        return hash(hit.text) in self._hashes[hit.source]

    def _passages(self, key: str) -> _Passages:
        read = self._reads[key]
        # The folder holds the text as it is, so masking a secret here would protect nothing.
        entries = document_entries(self._folder.text(read), _name(read), keep_secrets=True)
        self._hashes[key] = {hash(entry["text"]) for entry in entries}
        return {entry["text"]: entry["metadata"] for entry in entries}

    def _loaded(self) -> _Index:
        if self._index is None:
            index = _saved(self._file) or _Index()
            if self._embedder is not None and not index.use(embedder := Embedder.of(self._embedder)):
                index.close()
                (index := _Index()).use(embedder)
            self._index = index
        return self._index


class ChatIndex:
    """What the user has said in the chat that spoke last. It is never saved.

    Chats share only the vectors of their texts, so one that comes back is not embedded again.
    """

    def __init__(self) -> None:
        self._index: _Index | None = None
        self._texts: list[str] = []
        self._vectors: dict[str, np.ndarray] = {}  # the least recently used first

    def update(self, said: Sequence[str], embedder: Embedder) -> None:
        """Makes the index hold what was `said`, and nothing else."""
        parts = (piece for text in said for piece in pieces(text, PASSAGE, estimate_tokens))
        texts = list(dict.fromkeys(parts))
        if self._index is None or texts[: len(self._texts)] != self._texts:
            self.close()
            self._index = _Index()
            self._index.use(embedder)
        new = texts[len(self._texts) :]
        if missing := [text for text in new if text not in self._vectors]:
            self._vectors |= zip(missing, map(np.copy, embedder(missing)), strict=True)
        vectors = {text: self._vectors.pop(text) for text in new}
        self._vectors = dict([*self._vectors.items(), *vectors.items()][-_KEPT_VECTORS:])
        self._index.add("chat", {text: {} for text in new}, vectors.values())
        self._texts = texts

    def recall(self, query: str, k: int, **options: Any) -> list[Hit]:
        return self._index.tenant.recall(query, k, **options) if self._index else []

    def close(self) -> None:
        if self._index is not None:
            self._index.close()
        self._index, self._texts = None, []


def erase_from_index(folder: MemoryFolder, forgotten: set[int]) -> None:
    """Call it inside `changing_extras`. An index that cannot be read or rewritten is deleted."""
    file = folder.path / INDEX
    if index := _saved(file):
        with closing(index), suppress(OSError, InputError):
            if keys := _keys_of(index, forgotten):
                index.remove(keys)
                index.save(file)
            return
    file.unlink(missing_ok=True)


def _name(read: LogEntry) -> str:
    """The file's own name, on one line. The folders above it say nothing of its subject."""
    return " ".join(PurePath(read.source or "").name.encode(errors="replace").decode().split())


def _saved(file: Path) -> _Index | None:
    """None if `file` is missing, damaged or from a later release."""
    with suppress(OSError, InputError):
        return _Index(file)
    return None


def _keys_of(index: _Index, revisions: set[int]) -> set[str]:
    numbers = set(map(str, revisions))
    return {key for key in index.keys if key.partition(":")[0] in numbers}
