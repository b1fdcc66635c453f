"""Code that a user names on the command line."""

import os
import sys
from pathlib import Path

import pytest

from fastweights.common.errors import InputError
from fastweights.common.plugins import load_object

DATACLASS = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Thing:
    size: int = 3
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")):
            del sys.modules[name]


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, "utf-8")


@pytest.mark.parametrize("file", ["mine.py", "a folder/my-memory.v2.py", "parts/os.py"])
def test_a_file_runs_once_however_it_is_named(file, tmp_path):
    write(file, DATACLASS)
    thing = load_object(f"{file}:Thing")
    assert thing().size == 3
    assert load_object(f"{tmp_path / file}:Thing") is thing
    assert sys.modules["os"] is os


def test_files_of_one_name_in_two_folders_stay_apart():
    write("a/mine.py", "value = 1")
    write("b/mine.py", "value = 2")
    assert [load_object(f"{folder}/mine.py:value") for folder in "aba"] == [1, 2, 1]


def test_a_file_shares_objects_with_the_modules_beside_it():
    write("code/shared_parts.py", DATACLASS)
    write("code/mine.py", "def later():\n    import shared_parts\n    return shared_parts.Thing")
    assert load_object("code/mine.py:later")() is load_object("code/shared_parts.py:Thing")


def test_a_module_may_be_installed_or_in_the_current_folder():
    write("my_package/parts.py", DATACLASS)
    assert load_object("my_package.parts:Thing")().size == 3
    assert load_object("os.path:join") is os.path.join


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.py", "names no Python object; write FILE.py:NAME"),
        ("mine.py:", "names no Python object"),
        ("code/mine:Thing", "names no Python object"),
        ("other.py:Thing", "there is no file other.py"),
        ("no_package.parts:Thing", "there is no module no_package.parts"),
        ("mine.py:thing", "mine.py has no 'thing'; choose from Thing, value$"),
    ],
)
def test_a_wrong_reference_is_explained(reference, message):
    write("mine.py", "import os\nfrom pathlib import Path\nclass Thing: pass\nvalue = Thing()\n_hidden = 1")
    with pytest.raises(InputError, match=message):
        load_object(reference)


@pytest.mark.parametrize("source", ["broken.py", "bro-ken.py", "broken"])
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import json\njson.loads('{')", "line 2: JSONDecodeError: Expecting"),
        ("def f():\n    return 1 / 0\nf()", "line 2: ZeroDivisionError"),
        ("x = 1\ndef f(:", "line 2: SyntaxError"),
        ("import not_installed", "line 1: ModuleNotFoundError: No module named 'not_installed'"),
        ("raise SystemExit(2)", "line 1: SystemExit"),
    ],
)
def test_an_error_in_the_code_names_its_line_and_can_be_fixed(source, code, message):
    file = source.removesuffix(".py") + ".py"
    write(file, code)
    with pytest.raises(InputError, match=f"{file}, {message}"):
        load_object(f"{source}:value")
    write(file, "value = 7")
    assert load_object(f"{source}:value") == 7
