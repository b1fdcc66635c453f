"""The tables `contents` and `labels`, which hold all that an erasure must take out of the file's bytes.

`secure_delete` zeroes a row where it is, but not the copies that stay in the unused parts of pages when
SQLite moves rows to balance a tree. It moves none in a table that only grows at its end. So a row here is
appended, never changes its size, and is erased by writing zeros over it. For the same reason there is no
index of words, labels or fingerprints in the file. A row holds their hashes, and each process indexes those.

`Database.scrub` deletes the zeroed rows once they are many, and then rewrites the whole file.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache
from sqlite3 import Cursor

import numpy as np

from fastweights.store.labels import Metadata, entry_keys, label_key
from fastweights.store.texts.terms import fingerprint, search_terms, short_hash
from fastweights.store.texts.turns import label_terms, marks

Execute = Callable[..., Cursor]

VECTOR, HASH = np.dtype("<f4"), np.dtype("<u8")
SUMMARY = np.dtype([("fingerprint", HASH), ("length", "<u4"), ("marks", "u1")])
# A term's count in an item is in the low bits of its hash, up to 3. BM25 gives little for more, and without
# a limit one text could make a term look too frequent to search for.
COUNT_BITS, MOST_REPEATS = 2, 3
# By the column of `items` that points to it: a table and its other columns.
TABLES = {
    "content": ("contents", ("summary", "terms", "vector", "text")),
    "labelling": ("labels", ("fingerprint", "session", "keys", "tags", "metadata")),
}


def add_content(execute: Execute, text: str, vector: bytes) -> int | None:
    """Returns the new row's number."""
    counts = Counter(search_terms(text))
    terms = [term_key(term) | min(count, MOST_REPEATS) for term, count in counts.items()]
    terms += [term_key(term) | 1 for term in dict.fromkeys(label_terms(text))]
    summary = np.array((fingerprint(text), counts.total(), marks(text)), SUMMARY)
    values = summary.tobytes(), np.array(terms, HASH).tobytes(), vector, text
    return execute("INSERT INTO contents VALUES (NULL, ?, ?, ?, ?)", values).lastrowid


def add_labels(
    execute: Execute, session: str | None, tags: Collection[str], metadata: Metadata
) -> int | None:
    """Returns the new row's number, or None if there are no labels."""
    if not (keys := entry_keys(session, tags, metadata)):
        return None
    mark = np.array(short_hash(label_key(session, tags, metadata)), HASH).tobytes()
    values = mark, session, keys, *(json.dumps(each, ensure_ascii=False) for each in (tags, metadata))
    return execute("INSERT INTO labels VALUES (NULL, ?, ?, ?, ?, ?)", values).lastrowid


def zero(execute: Execute, pointer: str, row: int) -> int:
    """Writes zeros over a row of the table `TABLES[pointer]`, and returns their count."""
    table, columns = TABLES[pointer]
    sizes = [f"coalesce(length(CAST({name} AS BLOB)), 0)" for name in columns]
    zeros = ", ".join(f"{name} = zeroblob({size})" for name, size in zip(columns, sizes, strict=True))
    execute(f"UPDATE {table} SET {zeros} WHERE rowid = ?", (row,))
    return int(execute(f"SELECT {' + '.join(sizes)} FROM {table} WHERE rowid = ?", (row,)).fetchone()[0])


def delete_unused(execute: Execute) -> None:
    """It moves other rows, so the file must be rewritten before any of those counts as erased."""
    for pointer, (table, _) in TABLES.items():
        execute(f"DELETE FROM {table} WHERE rowid NOT IN (SELECT coalesce({pointer}, 0) FROM items)")


@lru_cache(1 << 16)
def term_key(term: str) -> int:
    """What is stored for a term, without its count."""
    return short_hash(term) & ~MOST_REPEATS
