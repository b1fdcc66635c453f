"""The scripts in benchmarks/ and examples/ still fit the package. None does any work when it is imported."""

import runpy

import pytest
from helpers import ROOT

SCRIPTS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")])
OPTIONAL = {"fastembed", "onnx", "titans_pytorch", "triton"}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)  # as `python SCRIPT` does
    try:
        names = runpy.run_path(str(script))
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"{error.name} is not installed")
    assert names["__doc__"]
