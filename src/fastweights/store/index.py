"""A store as a search index, for texts whose originals are kept elsewhere, such as a reader's passages.

Searching is by meaning and words alone, as the texts have no times or versions. An index must hold exactly
what it is given, so texts do not pass the gate, no capacity applies, and their tier does not age.

The store is in memory, and is saved as a whole. So each process can have its own view of one file, and needs
no lock and no right to write.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fastweights.common.terminal import printable
from fastweights.store import lifecycle
from fastweights.store.embedding import Embedder, same_embedder
from fastweights.store.interface import AgentMemory
from fastweights.store.items import Record
from fastweights.store.scoring import Pool, Words
from fastweights.store.text import COMMON, search_terms

_TENANT = "index"
_MEANING = 0.3  # A question about a document mostly has its words.


class TextIndex:
    """Texts in groups, each under a `key`. It is empty, or a copy of what `save` wrote to `file`."""

    def __init__(self, file: Path | None = None) -> None:
        self._memory = AgentMemory(":memory:", tiers={"semantic": {"half_life": None}})
        self._store, self._tenant = self._memory._store, self._memory.tenant(_TENANT)
        try:
            if file is not None:
                self._store.database.name = printable(str(file))
                self._store.database.copy_from(file)
            self.keys = {item.source for item in self._tenant.items()}
        except BaseException:
            self.close()
            raise

    def embedder(self) -> Embedder:
        """The one that made its vectors, or for a new index the default."""
        return self._store.embedder()

    def use(self, embedder: Embedder) -> bool:
        """Starts to use `embedder`, unless another one made the vectors. Returns whether it did."""
        own = self._store.stored_embedder()
        if fits := own is None or same_embedder(own, embedder.identity):
            self._store.adopt(embedder)
        return fits

    def add(self, key: str, texts: Sequence[str]) -> None:
        vectors = self._store.embed(list(texts)) if texts else ()
        with self._store.records(_TENANT, write=True, create=True) as records:
            for text, vector in zip(texts, vectors, strict=True):
                records.insert(Record.new(text, "semantic", key, "trusted", records.now), vector)
        self.keys.add(key)

    def remove(self, keys: Iterable[str]) -> None:
        """Erases these groups, so that no byte of them is saved. It needs no embedder."""
        keys = set(keys)
        with self._store.records(_TENANT, write=True) as records:
            for key in keys:
                lifecycle.revoke(records, key)
        self.keys -= keys
        self._store.database.scrub()

    def search(self, query: str, count: int) -> list[Record]:
        """The best `count` texts, best first. A record's `source` is its key."""
        if not self.keys:
            return []
        vector, background = self._store.embed([query], query=True)[0], self._store.background()
        with self._store.records(_TENANT, write=False) as records:
            members = (mirror := records.mirror()).searched(records.now, None, lapsed_too=False)
            if not len(pool := Pool(records, mirror, members, background)):
                return []
            terms = set(search_terms(query))
            scores = pool.meaning(vector).then(_mixed, Words(pool, terms - COMMON or terms).scores, members)
            return list(map(pool.record, scores.best(count)))

    def save(self, file: Path) -> None:
        """Writes a new `file`, which is an ordinary store."""
        self._store.database.copy_to(file)

    def close(self) -> None:
        self._memory.close()


def _mixed(meaning: np.ndarray, words: np.ndarray, member: np.ndarray) -> np.ndarray:
    return (_MEANING * meaning + (1 - _MEANING) * words).clip(1e-300) * member
