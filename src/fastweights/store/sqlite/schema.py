"""The store's tables, which docs/formats.md describes."""

import sqlite3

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


def create(connection: sqlite3.Connection) -> None:
    """Fills an empty file. Call it in a write transaction."""
    run(connection, f"PRAGMA application_id = {APPLICATION_ID}; {_LASTING_TABLES} {ITEM_TABLES}")
    note_own_layout(connection)


def note_own_layout(connection: sqlite3.Connection) -> None:
    """Records that no page holds a stray copy of a row. Another program's VACUUM changes this number."""
    (cookie,) = connection.execute("PRAGMA schema_version").fetchone()
    connection.execute("REPLACE INTO settings VALUES ('layout', ?)", (str(cookie),))


def run(connection: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would commit.
        connection.execute(statement)
