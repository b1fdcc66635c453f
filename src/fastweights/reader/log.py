"""A memory folder's log, as a value and as a file.

The file is JSON Lines: a header with the base model and the settings, a line for each `LogEntry`, and a last
line with the kept revisions and the folder's limits. The lines form a hash chain,

    hash = SHA-256(the previous line's hash + this line's other fields)

so a line that was changed, removed or cut off is noticed when the log is read.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from fastweights.common.checks import check_format
from fastweights.common.errors import InputError
from fastweights.common.integrity import text_digest
from fastweights.common.terminal import escaped
from fastweights.reader.settings import ReaderSettings, migrated

FORMAT_VERSION = 4
ACCEPTED = "accepted"
UNNAMED = "(unnamed)"


@dataclass(frozen=True, kw_only=True)
class LogEntry:
    """A read, a rollback, a fork or a `forget`. The fields from `text_hash` to `torch` describe a read.

    Attributes:
        time: in UTC, as ISO 8601.
        parent, revision: the current revision before and after. A rejected read leaves them equal.
        source: what the caller named the text that was read or forgotten; for a fork, the folder that it
            came from.
        file: the real path of the file that `source` named, if it named one.
        verdict: "accepted", or "rejected: " and the reason.
        text_hash: SHA-256 of the text's UTF-8. A text that was given as ids, or read with special tokens in
            it, is hashed as a string such as "ids:72,105,33".
        passages_hash: SHA-256 of the copy of the text that the folder keeps, if it keeps one.
        tokens: the text's length.
        position: where its first token is in the stream. Only a folder with slots records this.
        surprise: the mean loss in nats, each chunk's from before it was learned.
        change: ‖the memory after − before‖ / ‖the weights that it starts from‖.
        probe: the probe's mean loss with this memory minus that with none, in nats, if it was scored.
        probe_margin: the most that this read alone was allowed to add to `probe`.
        memory_hash: SHA-256 of the revision's tensors. A `forget` that makes a revision has one too.
        device, threads, dtype, torch: how it was computed.
        hash: of the log up to and including this entry. Later entries do not change it.

    Example:
        >>> with fw.Reader.open("memory") as reader:
        ...     _ = reader.read([72, 105, 33], source="greeting")
        ...     (entry,) = reader.log()
        >>> entry.action, entry.source, entry.tokens, entry.parent, entry.revision
        ('read', 'greeting', 3, 0, 1)
    """

    time: str
    action: Literal["read", "rollback", "fork", "forget"]
    parent: int
    revision: int
    source: str | None = None
    file: str | None = None
    verdict: str = ACCEPTED
    text_hash: str | None = None
    passages_hash: str | None = None
    tokens: int | None = None
    position: int | None = None
    surprise: float | None = None
    change: float | None = None
    probe: float | None = None
    probe_margin: float | None = None
    memory_hash: str | None = None
    device: str | None = None
    threads: int | None = None
    dtype: str | None = None
    torch: str | None = None
    hash: str | None = None

    @property
    def name(self) -> str:
        """The source, as tables and commands spell it."""
        return UNNAMED if self.source is None else self.source

    @property
    def span(self) -> range:
        """The positions of a read's tokens, in a folder with slots."""
        start = self.position or 0
        return range(start, start + (self.tokens or 0))


