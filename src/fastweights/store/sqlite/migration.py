"""The one migration of a store: from versions 1 and 2, which had an index of words in the file, to 3."""

import json
import sqlite3
from typing import Any

from fastweights.store.items import DAY
from fastweights.store.sqlite import schema
from fastweights.store.times import is_placeholder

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
_SOME_TEXTS = (
    "SELECT number, text, vector, session, tags, metadata FROM old_contents "
    "LEFT JOIN old_labels USING (number) ORDER BY number LIMIT 1000"
)


def migrate(connection: sqlite3.Connection) -> None:
    """Call it in a write transaction."""
    execute = connection.execute
    schema.run(connection, _SET_ASIDE + schema.ITEM_TABLES)
    kept = ", ".join(column[1] for column in execute("PRAGMA table_info(items)").fetchall()[:-2])
    execute(f"INSERT INTO items ({kept}) SELECT {kept} FROM old_items")
    while rows := execute(_SOME_TEXTS).fetchall():
        # The new rows take the pages of the old ones, so that the file does not double.
        execute("DELETE FROM old_contents WHERE number <= ?", (rows[-1][0],))
        for number, text, vector, session, tags, metadata in rows:
            labels = session, json.loads(tags or "[]"), json.loads(metadata or "{}")
            pointers = schema.add_content(connection, text, vector), schema.add_labels(connection, *labels)
            execute("UPDATE items SET content = ?, labelling = ? WHERE number = ?", (*pointers, number))
    schema.run(connection, "DROP TABLE old_items; DROP TABLE old_contents; DROP TABLE old_labels")
    # These versions took the year 1 for a time.
    connection.create_function("is_placeholder", 1, lambda time: time and is_placeholder(time))
    for name in ("created", "valid_from"):
        execute(f"UPDATE items SET {name} = written WHERE is_placeholder({name})")
    for (stored,) in execute("SELECT value FROM settings WHERE name = 'tiers'").fetchall():
        tiers = without_imposed_lifetime(json.loads(stored))
        execute("UPDATE settings SET value = ? WHERE name = 'tiers'", (json.dumps(tiers),))


def without_imposed_lifetime(tiers: dict[str, Any]) -> dict[str, Any]:
    """The limits of these versions, less the time to live that was their default."""
    episodic = tiers.get("episodic", {})
    return tiers | {"episodic": episodic | {"ttl": None}} if episodic.get("ttl") == 730 * DAY else tiers
