"""Moving a tenant out of a store, and into one."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np

from fastweights.common.errors import InputError
from fastweights.common.files import write_whole
from fastweights.common.terminal import printable
from fastweights.store.export_format import MARK, Export, read_export
from fastweights.store.merging import Merge
from fastweights.store.shared import Shared


def export_file(shared: Shared, tenant: str, path: Path) -> int:
    if not _can_write(path, shared.database.path):
        raise InputError(f"{printable(str(path))} exists, and is not an export; choose another name")
    with shared.records(tenant, write=False) as records:
        if not records.tenant:
            raise InputError(f"{shared.database.name} has no tenant {tenant!r:.40}; check the name")
        settings = {name: records.database.setting(name) for name in ("tiers", "untrusted_per_hour")}
        header = {"settings": settings, "gate": asdict(records.gate()), "refusals": records.refusals()}
        export = Export(header, records.where(), records.events())
    write_whole(path, export.to_bytes())
    return len(export.items)


def _can_write(path: Path, store: Path) -> bool:
    # Closing any handle on the store's own files would drop SQLite's locks on them.
    own = [f"{store}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]
    if os.path.realpath(path) in own:
        return False
    # This comes first, as another export may make the file at any moment.
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not (start := file.read(40)) or MARK.encode() in start


def import_file(shared: Shared, tenant: str, path: Path, encoding: str) -> int:
    export = read_export(path, encoding, shared.now())
    # Embedding is slow. So it comes after every refusal, is only of what is needed, and holds no lock.
    with shared.records(tenant, write=False) as records:
        missing = Merge(shared, records, export).texts()
    vectors: dict[str, np.ndarray] = {}
    while True:
        if missing:
            vectors |= zip(missing, shared.embed(missing), strict=True)
        with shared.records(tenant, write=True, create=True) as records:
            merge = Merge(shared, records, export)
            # Another writer may have changed what is needed.
            if not (missing := [text for text in merge.texts() if text not in vectors]):
                count = merge.apply(vectors)
                break
    if merge.erased:
        shared.database.scrub()
    return count