@dataclass(frozen=True)
class Log:
    """What a folder's log says.

    Attributes:
        header: the format's version, the base model and the settings. It stays as it was first written, as
            every hash depends on it, and a user may have kept one.
        kept: the revisions that have a file.
        keep, probe_margin: the most revisions, and how much worse the probe may get. None is no limit.
    """

    header: dict[str, Any]
    entries: tuple[LogEntry, ...] = ()
    kept: Sequence[int] = ()
    keep: int | None = 8
    probe_margin: float | None = 0.1

    @classmethod
    def new(cls, model: dict[str, str], settings: ReaderSettings, **limits: Any) -> Self:
        if settings.kind == "slots":
            # In a nearly empty table, a note such as "The budget is 1000000." costs up to 0.3 nats. That
            # fades as the table fills, and slots can be forgotten exactly, so their margin is wider.
            limits.setdefault("probe_margin", 0.5)
        return cls({"format_version": FORMAT_VERSION, "model": model, "settings": asdict(settings)}, **limits)

    @cached_property
    def settings(self) -> ReaderSettings:
        stored = self.header["settings"]
        return ReaderSettings(**(migrated(stored) if self.header["format_version"] < 4 else stored))

    @property
    def revision(self) -> int:
        return self.entries[-1].revision if self.entries else 0

    def then(self, action: Any, revision: int | None = None, **facts: Any) -> Self:
        """With one more entry, which goes to `revision`, or makes a new one if it has a `memory_hash`."""
        if "memory_hash" in facts:
            revision = max(self.revisions(), default=0) + 1
        entry = LogEntry(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            action=action,
            parent=self.revision,
            revision=self.revision if revision is None else int(revision),
            **facts,
        )
        return replace(self, entries=(*self.entries, entry))

    def revisions(self) -> dict[int, LogEntry]:
        """The read or the `forget` that made each revision."""
        return {entry.revision: entry for entry in self.entries if entry.memory_hash}

    def lineage(self, revision: int | None = None) -> list[LogEntry]:
        """The entries that led to `revision` (by default the current one), oldest first."""
        made_by, found = self.revisions(), []
        revision = self.revision if revision is None else revision
        while revision:
            found.append(made_by[revision])
            revision = made_by[revision].parent
        return found[::-1]

    def documents(self, revision: int | None = None) -> list[LogEntry]:
        """The reads that `revision` holds: those of its lineage that were not forgotten, oldest first."""
        held: list[LogEntry] = []
        for entry in self.lineage(revision):
            if entry.action == "forget":
                held = [read for read in held if read.source != entry.source]
            else:
                held.append(entry)
        return held

    def sources(self) -> set[str]:
        """Every source that was ever read, as the index or a chat may quote one that no revision holds."""
        return {entry.name for entry in self.revisions().values()}

    def starts_document(self, source: str | None) -> bool:
        reads = [entry for entry in self.lineage() if entry.action == "read"]
        return bool(reads) and reads[-1].source != source

    def kept_documents(self) -> dict[int, LogEntry]:
        """The reads that any kept revision holds, by the revision that each made."""
        return {read.revision: read for revision in self.kept for read in self.documents(revision)}

    def records(self) -> Iterator[dict[str, Any]]:
        """Each line's content. Only the last has `kept`, so a log that was cut short is noticed."""
        # Empty fields are left out, so that a release which adds one changes no old line's hash.
        entries = ({name: x for name, x in vars(entry).items() if x is not None} for entry in self.entries)
        end, digest = {"kept": self.kept, "keep": self.keep, "probe_margin": self.probe_margin}, ""
        for record in (self.header, *entries, end):
            digest = _chained(digest, record)
            yield {**record, "hash": digest}

    def hashed_entries(self) -> list[LogEntry]:
        _, *lines, _ = self.records()
        return [replace(entry, hash=line["hash"]) for entry, line in zip(self.entries, lines, strict=True)]

    def to_bytes(self) -> bytes:
        return "".join(json.dumps(record, allow_nan=False) + "\n" for record in self.records()).encode()


def read_log(file: Path) -> Log:
    """The log in `file`, if its hash chain is whole."""
    records: list[dict[str, Any]] = []
    digest, number = "", 1
    try:
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").rstrip().split("\n"), 1):
            record = json.loads(line)
            if number == 1:
                check_format(record["format_version"], FORMAT_VERSION, escaped(file))
            if record.pop("hash") != (digest := _chained(digest, record)):
                raise ValueError
            records.append(record)
        header, *entries, end = records
        logged = tuple(LogEntry(**entry) for entry in entries)
        return Log(header, logged, end["kept"], end["keep"], end["probe_margin"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"the log {escaped(file)} was edited or damaged: its hash chain breaks at line {number}; "
            "restore the folder from a copy"
        ) from None


def _chained(previous: str, record: dict[str, Any]) -> str:
    return text_digest(previous + json.dumps(record, sort_keys=True))
