"""`Tenant.sync`: making a tenant's passages equal to the files of a folder.

There is no record but the passages themselves. Each has its folder in its metadata, and its file as its
source. So an export carries all that is needed, and a sync also mends whatever else has happened since the
last one. A file changes in one transaction, and its passages do not pass the gate.
"""

import hashlib
import json
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable, progress_bars
from fastweights.data.conversion import LEAVE_OUT, needs_conversion
from fastweights.data.documents import JSON_SUFFIXES, NoFiles, Texts
from fastweights.store import lifecycle
from fastweights.store.inputs import check_name
from fastweights.store.items import Record, Synced, TierName
from fastweights.store.labels import indexed
from fastweights.store.lifecycle import Records
from fastweights.store.opened import OpenStore
from fastweights.store.texts.credentials import mask_warnings, masked_keys
from fastweights.store.texts.passages import document_entries
from fastweights.store.writing.exports import is_export

_FOLDER, _DIGEST = "synced_folder", "synced_digest"  # keys of metadata
_TIER: TierName = "semantic"
# Files wait until they have this many new passages, which are then embedded and written together.
_BATCH = 256
_MEDIA = ("image/", "audio/", "video/")
# Media that Python does not know, fonts, compiled code, and what editors and file managers leave behind.
_NO_DOCUMENT = re.compile(r"(?i)(\.(webp|mkv|m4a|flac|ogg|[ot]tf|woff2?|pyc)|~|^thumbs\.db|^desktop\.ini)$")
_INSTALLED = {"node_modules", "site-packages"}  # Folders of other people's code.
_UNREAD_FORMAT = re.compile(r"(?i)\.(rtf|od[tsp]|pptx?|xls[xm]?|epub|pages|numbers|zip|7z|rar|tar|t?gz|xz)")


# What a file should have in the store: by each passage's text, its metadata. A deleted file has none.
_Passages = dict[str, dict[str, Any]]


class _Change:
    """What turns the `stored` passages of a file into its present ones. Those that stay keep their ids."""

    def __init__(self, name: str, passages: _Passages, stored: list[Record]) -> None:
        self.name, self.passages, self.was_stored = name, passages, bool(stored)
        self.kept = {record.text: record for record in reversed(stored) if record.text in passages}
        self.stale = [record for record in stored if self.kept.get(record.text or "") is not record]
        self.new = [text for text in passages if text not in self.kept]
        self.growth = len(self.new) - sum(record.state == "current" for record in self.stale)

    def apply(self, records: Records, vectors: dict[str, np.ndarray]) -> None:
        lifecycle.erase(records, self.stale, "forgotten")
        for text, metadata in self.passages.items():
            if (record := self.kept.get(text)) is None:
                record = Record.new(text, _TIER, self.name, "trusted", records.now, metadata=metadata)
                records.insert(record, vectors[text])
                records.log("stored", record, record.source)
                continue
            others = {key: value for key, value in record.metadata.items() if key != _DIGEST}
            if others | metadata != record.metadata:
                records.relabel(replace(record, metadata=others | metadata))
                records.log("labelled", record)
            if record.state == "current" and records.has_expired(record):
                records.revive(record)


