"""A memory's log, as lines for a terminal."""

from collections.abc import Iterator

from fastweights.common.terminal import table_lines
from fastweights.pretrained.messages import shown
from fastweights.reader.log import Log

_HEADER = ("Time", "Action", "Revision", "Tokens", "Surprise", "Change", "Probe", "Text", "Source", "Verdict")


def log_table(log: Log) -> Iterator[str]:
    rows = [_HEADER] + [
        (
            entry.time,
            entry.action,
            f"{entry.parent} > {entry.revision}" if entry.parent != entry.revision else str(entry.revision),
            _figure(entry.tokens, ","),
            _figure(entry.surprise, ".3f"),
            _figure(entry.change, ".2%"),
            _figure(entry.probe, "+.3f"),
            (entry.text_hash or "")[:8],
            entry.source or "",
            entry.verdict if entry.action == "read" else "",
        )
        for entry in log.entries
    ]
    yield from table_lines([list(map(shown, row)) for row in rows])
    yield f"Current revision: {log.revision}. Kept: {', '.join(map(str, (0, *log.kept)))}."
    keep, margin = ("none" if limit is None else limit for limit in vars(log.policy).values())
    yield f"Limit on kept revisions: {keep}. Probe margin: {margin}."
    if log.entries:
        yield f"Hash of the last entry: {log.hashed_entries()[-1].hash}"


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
