"""Cutting documents into passages, and telling what kind of turn a user's is."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweights.common.passages import Passage, sentences, split
from fastweights.reader.answering.turns import is_small_talk, is_statement, query_for, statements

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
    assert all(0 < len(passage) <= size and passage in text for passage in found)
    assert "".join("".join(found).split()) == "".join(text.split())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_paragraphs_stay_whole_and_a_title_joins_the_next(newline):
    paragraphs = [" ".join(SENTENCES[:3]), SENTENCES[3]]
    text = (newline * 2).join(["Whales", *paragraphs])
    assert texts(text, 200) == [f"Whales{newline * 2}{paragraphs[0]}", paragraphs[1]]


@pytest.mark.parametrize(
    "text", [" ".join(SENTENCES), textwrap.fill(" ".join(SENTENCES), 31), "\n".join(SENTENCES)]
)
def test_a_long_paragraph_is_cut_between_sentences(text):
    found = [" ".join(passage.split()) for passage in texts(text, 170)]
    assert found == [" ".join(SENTENCES[start : start + 3]) for start in range(0, 12, 3)]
    assert [" ".join(sentence.split()) for sentence in sentences(text)] == SENTENCES


def test_text_without_spaces_is_cut_at_its_stops_and_never_before_an_accent():
    assert texts("鲸鱼游回家了。" * 4, 15) == ["鲸鱼游回家了。" * 2] * 2
    assert all(passage[0] == "e" for passage in texts("e\u0301" * 21, 9))


def test_a_passage_has_the_headings_above_it():
    code = "```\n# a comment\n```"
    text = f"Top\n===\n\n## One ##\nFirst.\n### Deep\n{code}\n## Alone\n\nTwo\n---\nSecond.\n# End\nLast."
    assert list(split(text, 200, len)) == [
        Passage("First.", "One, Top"),
        Passage(code, "Deep, One, Top"),
        Passage("## Alone", "Alone, Top"),
        Passage("Second.", "Two, Top"),
        Passage("Last.", "End"),
    ]


def test_the_items_of_a_list_are_sentences():
    assert sentences("Bring:\n- a hat\n2. A coat\n3. A map") == ["Bring:", "- a hat", "2. A coat", "3. A map"]


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        ("Hello! How are you?", "small talk"),
        ("ok, thanks", "small talk"),
        ("My cat is called Biscuit.", "statement"),
        ("Hi! i live in lima", "statement"),
        ("Hi! Who signs?", "question"),
        ("who is the signer", "question"),
        ("Please tell me about refunds.", "question"),
        ("I want to know the code.", "question"),
        ("capital of Mongolia", "question"),
        ("I am new. Who signs?", "question"),
    ],
)
def test_kinds_of_turn(turn, kind):
    assert (
        "small talk" if is_small_talk(turn) else "statement" if is_statement(turn) else "question"
    ) == kind


def test_only_what_a_turn_tells_is_kept_as_a_statement():
    assert statements("Hello. I am Ada. Where is Lima? I like tea.") == "I am Ada. I like tea."


@pytest.mark.parametrize(
    ("earlier", "turn", "added"),
    [
        ([("When did Tesla die?", "In New York.")], "and when was he born?", " Tesla"),
        ([("Who founded Kethra?", "Leo Marsh founded Kethra.")], "When was he born?", " Leo Marsh"),
        ([("Who is Tesla?", ""), ("Thanks!", "Sure."), ("Was he tall?", "Yes.")], "Was he rich?", " Tesla"),
        ([("When is the ferry?", "At noon.")], "Is it full?", " ferry"),
        ([("When is the ferry?", "At noon.")], "What about Sundays?", " When is the ferry?"),
        ([("When did Tesla die?", "")], "Did Luther like his work?", ""),
        ([("When did Tesla die?", "")], "And what is the code?", ""),
        ([], "When was he born?", ""),
    ],
)
def test_a_follow_up_is_completed(earlier, turn, added):
    query = query_for(turn, earlier)
    assert (query.text, query.follows_up) == (turn + added, bool(added))
