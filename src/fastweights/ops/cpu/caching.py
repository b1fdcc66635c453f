"""Keeping compiled kernels between processes. A fault of the cache costs a compilation, and nothing else.

Numba's own cache raises on a damaged file or a full disk, runs damaged machine code, does not look in a
folder that it cannot write to, and misses a change in another file than the kernel's. This one keeps only
Numba's folders. A file is one compiled kernel, after its checksum.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config, serialize
from numba.core.compiler import CompileResult

from fastweights.common.files import write_whole


class KernelCache(caching.NullCache):
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for file in self._files(signature, context.codegen()):
            with suppress(Exception):  # A damaged pickle can raise anything.
                checksum, content = pickle.loads(file.read_bytes())
                if sha256(content).digest() == checksum:
                    return CompileResult._rebuild(context, *pickle.loads(content))
        _say_once("compiling CPU kernels for this machine; later runs reuse them")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        content = serialize.dumps(result._reduce())
        *_, file = self._files(signature, result.codegen)
        try:
            write_whole(file, pickle.dumps((sha256(content).digest(), content)))
        except OSError as error:
            _say_once(
                f"could not keep the compiled kernels ({error.strerror}), so the next run compiles them "
                "again; set NUMBA_CACHE_DIR to a folder with room"
            )

    def _files(self, signature: Any, codegen: Any) -> Iterator[Path]:
        """In Numba's folders by its order of preference, up to the first that can be written to."""
        versions = _source_digest(), numba.__version__, sys.implementation.cache_tag, codegen.magic_tuple()
        key = sha256(repr((versions, list(map(str, signature)))).encode()).hexdigest()[:24]
        chosen = [caching.UserProvidedCacheLocator] if config.CACHE_DIR else []  # type: ignore[attr-defined]
        for kind in (*chosen, caching.InTreeCacheLocator, caching.UserWideCacheLocator):
            locator: Any = kind(self._kernel, self._kernel.__code__.co_filename)
            yield Path(
                locator.get_cache_path(), f"{self._kernel.__module__}.{self._kernel.__name__}.{key}.nbc"
            )
            with suppress(OSError):
                locator.ensure_cache_path()
                return


@cache
def _source_digest() -> str:
    """Of all the files that a kernel may be made from."""
    return sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


@cache
def _say_once(message: str) -> None:
    print(f"fastweights: {message}", file=sys.stderr)