class Sync:
    """One call of `Tenant.sync`, which describes the arguments.

    Attributes:
        masks: a sentence for each file in whose new passages a secret was masked.
    """

    def __init__(
        self, store: OpenStore, tenant: str, folder: Path, glob: str, encoding: str, keep_secrets: bool
    ) -> None:
        self._store, self._tenant, self._folder, self._keep_secrets = store, tenant, folder, keep_secrets
        self._texts = Texts([str(folder)], glob, encoding)
        self._key = printable(os.path.realpath(folder))
        self._own_keys = {self._key}  # and those that the folder had before it moved
        self._result = Synced()
        self.masks: list[str] = []

    def run(self, allow_empty: bool) -> Synced:
        found = self._find(allow_empty)
        with self._store.records(self._tenant, write=False) as records:
            folders = _synced_names(records)
        for key in () if indexed(self._key) in folders else folders:
            if isinstance(key, str) and not os.path.lexists(key) and self._was_at(key, folders[key], found):
                self._own_keys.add(key)
        known = {name for key in self._own_keys for name in folders.get(indexed(key), ())}
        # A file that the search did not reach may still be there, as under another `glob`.
        identities = set(map(_identity, found.values()))
        paths = {name: self._folder / name for name in sorted(known - found.keys())}
        gone = {name for name, path in paths.items() if _is_gone(path, identities, self._folder)}
        try:
            self._write({name: {} for name in sorted(gone)}, [])
            present = [(name, path) for name, path in (found | paths).items() if name not in gone]
            with progress_bars(transient=True) as bars:
                self._update(bars.track(present, description="Syncing"))
        finally:
            self._store.database.scrub()
        return self._result

    def _find(self, allow_empty: bool) -> dict[str, Path]:
        """The folder's documents, by name."""
        shown = printable(str(self._folder))
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(f"{shown} is not a folder; give the folder that holds the documents")
        try:
            files = self._texts.files if self._folder.exists() else []
        except NoFiles:
            files = []
        kinds = mimetypes.MimeTypes().types_map[True]  # Python's own, which are alike on every machine.
        names = {
            file.relative_to(self._folder).as_posix(): file
            for file in files
            if not (kinds.get(file.suffix.lower(), "").startswith(_MEDIA) or _NO_DOCUMENT.search(file.name))
            and not self._store.database.owns(file)
            and _INSTALLED.isdisjoint(file.relative_to(self._folder).parts)
        }
        if not (names or allow_empty):
            fault = f"has no documents that match {self._texts.glob!r}"
            raise InputError(
                f"{shown} {fault if self._folder.exists() else 'does not exist'}, so nothing was changed; "
                "check it, or to erase its passages give allow_empty=True (--allow-empty)"
            )
        return {name if self._keep_secrets else masked_keys(name): file for name, file in names.items()}

    def _was_at(self, key: str, names: set[str], found: dict[str, Path]) -> bool:
        """Whether this folder is the one that was synced as `key`: it has most of that one's passages."""
        if 2 * len(names & found.keys()) < len(names):
            return False
        kept = total = 0
        for name in names:
            with self._store.records(self._tenant, write=False) as records:
                total += len(stored := _stored(records, name, {key}))
            if name in found and (passages := self._read(name, found[name], stored)):
                kept += len(_Change(name, passages, stored).kept)
        return 2 * kept > total

    def _update(self, paths: Iterable[tuple[str, Path]]) -> None:
        files, texts, growth = dict[str, _Passages](), list[str](), 0
        for name, path in paths:
            with self._store.records(self._tenant, write=False) as records:
                stored, room = _stored(records, name, self._own_keys), records.room(_TIER)
            if (passages := self._read(name, path, stored)) is None:
                continue
            # This is tested again while writing. Here it saves embedding a file that cannot fit.
            if self._fits(change := _Change(name, passages, stored), room - growth):
                files[name] = passages
                texts += change.new
                growth += change.growth
            if max(len(texts), len(files)) >= _BATCH:
                self._write(files, texts)
                files, texts, growth = {}, [], 0
        self._write(files, texts)

    def _read(self, name: str, path: Path, stored: list[Record]) -> _Passages | None:
        """None if the file cannot be read.

        Converting a PDF is slow. So one passage of such a file has a digest, of the file and of all its
        passages, and while that holds, the stored passages are the right ones.
        """
        try:
            check_name(f"the name of {printable(str(path))}", name)
            content = None
            # An export's text would make passages of what is quarantined, forgotten since, or another's.
            if not path.stat().st_size or is_export(path):
                return {}
            if needs_conversion(path):
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            passages = {str(each.text): {"heading": each.metadata.get("heading", "")} for each in stored}
            digests = [each.metadata.get(_DIGEST) for each in stored]
            if content is None or self._digest(content, passages) not in digests:
                entries = document_entries(self._text(path), name, self._keep_secrets)
                passages = {entry["text"]: entry["metadata"] for entry in entries}
        except (ValueError, OSError) as error:
            reason = getattr(error, "strerror", None)
            self._result.failed[name] = f"{path} cannot be read ({reason})" if reason else str(error)
            return None
        if content and passages:
            passages[min(passages)][_DIGEST] = self._digest(content, passages)
        return {text: metadata | {_FOLDER: self._key} for text, metadata in passages.items()}

    def _text(self, path: Path) -> str:
        if _UNREAD_FORMAT.fullmatch(path.suffix):
            remedy = f"save it as .docx, .pdf or .csv, or {LEAVE_OUT}"
            raise InputError(f"{path} is in a format that is not read; {remedy}")
        if path.suffix.lower() in JSON_SUFFIXES:
            with suppress(InputError):  # Unless each of its lines has a "text", it is taken as it is written.
                return self._texts.text(path)
        return replace(self._texts, text_key="").text(path)  # A copy, as `Texts` keeps what it has converted.

    def _digest(self, content: str, passages: Iterable[str]) -> str:
        parts = [content, self._texts.encoding, self._keep_secrets, sorted(passages)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def _fits(self, change: _Change, room: int) -> bool:
        """Nothing is evicted for a file, as that would be a note, or a passage of another file."""
        if change.growth > max(room, 0):
            self._result.failed[change.name] = (
                f"{self._folder / change.name} needs room for {change.growth:,} more passages, and the "
                f"{_TIER} tier has {max(room, 0):,}; raise its capacity"
            )
        return change.name not in self._result.failed

    def _write(self, files: dict[str, _Passages], missing: list[str]) -> None:
        """`missing` are the texts that needed vectors when the files were read."""
        vectors: dict[str, np.ndarray] = {}
        while files:
            if missing:
                vectors |= zip(missing, self._store.embed(missing), strict=True)
            with self._store.records(self._tenant, write=True, create=bool(vectors)) as records:
                changes = [_Change(x, files[x], _stored(records, x, self._own_keys)) for x in files]
                # Another writer may have erased passages meanwhile.
                if missing := [text for change in changes for text in change.new if text not in vectors]:
                    continue
                for change in changes:
                    if self._fits(change, records.room(_TIER)):
                        change.apply(records, vectors)
                        self._note(change)
                return

    def _note(self, change: _Change) -> None:
        result, name = self._result, change.name
        if not (change.new or change.stale):
            result.unchanged.append(name)
        elif change.was_stored:
            (result.updated if change.passages else result.removed).append(name)
        else:
            result.added.append(name)
        for message in () if self._keep_secrets else mask_warnings(change.new):
            self.masks.append(f"{printable(name)}: {message}")


def _synced_names(records: Records) -> dict[Any, set[str]]:
    """By each folder's key, as it is indexed, the names of its files."""
    mirror, keys, found = records.mirror(), records.labels().values(_FOLDER), defaultdict(set)
    sources, slots = {code: name for name, code in mirror.sources.items()}, mirror.slots(list(keys))
    corrections = set(mirror.corrections.values())
    for number, code in zip(mirror["number"][slots].tolist(), mirror["source"][slots].tolist(), strict=True):
        if number not in corrections:
            found[keys[number]].add(sources[code])
    return dict(found)


def _stored(records: Records, name: str, keys: set[str]) -> list[Record]:
    """A file's passages. A user's correction of one inherits its metadata, but is the user's own."""
    mirror = records.mirror()
    named = map(records.at, mirror["number"][mirror["source"] == mirror.sources.get(name, -1)])
    return [each for each in named if not each.supersedes and str(each.metadata.get(_FOLDER)) in keys]


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_dev, status.st_ino
    except OSError:
        return None


def _is_gone(path: Path, others: set[tuple[int, int] | None], folder: Path) -> bool:
    """Whether the file is surely deleted, or is now one of the `others`, as after a change of case."""
    if ".." in path.parts[len(folder.parts) :] or not path.is_relative_to(folder):
        return True  # An import gave this name, which must not lead a sync out of its folder.
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        # A link that leads nowhere may be to a drive that is not mounted.
        steps = (path, *path.parents)[: len(path.parts) - len(folder.parts)]
        return not any(step.is_symlink() and not step.exists() for step in steps)
    except (OSError, ValueError):
        return False
    return (status.st_dev, status.st_ino) in others or not path.is_file()
