"""The store's tables, which docs/formats.md describes.

`contents` and `labels` hold all that an erasure must take out of the file's bytes.
`secure_delete` zeroes a row where it is, but not the copies that stay in the unused parts of pages when
SQLite moves rows to balance a tree. It moves none in a table that only grows at its end. So a row there is
appended, never changes its size, and is erased by writing zeros over it. For the same reason there is no
index of words, labels or fingerprints in the file. A row holds their hashes, and each process indexes those.

`Database.scrub` deletes the zeroed rows once they are many, and then rewrites the whole file.
"""

import json
from collections import Counter
from functools import lru_cache
from sqlite3 import Connection

import numpy as np

from fastweights.store.labels import Metadata, Names, entry_keys, label_key
from fastweights.store.texts.terms import fingerprint, search_terms, short_hash
from fastweights.store.texts.turns import label_terms, marks

APPLICATION_ID = int.from_bytes(b"fwAM")
VERSION = 3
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

# These are the same in every version.
_LASTING_TABLES = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- Numbers are never used again, so no process can take its copy of an erased tenant for a new one.
CREATE TABLE tenants (
    tenant INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    gate TEXT NOT NULL
);

CREATE TABLE events (
    event INTEGER PRIMARY KEY,
    tenant INTEGER NOT NULL,
    time REAL NOT NULL,
    action TEXT NOT NULL,
    id TEXT NOT NULL,
    source TEXT
);
CREATE INDEX events_by_id ON events (tenant, id);
CREATE INDEX quarantined_by_time ON events (tenant, time) WHERE action = 'quarantined';

-- Refused texts are only counted, so that a flood of them cannot fill the file.
CREATE TABLE refusals (
    tenant INTEGER NOT NULL,
    tier TEXT NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (tenant, tier, reason)
);
"""

ITEM_TABLES = """
-- An item that is gone keeps this row. Nothing in it comes from the item's text or labels.
CREATE TABLE items (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant INTEGER NOT NULL,
    change INTEGER NOT NULL,
    id TEXT NOT NULL,
    first_id TEXT NOT NULL,
    supersedes TEXT,
    tier TEXT NOT NULL,
    source TEXT NOT NULL,
    trust TEXT NOT NULL,
    state TEXT NOT NULL,
    surprise REAL NOT NULL,
    strength REAL NOT NULL,
    uses INTEGER NOT NULL,
    created REAL NOT NULL,
    written REAL NOT NULL,
    last_used REAL NOT NULL,
    valid_from REAL,
    valid_until REAL,
    content INTEGER,
    labelling INTEGER
);
CREATE UNIQUE INDEX items_by_id ON items (tenant, id);
CREATE INDEX items_by_change ON items (tenant, change);
CREATE INDEX items_by_first_id ON items (tenant, first_id);
CREATE INDEX items_by_state ON items (tenant, state);
CREATE INDEX backdated_by_id ON events (tenant, id, time) WHERE action = 'backdated';

-- These two must have no index, and be written only through the functions below.
CREATE TABLE contents (
    content INTEGER PRIMARY KEY,
    summary BLOB NOT NULL,
    terms BLOB NOT NULL,
    vector BLOB NOT NULL,
    text TEXT NOT NULL
);
CREATE TABLE labels (
    labelling INTEGER PRIMARY KEY,
    fingerprint BLOB NOT NULL,
    session TEXT,
    keys BLOB NOT NULL,
    tags TEXT NOT NULL,
    metadata TEXT NOT NULL
);
"""


def create(connection: Connection) -> None:
    """Fills an empty file. Call it in a write transaction."""
    run(connection, f"PRAGMA application_id = {APPLICATION_ID}; {_LASTING_TABLES} {ITEM_TABLES}")
    note_own_layout(connection)


def note_own_layout(connection: Connection) -> None:
    """Records that no page holds a stray copy of a row. Another program's VACUUM changes this number."""
    (cookie,) = connection.execute("PRAGMA schema_version").fetchone()
    connection.execute("REPLACE INTO settings VALUES ('layout', ?)", (str(cookie),))


def run(connection: Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would commit.
        connection.execute(statement)


def add_content(connection: Connection, text: str, vector: bytes) -> int | None:
    """Returns the new row's number."""
    counts = Counter(search_terms(text))
    terms = [term_key(term) | min(count, MOST_REPEATS) for term, count in counts.items()]
    terms += [term_key(term) | 1 for term in dict.fromkeys(label_terms(text))]
    summary = np.array((fingerprint(text), counts.total(), marks(text)), SUMMARY)
    values = summary.tobytes(), np.array(terms, HASH).tobytes(), vector, text
    return connection.execute("INSERT INTO contents VALUES (NULL, ?, ?, ?, ?)", values).lastrowid


def add_labels(connection: Connection, session: str | None, tags: Names, metadata: Metadata) -> int | None:
    """Returns the new row's number, or None if there are no labels."""
    if not (keys := entry_keys(session, tags, metadata)):
        return None
    mark = np.array(short_hash(label_key(session, tags, metadata)), HASH).tobytes()
    values = mark, session, keys, *(json.dumps(each, ensure_ascii=False) for each in (tags, metadata))
    return connection.execute("INSERT INTO labels VALUES (NULL, ?, ?, ?, ?, ?)", values).lastrowid


def zero(connection: Connection, pointer: str, row: int) -> int:
    """Writes zeros over a row of the table `TABLES[pointer]`, and returns their count."""
    table, columns = TABLES[pointer]
    sizes = {name: f"coalesce(length(CAST({name} AS BLOB)), 0)" for name in columns}
    zeros = ", ".join(f"{name} = zeroblob({size})" for name, size in sizes.items())
    connection.execute(f"UPDATE {table} SET {zeros} WHERE rowid = ?", (row,))
    query = f"SELECT {', '.join(sizes.values())} FROM {table} WHERE rowid = ?"
    return sum(connection.execute(query, (row,)).fetchone())


def delete_unused(connection: Connection) -> None:
    """It moves other rows, so the file must be rewritten before any of those counts as erased."""
    for pointer, (table, _) in TABLES.items():
        run(connection, f"DELETE FROM {table} WHERE rowid NOT IN (SELECT coalesce({pointer}, 0) FROM items)")


@lru_cache(1 << 16)
def term_key(term: str) -> int:
    """What is stored for a term, without its count."""
    return short_hash(term) & ~MOST_REPEATS
