"""A fault in the cache of compiled kernels costs a compilation at most."""

import errno
import runpy

import numba
import numpy as np
import pytest
import torch
from numba.core import caching

from fastweights.ops.cpu import launch
from fastweights.ops.cpu.caching import _say_once

KERNEL = """
def fill(first, stop, out):
    for i in range(first, stop):
        out[i] = 7
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a tiny kernel as a new process would, and says whether it had to be compiled."""
    (source := tmp_path / "tiny.py").write_text(KERNEL)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(caching.UserWideCacheLocator, "get_cache_path", lambda _: str(tmp_path / "home"))
    _say_once.cache_clear()

    def run():
        kernel, out = launch.Kernel(runpy.run_path(str(source), run_name=__name__)["fill"]), torch.zeros(3)
        kernel.run_on_tensors(3, 0, out)
        assert out.tolist() == [7, 7, 7]
        return not kernel.stats.cache_hits

    return run


def failing(code):
    def fail(*_, **__):
        raise OSError(code, errno.errorcode[code])

    return fail


def with_changed_code(content):
    place = content.index(b"\x7fELF") + 100 if b"\x7fELF" in content else len(content) // 2
    return content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda content: content[:-20], lambda content: bytes(len(content)), with_changed_code],
)
def test_a_damaged_file_is_compiled_again_and_replaced(compiles, tmp_path, damage):
    assert compiles()
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    assert compiles() and not compiles()


def test_a_full_disk_stops_nothing(compiles, monkeypatch, capsys):
    with monkeypatch.context() as full:
        full.setattr("pathlib.Path.write_bytes", failing(errno.ENOSPC))
        assert compiles() and compiles()
    assert capsys.readouterr().err.count("could not keep") == 1
    assert compiles() and not compiles()


@pytest.mark.parametrize("folder", ["chosen", "beside the source"])
def test_a_warm_cache_is_used_once_it_is_read_only(compiles, monkeypatch, folder):
    if folder != "chosen":
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    assert compiles()
    monkeypatch.setattr(caching.tempfile, "TemporaryFile", failing(errno.EROFS))  # Root ignores modes.
    assert not compiles()


def test_a_cold_read_only_cache_gives_way_to_the_next_folder(compiles, monkeypatch, tmp_path):
    monkeypatch.setattr(caching.UserProvidedCacheLocator, "ensure_cache_path", failing(errno.EROFS))
    assert compiles() and not compiles()
    assert list((tmp_path / "__pycache__").glob("*.nbc"))


def test_a_kernels_array_is_writable_and_leaves_its_tensor_resizable():
    x = torch.zeros(4, requires_grad=True)
    launch.arrays(x)[:] = np.arange(4)
    assert x.tolist() == [0, 1, 2, 3] and x.untyped_storage().resizable()
