"""Every file of a folder that matches `--glob` is read, or reported."""

import errno
import os
from pathlib import Path

import pytest

from fastweights.cli import main
from fastweights.common.errors import InputError
from fastweights.data.documents import find_files

FILES = ["a.txt", "b.md", "x/c.txt", "x/y/d.txt", "x/y/z/e.txt", "x/y/z/f.md", "w/g.txt"]


@pytest.fixture(autouse=True)
def books(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (*(f"books/{name}" for name in FILES), "elsewhere/deep/h.txt", "third/i.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text")


def found(glob, folder="books"):
    return "".join(sorted(file.stem for file in find_files([folder], glob)))


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*", "abcdefg"),
        ("**", "abcdefg"),
        ("*.txt", "acdeg"),
        ("**/*.txt", "acdeg"),
        ("{{a,b}}.{{md,txt}}", "ab"),
        ("**.txt", "acdeg"),
        ("x/*.txt", "c"),
        ("x/**/*.txt", "cde"),
        ("./x/**/**/*.txt", "cde"),
        ("x/**", "cdef"),
        ("x/**/z/*", "ef"),
        ("**/y/**/*.md", "f"),
        ("books/*.txt", "a"),
        ("books/**/*.md", "bf"),
        ("{here}/books/x/**/*.txt", "cde"),
    ],
)
def test_patterns(glob, expected):
    assert found(glob.format(here=Path.cwd())) == expected


def test_a_hidden_name_is_found_only_by_its_dot():
    Path("books/x").rename("books/.x")
    Path("books/a.txt").rename("books/.x/.a.txt")
    assert found("**/*.txt") == "g"
    assert found(".x/**/*.txt") == "cde"
    assert found(".x/.*.txt") == ".a"


def test_a_folder_above_matches_only_if_none_inside_does():
    Path("x").mkdir()
    Path("books").rename("x/books")
    assert found("x/**/*.txt", "x/books") == "cde"
    assert found("x/**/*.txt", "x") == "acdeg"


@pytest.mark.parametrize("glob", [".", "./", "..", "/", "[", "*.pdf"])
def test_a_pattern_that_names_nothing_is_refused(glob):
    with pytest.raises(InputError, match="--glob"):
        found(glob)


def test_links_are_followed_and_each_file_comes_once(capsys):
    links = {
        "books/far": "elsewhere",
        "elsewhere/on": "third",
        "third/back": "elsewhere",
        "books/x/round": "books",
        "books/0.txt": "books/a.txt",
        "books/alias": "elsewhere",
    }
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    assert found("*.txt") == "acdeghi"
    assert found("far/**/*.txt") == found("alias/**/*.txt") == "hi"
    assert not capsys.readouterr().err


def test_what_cannot_be_read_is_reported(monkeypatch, capsys):
    def scandir(folder, original=os.scandir):  # Modes would not stop root.
        if Path(folder).name == "y":
            raise PermissionError(errno.EACCES, "Permission denied", folder)
        return original(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    for link, target in {"gone": "nowhere", "knot": "knot", "up": ".."}.items():
        Path("books", link).symlink_to(target)
    assert found("*.txt") == "acg"
    warned = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert sorted(warned) == ["books/gone", "books/knot", "books/up", "books/x/y"]


@pytest.mark.parametrize(
    "command", ["train books --out new", "train third --out books", "eval perplexity a books", "levels books"]
)
def test_a_folder_that_cannot_be_entered_is_named(command, monkeypatch, capsys):
    def stat(path, original=os.stat, **options):  # Modes would not stop root.
        if Path(str(path)).parent.name == "books":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat)
        assert main(command.split()) == 1
    assert "books'; check the path, its permissions" in capsys.readouterr().err
