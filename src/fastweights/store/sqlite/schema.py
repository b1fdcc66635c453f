"""The store's tables, which docs/formats.md describes, and how an older file comes to have them."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastweights.store.inputs import is_placeholder
from fastweights.store.items import without_imposed_lifetime
from fastweights.store.labels import label_key
from fastweights.store.text import fingerprint, search_terms

APPLICATION_ID = int.from_bytes(b"fwAM")
VERSION = 3

_FIRST_TABLES = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- Numbers are never used again, so no process can take its copy of an erased tenant for a new one.
CREATE TABLE tenants (
    tenant INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    gate TEXT NOT NULL
);

-- An item that is gone keeps this row, without its fingerprint.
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
    fingerprint BLOB
);
CREATE UNIQUE INDEX items_by_id ON items (tenant, id);
CREATE INDEX items_by_change ON items (tenant, change);
CREATE INDEX items_by_first_id ON items (tenant, first_id);
CREATE INDEX items_by_fingerprint ON items (tenant, fingerprint);

CREATE TABLE contents (
    number INTEGER PRIMARY KEY,
    length INTEGER NOT NULL,
    text TEXT NOT NULL,
    vector BLOB NOT NULL
);

CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = ascii, columnsize = 0);
CREATE VIRTUAL TABLE postings USING fts5vocab (words, instance);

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

# Since version 2. Only an item that has labels has rows here. `label_index` has one for each label.
_LABEL_TABLES = """
CREATE TABLE {place}.labels (
    number INTEGER PRIMARY KEY,
    session TEXT,
    tags TEXT NOT NULL,
    metadata TEXT NOT NULL
);
CREATE TABLE {place}.label_index (
    number INTEGER NOT NULL,
    tenant INTEGER NOT NULL,
    name TEXT NOT NULL,
    value NOT NULL,
    PRIMARY KEY (number, name, value)
) WITHOUT ROWID;
CREATE INDEX {place}.labels_by_value ON label_index (tenant, name, value);
"""

# How often a term is indexed for one item. BM25 gives little for more, and without a limit one text could
# make a term look too frequent to search for.
_MOST_REPEATS = 3


def upgrade(connection: sqlite3.Connection) -> None:
    """Brings an empty or older file to `VERSION`. Call it in a write transaction."""
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version < 1:
        _run(connection, f"PRAGMA application_id = {APPLICATION_ID}; {_FIRST_TABLES}")
    if version < 2:
        _run(connection, _LABEL_TABLES.format(place="main"))
        # Version 1 indexed an item's month, and kept identifiers whole and optional marks in.
        texts = connection.execute(
            "SELECT number, tenant, state, text FROM items JOIN contents USING (number)"
        )
        for number, tenant, state, text in texts.fetchall():
            length = index_words(connection.execute, number, prefix(tenant, state), text)
            connection.execute("UPDATE contents SET length = ? WHERE number = ?", (length, number))
    if version < 3:
        connection.execute("CREATE INDEX items_by_state ON items (tenant, state)")
        _drop_imposed_lifetime(connection)
        # Version 2 left labels out of a fingerprint, and took the year 1 for a time.
        labelled = connection.execute(
            "SELECT number, text, session, tags, metadata FROM labels JOIN contents USING (number)"
        )
        for number, text, session, tags, metadata in labelled.fetchall():
            mark = fingerprint(text, label_key(session, json.loads(tags), json.loads(metadata)))
            connection.execute("UPDATE items SET fingerprint = ? WHERE number = ?", (mark, number))
        connection.create_function("is_placeholder", 1, lambda time: time and is_placeholder(time))
        for name in ("created", "valid_from"):
            connection.execute(f"UPDATE items SET {name} = written WHERE is_placeholder({name})")
    connection.execute(f"PRAGMA user_version = {VERSION}")


def _drop_imposed_lifetime(connection: sqlite3.Connection) -> None:
    for (stored,) in connection.execute("SELECT value FROM settings WHERE name = 'tiers'").fetchall():
        tiers = json.dumps(without_imposed_lifetime(json.loads(stored)))
        connection.execute("UPDATE settings SET value = ? WHERE name = 'tiers'", (tiers,))


@contextmanager
def stand_ins(connection: sqlite3.Connection) -> Iterator[None]:
    """For an older file that cannot be written: within the block, temporary tables make it read as new."""
    connection.execute("CREATE TABLE temp.settings AS SELECT * FROM main.settings")
    _drop_imposed_lifetime(connection)
    if connection.execute("PRAGMA user_version").fetchone()[0] < 2:
        _run(connection, _LABEL_TABLES.format(place="temp"))
    yield  # After an error, the rollback drops them.
    for table in ("settings", "labels", "label_index"):
        connection.execute(f"DROP TABLE IF EXISTS temp.{table}")


def prefix(tenant: int, state: str) -> str:
    """What each of an item's terms is stored after: "7cwhale" is "whale" in a current item of tenant 7.

    So a search reads only postings that it may see, and neither another tenant nor the quarantine can make a
    term look frequent.
    """
    return f"{tenant}{state[0]}"


def index_words(execute: Callable[..., object], number: int, prefix: str, text: str) -> int:
    """Puts an item's text in the word index, and returns its count of terms."""
    counts = Counter(search_terms(text))
    stored = [prefix + term for term, count in counts.items() for _ in range(min(count, _MOST_REPEATS))]
    execute("REPLACE INTO words (rowid, terms) VALUES (?, ?)", (number, " ".join(stored)))
    return counts.total()


def _run(connection: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would commit.
        connection.execute(statement)
