"""Keeping compiled kernels between processes. A fault of the cache costs a compilation, and nothing else.

Numba's own cache raises on a damaged file or a full disk, runs damaged machine code, and does not look in a
folder that it cannot write to. This one keeps Numba's folders and files.
"""

import hashlib
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import caching, config, serialize
from numba.core.compiler import CompileResult


class KernelCache(caching.NullCache):
    """The cache of one kernel, whose `__qualname__` must change whenever its code does."""

    def __init__(self, kernel: Any) -> None:
        name = (
            f"{Path(kernel.__code__.co_filename).stem}.{kernel.__qualname__}.{sys.implementation.cache_tag}"
        )
        self._stores = [_Store(folder, name, None) for folder in _folders(kernel)]

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        key = signature, context.codegen().magic_tuple()
        for store in self._stores:
            with suppress(Exception):  # A damaged pickle can raise anything.
                checksum, content = store.load(key)
                if hashlib.sha256(content).digest() == checksum:
                    stored_key, parts = pickle.loads(content)
                    if stored_key == key:
                        return CompileResult._rebuild(context, *parts)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        key = signature, result.codegen.magic_tuple()
        content = serialize.dumps((key, result._reduce()))
        try:
            self._stores[-1].save(key, (hashlib.sha256(content).digest(), content))
        except OSError as error:
            _say_not_kept(error.strerror)


class _Store(caching.IndexDataCacheFile):
    def _load_index(self) -> dict[Any, str]:
        """A damaged index counts as empty, so that the next save replaces it."""
        with suppress(Exception):
            index = super()._load_index()
            if set(index.values()) == {self._data_name(n + 1) for n in range(len(index))}:
                return index
        return {}


def _folders(kernel: Any) -> Iterator[str]:
    """Numba's folders in its order of preference, up to the first that can be written to."""
    chosen = [caching.UserProvidedCacheLocator] if config.CACHE_DIR else []  # type: ignore[attr-defined]
    for kind in (*chosen, caching.InTreeCacheLocator, caching.UserWideCacheLocator):
        locator: Any = kind(kernel, kernel.__code__.co_filename)
        yield locator.get_cache_path()
        with suppress(OSError):
            locator.ensure_cache_path()
            return


@cache
def _say_not_kept(reason: str) -> None:
    print(
        f"fastweights: could not keep the compiled kernels ({reason}), so the next run compiles them again; "
        "set NUMBA_CACHE_DIR to a folder with room",
        file=sys.stderr,
    )
