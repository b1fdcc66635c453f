"""The store's tables, which docs/formats.md describes, and how an older file comes to have them."""

import json
import sqlite3

from fastweights.store.inputs import is_placeholder
from fastweights.store.items import without_imposed_lifetime
from fastweights.store.sqlite.private import add_content, add_labels

APPLICATION_ID = int.from_bytes(b"fwAM")
VERSION = 3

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

_ITEM_TABLES = """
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

-- These two must have no index, and be written only through the module `private`, which says why.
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

# Version 1 had no labels.
_SET_ASIDE = """
DROP TABLE postings;
DROP TABLE words;
DROP TABLE IF EXISTS label_index;
DROP INDEX items_by_id;
DROP INDEX items_by_change;
DROP INDEX items_by_first_id;
DROP INDEX items_by_fingerprint;
CREATE TABLE IF NOT EXISTS labels (number INTEGER PRIMARY KEY, session, tags, metadata);
ALTER TABLE items RENAME TO old_items;
ALTER TABLE contents RENAME TO old_contents;
ALTER TABLE labels RENAME TO old_labels;
"""
_CHUNK = 1000


def upgrade(connection: sqlite3.Connection) -> None:
    """Brings an empty or older file to `VERSION`. Call it in a write transaction."""
    if connection.execute("PRAGMA user_version").fetchone()[0]:
        _run(connection, _SET_ASIDE + _ITEM_TABLES)
        _move_items(connection)
        _drop_imposed_lifetime(connection)
    else:
        _run(connection, f"PRAGMA application_id = {APPLICATION_ID}; {_LASTING_TABLES} {_ITEM_TABLES}")
        note_own_layout(connection)
    connection.execute(f"PRAGMA user_version = {VERSION}")


def note_own_layout(connection: sqlite3.Connection) -> None:
    """Records that no page holds a stray copy of a row. Another program's VACUUM changes this number."""
    (cookie,) = connection.execute("PRAGMA schema_version").fetchone()
    connection.execute("REPLACE INTO settings VALUES ('layout', ?)", (str(cookie),))


def _move_items(connection: sqlite3.Connection) -> None:
    """From the tables of versions 1 and 2."""
    kept = ", ".join(column[1] for column in connection.execute("PRAGMA table_info(items)").fetchall()[:-2])
    connection.execute(f"INSERT INTO items ({kept}) SELECT {kept} FROM old_items")
    query = (
        "SELECT number, text, vector, session, tags, metadata FROM old_contents "
        f"LEFT JOIN old_labels USING (number) ORDER BY number LIMIT {_CHUNK}"
    )
    while rows := connection.execute(query).fetchall():
        # The new rows take the pages of the old ones, so that the file does not double.
        connection.execute("DELETE FROM old_contents WHERE number <= ?", (rows[-1][0],))
        for number, text, vector, session, tags, metadata in rows:
            labels = session, json.loads(tags or "[]"), json.loads(metadata or "{}")
            connection.execute(
                "UPDATE items SET content = ?, labelling = ? WHERE number = ?",
                (
                    add_content(connection.execute, text, vector),
                    add_labels(connection.execute, *labels),
                    number,
                ),
            )
    _run(connection, "DROP TABLE old_items; DROP TABLE old_contents; DROP TABLE old_labels")
    # These versions took the year 1 for a time.
    connection.create_function("is_placeholder", 1, lambda time: time and is_placeholder(time))
    for name in ("created", "valid_from"):
        connection.execute(f"UPDATE items SET {name} = written WHERE is_placeholder({name})")


def _drop_imposed_lifetime(connection: sqlite3.Connection) -> None:
    for (stored,) in connection.execute("SELECT value FROM settings WHERE name = 'tiers'").fetchall():
        tiers = json.dumps(without_imposed_lifetime(json.loads(stored)))
        connection.execute("UPDATE settings SET value = ? WHERE name = 'tiers'", (tiers,))


def _run(connection: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would commit.
        connection.execute(statement)
