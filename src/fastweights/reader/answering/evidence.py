"""Finding the passages that bear on a question, and judging whether any does.

The store's recall gives the candidates. Its scores depend on what else the store holds, so they cannot say
that nothing is relevant. Each candidate is therefore judged on its own, whole and a sentence at a time:

    relevance = 0.7 · the highest similarity to the question, of the passage or one of its sentences
              + 0.3 · the share of the question's words that the passage has

`DocumentIndex` keeps the passages of a folder's texts. The texts are the truth, and it follows them.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fastweights.common.errors import InputError
from fastweights.common.passages import CountTokens, Passage, pieces, sentences, split
from fastweights.common.terminal import escaped, progress_bars
from fastweights.pretrained.identity import text_digest
from fastweights.reader.answering.derived import changing
from fastweights.reader.answering.turns import topic_terms
from fastweights.reader.folder import MemoryFolder, saving
from fastweights.reader.log import LogEntry
from fastweights.store.embedding import Embedder, EmbedderSource
from fastweights.store.index import TextIndex
from fastweights.store.text import term_set

INDEX = "index.db"
# Raise it when passages are cut or stored differently. An index of another version is built again.
_INDEX_VERSION = 1
_CANDIDATES = 4
_LONGEST_QUERY = 2000  # characters
_MEANING = 0.7
_SENTENCE_MARGIN = 0.25
_LIST_ITEM = re.compile(r"([-*+•|]|\d+[.)])\s")
_FULL_STOP = re.compile(r"[.!。！]\W*$")


@dataclass(frozen=True)
class Candidate:
    """A passage that recall found. It is from the text of `read`, or else from the chat."""

    passage: Passage
    read: LogEntry | None = None


@dataclass(frozen=True)
class Evidence:
    """A candidate with its `relevance`, and its sentences in order, each with its own."""

    candidate: Candidate
    relevance: float
    sentences: dict[str, float]

    def excerpt(self) -> str:
        """The heading and the sentences that matter. A small model is misled by the others."""
        floor, kept, leads_on = max(self.sentences.values()) - _SENTENCE_MARGIN, [], False
        for sentence, relevance in self.sentences.items():
            if keep := leads_on or relevance >= floor:
                kept += sentence.split()
            # A title, a question or the start of a list is of no use without what follows it.
            leads_on = leads_on if _LIST_ITEM.match(sentence) else keep and not _FULL_STOP.search(sentence)
        return Passage(" ".join(kept), self.candidate.passage.heading).headed()


def judge(query: str, candidates: Sequence[Candidate], embedder: Embedder) -> list[Evidence]:
    """The candidates as evidence, best first. Of two equal ones, the later read's is first."""
    parts = [(each.passage.headed(), *sentences(each.passage.text)) for each in candidates]
    if not (texts := list(dict.fromkeys(text for own in parts for text in own))):
        return []
    cosines = embedder(texts) @ embedder([query], query=True)[0]
    meaning = {
        text: min(1.0, max(0.0, embedder.background.similarity(float(cosine))))
        for text, cosine in zip(texts, cosines, strict=True)
    }
    asked = topic_terms(query)

    def relevance(similarity: float, text: str) -> float:
        return _MEANING * similarity + (1 - _MEANING) * len(asked & term_set(text)) / max(1, len(asked))

    found = [
        Evidence(
            candidate,
            relevance(max(meaning[text] for text in (whole, *own)), whole),
            {sentence: relevance(meaning[sentence], sentence) for sentence in own},
        )
        for candidate, (whole, *own) in zip(candidates, parts, strict=True)
    ]
    return sorted(found, key=lambda each: (-each.relevance, -getattr(each.candidate.read, "revision", 0)))


def _add(index: TextIndex, key: str, passages: Iterable[Passage]) -> None:
    # The first line is the heading, even if that is empty. A repeat would only crowd out other passages.
    index.add(key, list(dict.fromkeys(f"{passage.heading}\n{passage.text}" for passage in passages)))


def _recall(index: TextIndex, query: str) -> list[tuple[str, Passage]]:
    """The key and passage of each candidate, best first."""
    found = []
    for hit in index.search(query.strip()[:_LONGEST_QUERY], _CANDIDATES):
        heading, _, text = (hit.text or "").partition("\n")
        found.append((hit.source, Passage(text, heading)))
    return found


