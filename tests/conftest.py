import os

import pytest
import torch
from hypothesis import settings

# The tensors are tiny, so more threads only wait for each other.
torch.set_num_threads(1)

# Every test is a small job, which would otherwise take the kernels or not as the earlier tests decide.
os.environ["FASTWEIGHTS_CPU_KERNELS"] = "always"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_for_hope") and "hope" in item.callspec.id:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Checks that a command fails with one line that holds some phrases, and changes no file."""
    # These bring in Triton, so they must wait for its setting above.
    from helpers import run_files

    from fastweights.cli import main

    monkeypatch.chdir(tmp_path)

    def check(arguments, *phrases):
        before = run_files(tmp_path)
        assert main(arguments) != 0
        out, err = capsys.readouterr()
        assert not out
        assert err.startswith("error: ") and err.count("\n") == 1 and "; " in err, err
        assert all(phrase in err for phrase in phrases), err
        assert run_files(tmp_path) == before

    return check


@pytest.fixture
def tuned_interpreter(monkeypatch):
    """Triton's interpreter, rounding to bfloat16 as a GPU does, and at twice its speed."""
    from triton.runtime import interpreter

    def convert(x, source, target, _):
        if target.is_bf16():  # The interpreter would truncate.
            assert source.is_fp32()
            return torch.tensor(x).bfloat16().view(torch.uint16).numpy()
        assert source.is_bf16() and target.is_fp32()
        return x.astype("uint32") << 16

    def call(self, *arguments, first_call=interpreter.InterpretedFunction.__call__, **options):
        # It patches the whole language on every call inside a kernel, though the first call is enough.
        if self.fn in self.rewritten_fn:
            return self.rewritten_fn[self.fn](*arguments, **options)
        return first_call(self, *arguments, **options)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture
def clock():
    from stores import Clock

    return Clock()


@pytest.fixture
def store(tmp_path, clock):
    """An `AgentMemory` in `store.db`."""
    from stores import open_store

    with open_store(tmp_path / "store.db", clock) as opened:
        yield opened
