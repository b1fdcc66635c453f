"""Cutting documents into passages, and telling what kind of turn a user's is."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweights.data.passages import Passage, split

SENTENCES = [f"Dr. J. Smith saw {number} whales, e.g. near the U.S. coast." for number in range(10, 22)]


def texts(text, size):
    return [passage.text for passage in split(text, size, len)]


@given(
    st.lists(st.sampled_from([*"aB. \n\r北。-=`é\t", "\n\n", "word ", ". A"])).map("".join),
    st.integers(1, 40),
)
def test_passages_fit_and_hold_the_whole_text_in_order(text, size):
    text = text.replace("---", "").replace("===", "")  # A heading is no part of a passage's text.
    found = texts(text, size)
    assert all(0 < len(passage) <= size for passage in found)
    assert "".join("".join(found).split()) == "".join(text.split())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_paragraphs_stay_whole_and_a_title_joins_the_next(newline):
    paragraphs = [" ".join(SENTENCES[:3]), SENTENCES[3]]
    text = (newline * 2).join(["Whales", *paragraphs])
    assert texts(text, 200) == [f"Whales\n\n{paragraphs[0]}", paragraphs[1]]


@pytest.mark.parametrize(
    "text", [" ".join(SENTENCES), textwrap.fill(" ".join(SENTENCES), 31), "\n".join(SENTENCES)]
)
def test_a_long_paragraph_is_cut_between_sentences(text):
    found = [" ".join(passage.split()) for passage in texts(text, 170)]
    assert found == [" ".join(SENTENCES[start : start + 3]) for start in range(0, 12, 3)]


def test_text_without_spaces_is_cut_at_its_stops_and_never_before_an_accent():
    assert texts("鲸鱼游回家了。" * 4, 15) == ["鲸鱼游回家了。" * 2] * 2
    assert all(passage[0] == "e" for passage in texts("e\u0301" * 21, 9))


def test_a_passage_has_the_headings_above_it():
    code = "```\n# a comment\n```"
    text = f"Top\n===\n\n## One ##\nFirst.\n### Deep\n{code}\n## Alone\n\nTwo\n---\nSecond.\n# End\nLast."
    assert list(split(text, 200, len)) == [
        Passage("First.", "Top > One"),
        Passage(code, "Top > One > Deep"),
        Passage("Alone\n\nSecond.", "Top > Two"),
        Passage("Last.", "End"),
    ]
    assert Passage("First.", "Top > One").headed("a.md") == "a.md > Top > One\nFirst."
    assert texts("# Only\n# titles", 200) == ["Only\n\ntitles"]
    for name in ("a.py", "b/Makefile"):
        assert list(split("# Be kind.\nx = 1", 200, len, name)) == [Passage("# Be kind.\nx = 1")]


def test_the_levels_of_restructured_headings_go_by_first_use():
    text = "=====\n Top\n=====\nOne\n~~~\nA.\n\nDeep\n====\n\nB.\n\nDeeper\n^^^^^^\nC.\n\nTwo\n~~~\nD."
    found = [passage.heading for passage in split(text, 200, len)]
    assert found == ["Top > One", "Top > One > Deep", "Top > One > Deep > Deeper", "Top > Two"]


@pytest.mark.parametrize(
    "menu",
    [
        ".. _boats:",
        ".. contents:: Inside\n   :depth: 2",
        "* [Home](/)\n* [About](about.html)",
        "1. Boats .... 3\n2. Oars .... 4\n3. Sails .... 9",
        "[Oars]: oars.md#size\n[Sails]: #sails",
        "[![build](https://a.example/b.svg)](https://a.example)",
        "[![build][badge]][ci]",
        "=-" * 30,
    ],
)
def test_a_menu_is_no_passage(menu):
    assert texts(f"{menu}\n\n# Boats\nA.\n# Oars\nB.\n# Sails\nC.", 200) == ["A.", "B.", "C."]


@pytest.mark.parametrize(
    "text", ["- eggs\n- milk\n- tea", "[Ada](https://a.example), [Bo](https://b.example)", "[Rates](r.md)"]
)
def test_a_list_is_no_menu(text):
    assert texts(text, 200) == [text]


@pytest.mark.parametrize(
    "text",
    [
        "4821\n9913\n7702",
        "- Boats: $10\n- Oars: $2\n- Sails: $5",
        "Boats ✅\nOars ❌\nSails ✅",
        "[A](a.md) 10\n[B](b.md) 20",
    ],
)
def test_numbers_and_signs_are_no_menu(text):
    assert texts(f"# 2024\n{text}\n# Boats\nA.\n# Oars\nB.\n# Sails\nC.", 200)[0] == text


@pytest.mark.parametrize("form", ["{}\n\n: {}", "{}\n: {}", "{}\n\n    {}"])
def test_a_code_stays_with_its_meaning(form):
    entries = [form.format(number, f"Fault of kind {'x' * number}") for number in range(20)]
    found = texts("\n\n".join(entries), 200)
    assert all(any(entry in passage for passage in found) for entry in entries)


def test_plain_text_has_the_underlines_of_markdown_and_an_empty_heading_heads_nothing():
    long = "\n\n".join(SENTENCES[:4])
    found = split(f"Log\n---\n\nSea\n===\n\nEmpty\n---\n\nWhales\n---\n{long}", 200, len)
    assert {passage.heading for passage in found} == {"Sea > Whales"}


@pytest.mark.parametrize("head", ["Whales", "Chapter 4: Whales 17"])
def test_a_running_head_is_no_term(head):
    text = "\n\n".join(["# 4 Whales", "Calm.", head, *SENTENCES])
    assert {passage.heading for passage in split(text, 200, len)} == {"4 Whales"}


def test_an_embedded_picture_is_no_text():
    assert texts(f"![A](data:image/png;base64,{'iVB+' * 999}=) B", 200) == ["![A](data:image/png;base64,…) B"]


def test_the_targets_of_links_are_no_caption():
    assert texts("[a]: https://a.example\n\n| A | B |\n|-|-|\n| 1 | 2 |", 200)[1] == "| A | B |\n| 1 | 2 |"


def test_a_label_stays_with_what_it_names():
    long = " ".join(SENTENCES[:2])
    found = texts(f"{long}\n\nExample:\n\n{long}\n\nSee above.", 200)
    assert found == [long, f"Example:\n\n{long}\n\nSee above."]


@pytest.mark.parametrize(
    ("term", "title"),
    [
        ("Q:  Who saw\n    them?", "Q: Who saw them?"),
        ("  4.1. Sightings at Sea.", "4.1. Sightings at Sea."),
        ("Sightings", "Sightings"),
        (".. py:function:: see(whales)", "see(whales)"),
    ],
)
def test_a_term_starts_a_passage_and_heads_the_next(term, title):
    first, second = " ".join(SENTENCES[:2]), " ".join(SENTENCES[2:4])
    assert list(split(f"# Log\nCalm.\n\n{term}\n\n    {first}\n\n    {second}", 200, len)) == [
        Passage("Calm.", "Log"),
        Passage(f"{term.strip()}\n\n    {first}", "Log"),
        Passage(second, f"Log > {title}"),
    ]


@pytest.mark.parametrize(
    "other",
    [
        "12",
        "Then run\n\n```\nmake\n```",
        "It is built. You then run",
        "Total\n\n12",
        "Run:\n\nmake test",
        "    make test",
        "```\n\nmake test\n\nls -l;\n```",
        "“Who?”",
    ],
)
def test_a_page_number_a_command_or_a_speech_is_no_term(other):
    text = "\n\n".join(["Calm.", other, *SENTENCES])
    assert {passage.heading for passage in split(text, 200, len)} == {""}


ROWS = [("Depot", "Trucks"), *((f"Town {number}", str(90 - number)) for number in range(30))]


def table(row, top="", under="", end="", rows=ROWS):
    header, *lines = (row.format(*each) for each in rows)
    return "".join([top, header, under, *lines, end])


RULE, BORDER = "+---------+--------+\n", "======== ======\n"
TABLES = {
    "a.md": table("| {} | {} |\n", under="|:--|--:|\n"),
    "bare.md": table("{} | {}\n", under="--- | ---\n"),
    "a.csv": table('"{}",{}\r\n', "\ufeff"),
    "excel.CSV": table("{};{}\n", "sep=;\n"),
    "a.tsv": table("{}\t{}\n"),
    "simple.rst": table("{:8} {}\n", BORDER, BORDER, BORDER),
    "grid.rst": table("| {:7} | {:6} |\n" + RULE, RULE).replace(
        f"s |\n{RULE}", "s |\n+=========+========+\n"
    ),
    "sql.txt": table("| {:7} | {:6} |\n", RULE, RULE, RULE),
    "list.rst": table("   * - {}\n     - {}\n", ".. list-table::\n   :header-rows: 1\n\n"),
    "csv.rst": table("   {}, {}\n", ".. csv-table::\n   :header:", "\n"),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_row_has_its_header(name):
    found = [passage.text.split("\n") for passage in split(TABLES[name], 100, len, name)]
    assert len(found) > 1 and {lines[0] for lines in found} == {"| Depot | Trucks |"}
    assert [line for lines in found for line in lines[1:]] == [f"| {a} | {b} |" for a, b in ROWS[1:]]


@pytest.mark.parametrize("title", ["Depots, by size", "Depots, by size;\n;"])
def test_a_title_above_a_sheet_is_not_its_header(title):
    found = [passage.text for passage in split(table("{};{}\n", f"{title}\n"), 100, len, "a.csv")]
    assert len(found) > 1 and all(text.startswith("Depots, by size\n| Depot | Trucks |\n") for text in found)


def test_a_new_row_changes_only_its_own_passage():
    before, after = (
        set(split(table("{},{}\n", rows=rows), 100, len, "a.csv"))
        for rows in (ROWS, [*ROWS[:3], ("Lund", "7"), *ROWS[3:]])
    )
    assert len(before - after) <= 1 and len(after - before) <= 2


def test_a_wide_row_names_each_cell_and_a_caption_is_on_every_passage():
    found = texts(
        f"Whales:\n\n| Name | Seen | Age |\n|-|-|-|\n| Moby | {' '.join(SENTENCES[:3])} | 90 |", 120
    )
    assert all(text.startswith("Whales:\nName: Moby\n") for text in found) and len(found) > 1
    cells = [line for text in found for line in text.split("\n")[2:]]
    assert cells == [*(f"Seen: {each}" for each in SENTENCES[:3]), "Age: 90"]


def test_a_cell_of_several_lines_is_one():
    text = f"{BORDER}Depot    Notes\n{BORDER}Oslo     by the\n         fjord\n{BORDER}\nAfter."
    assert texts(text, 200) == ["| Depot | Notes |\n| Oslo | by the fjord |", "After."]
