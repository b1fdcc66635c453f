"""The tables of a store. docs/formats.md describes them."""

APPLICATION_ID = int.from_bytes(b"fwAM")
SCHEMA_VERSION = 1

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};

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