class DocumentIndex:
    """The passages, of at most `size` tokens, of a folder's texts. Nothing is loaded before it is needed."""

    def __init__(
        self, folder: MemoryFolder, size: int, count: CountTokens, embedder: EmbedderSource | None
    ) -> None:
        self._folder, self._size, self._count = folder, size, count
        self._embedder, self._file = embedder, folder.path / INDEX
        self._index: TextIndex | None = None

    def embedder(self) -> Embedder:
        """The one that the user named, or else that of the saved index, or else the default."""
        return self._loaded().embedder()

    def update(self, reads: Sequence[LogEntry], *, save: bool, progress: bool = False) -> None:
        """Makes the index hold the texts of `reads`, and no others."""
        index, wanted = self._loaded(), {self._key(read): read for read in reads}
        if index.keys == wanted.keys():
            return
        index.remove(index.keys - wanted.keys())
        missing = {key: read for key, read in wanted.items() if key not in index.keys}
        with progress_bars(transient=True, hidden=not progress) as bars:
            bar = bars.add_task("Indexing", total=sum(read.tokens or 0 for read in missing.values()))
            for key, read in missing.items():
                _add(index, key, split(self._folder.text(read), self._size, self._count))
                bars.advance(bar, read.tokens or 0)
        if save:
            # The file only spares the next reader this work. A full or read-only folder does without.
            with suppress(OSError, InputError), changing(self._folder) as forgotten:
                index.remove(_keys_of(index, forgotten))
                with saving(self._file) as draft:
                    index.save(draft)

    def candidates(self, query: str, reads: Sequence[LogEntry]) -> list[Candidate]:
        by_key = {self._key(read): read for read in reads}
        found = [Candidate(passage, by_key[key]) for key, passage in _recall(self._loaded(), query)]
        # The log vouches for the texts, and not for the index.
        for read in reads:
            if quotes := [each.passage.text for each in found if each.read is read]:
                text = self._folder.text(read)
                if not all(quote in text for quote in quotes):
                    raise InputError(
                        f"{escaped(self._file)} differs from the texts; delete it, and it is built again"
                    )
        return found

    def close(self) -> None:
        if self._index is not None:
            self._index.close()
        self._index = None

    def _loaded(self) -> TextIndex:
        if self._index is None:
            index = _saved(self._file) or TextIndex()
            if self._embedder is not None and not index.use(embedder := Embedder.of(self._embedder)):
                index.close()
                (index := TextIndex()).use(embedder)
            self._index = index
        return self._index

    def _key(self, read: LogEntry) -> str:
        # With the hash, an index that was copied from another folder is not taken for this one's.
        return f"{read.revision}:{read.passages_hash}:{self._size}:{_INDEX_VERSION}"


class ChatIndex:
    """What the user has said in one chat. It is never saved, as the chat's messages are the truth."""

    def __init__(self, size: int, count: CountTokens) -> None:
        self._size, self._count = size, count
        self._index: TextIndex | None = None

    def candidates(self, query: str, texts: Sequence[str], embedder: Embedder) -> list[Candidate]:
        """From `texts` alone. Those of the last call need not be embedded again."""
        if self._index is None:
            self._index = TextIndex()
            self._index.use(embedder)
        index, wanted = self._index, {text_digest(text): text for text in texts}
        index.remove(index.keys - wanted.keys())
        for key, text in wanted.items():
            if key not in index.keys:
                _add(index, key, map(Passage, pieces(text, self._size, self._count)))
        return [Candidate(passage) for _, passage in _recall(index, query)]

    def close(self) -> None:
        if self._index is not None:
            self._index.close()
        self._index = None


def erase_from_index(folder: MemoryFolder, forgotten: set[int]) -> None:
    """Call it inside `changing`. An index that cannot be read or rewritten is deleted."""
    file = folder.path / INDEX
    if index := _saved(file):
        with closing(index), suppress(OSError, InputError):
            if keys := _keys_of(index, forgotten):
                index.remove(keys)
                with saving(file) as draft:
                    index.save(draft)
            return
    file.unlink(missing_ok=True)


def _saved(file: Path) -> TextIndex | None:
    """None if `file` is missing, damaged or from a later release."""
    with suppress(OSError, InputError):
        return TextIndex(file)
    return None


def _keys_of(index: TextIndex, revisions: set[int]) -> set[str]:
    numbers = set(map(str, revisions))
    return {key for key in index.keys if key.partition(":")[0] in numbers}
