"""Tables show users' text as it is, in straight columns."""

import pytest

from fastweights.common.terminal import table_lines


def test_columns_are_two_spaces_apart_and_may_align_right():
    rows = [["name", "size", "note"], ["  a", "1,000", ""], ["", "", ""], ["bb", "7", "x  y"]]
    assert list(table_lines(rows, right=[1])) == ["name   size  note", "  a   1,000", "", "bb        7  x  y"]
    assert list(table_lines([["a", "", "b"]])) == ["a    b"]
    assert list(table_lines([])) == []


@pytest.mark.parametrize("text", ["北京", "🐋🐋", "Zoe\u0308s"])
def test_a_cell_is_as_wide_as_it_looks(text):
    assert list(table_lines([[text, "a"], ["12345", "b"]])) == [f"{text}   a", "12345  b"]


def test_a_cell_is_never_markup_and_never_wrapped_or_cut(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    cells = ["[red]a[/] [/b] :smile: \\[c]", "long words " * 500 + "end", "x" * 5000]
    assert list(table_lines([cells])) == ["  ".join(cells)]


def test_a_cell_cannot_add_a_line_or_steer_the_terminal():
    assert list(table_lines([["a\nb\t\x1b[2J", "c"]])) == [r"a\nb\t\x1b[2J  c"]


def test_rows_of_different_lengths_are_refused():
    with pytest.raises(ValueError):
        list(table_lines([["a", "b"], ["c"]]))
