"""Times in questions and in notes."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, strategies
from stores import texts

from fastweights.store.periods import asked_periods

THURSDAY = date(2026, 6, 18)
PACIFIC = ZoneInfo("America/Los_Angeles")


@pytest.mark.parametrize(
    ("phrase", "days"),
    [
        ("yesterday", "06-17"),
        ("the day before yesterday", "06-16"),
        ("this morning", "06-18"),
        ("tomorrow", "06-19"),
        ("last Friday", "06-12"),
        ("last Thursday", "06-11"),
        ("last Tuesday", "06-09 06-16"),
        ("next Monday", "06-22"),
        ("on Monday", "06-15 06-22"),
        ("last weekend", "06-13:06-14"),
        ("last week", "06-08:06-14"),
        ("LAST MONTH", "05-01:05-31"),
        ("in the past 3 days", "06-15:06-18"),
        ("three days ago", "06-15"),
        ("two months ago", "04-01:04-30"),
        ("on 9 June 2026", "06-09"),
        ("on Tuesday, June 9th, 2026", "06-09"),
        ("on 2026-06-09", "06-09"),
        ("in April", "04-01:04-30 2027-04-01:2027-04-30"),
        ("in feb 2024", "2024-02-01:2024-02-29"),
        ("last July", "2025-07-01:2025-07-31"),
        ("at the end of March 2026", "03-21:03-31"),
        ("in 2025", "2025-01-01:2025-12-31"),
        ("between 18 and 21 February 2026", "02-18:02-21"),
        ("from March to May", "03-01:05-31 2027-03-01:2027-05-31"),
        ("since April", "04-01:9999-12-31"),
    ],
)
def test_a_phrase_is_read_as_its_days_and_leaves_the_topic(phrase, days):
    topic, periods = asked_periods(f"What broke {phrase}?", THURSDAY)
    shown = (":".join(dict.fromkeys(map(str, (each.first, each.last)))) for each in periods)
    assert (" ".join(shown).replace("2026-", ""), topic) == (days, "What broke ?")


@pytest.mark.parametrize(
    "text",
    [
        "May I ask April about the march?",
        "What is in April's bag?",
        "Who works on Mondays, or every Friday?",
        "Was it on 31 June?",
        "What does get_today do in logs/2026-06-09.txt?",
        "Which is the last day of the trial?",
    ],
)
def test_other_words_are_no_time(text):
    assert asked_periods(text, THURSDAY) == (text, [])


WORDS = "last next this the past in since to and 0 2 29 999 1999 feb may week days ago sunday weekend end of"


@given(strategies.lists(strategies.sampled_from(WORDS.split())), strategies.dates())
def test_any_words_on_any_day_give_periods_in_order(words, today):
    assert all(each.first <= each.last for each in asked_periods(" ".join(words), today)[1])


@pytest.mark.parametrize(("zone", "month"), [(PACIFIC, "March"), ("UTC", "April")])
def test_a_note_is_of_the_month_in_the_tenants_zone(store, clock, zone, month):
    memory = store.tenant("a", zone=zone)
    clock.now = datetime(2026, 6, 18, tzinfo=PACIFIC)
    memory.remember("Paid the roofer", time=datetime(2026, 3, 31, 19, tzinfo=PACIFIC))
    memory.remember("Paid the bill in cash", time="2026-05-10")
    scores = {name: memory.recall(f"paid in {name}", strengthen=False) for name in ("March", "April")}
    right, wrong = scores.pop(month)[0], next(h for h in scores.popitem()[1] if "roofer" in h.text)
    assert right.text == "Paid the roofer" and right.score == pytest.approx(wrong.score + 0.25)
    assert len(memory.items(until="2026-03")) == (month == "March")


def test_a_note_is_found_by_when_it_was_written_and_by_the_day_that_it_names(store, clock):
    memory = store.tenant("a", zone="UTC")
    clock.now = datetime(2026, 6, 18, 12, tzinfo=ZoneInfo("UTC"))
    for day, text in {
        1: "Party on June 25",
        9: "Cello broke",
        13: "Swam yesterday",
        17: "Baked bread",
    }.items():
        memory.remember(text, time=date(2026, 6, day))
    for time, text in {
        "yesterday": "Baked bread",
        "last Tuesday": "Cello broke",
        "last Friday": "Swam yesterday",
        "next week": "Party on June 25",
    }.items():
        assert texts(memory.recall(f"What happened {time}?", min_relevance=0.9))[:1] == [text]
    assert memory.recall("What happened on 3 May?", min_relevance=0.3) == []
    assert texts(memory.recall("yesterday", 1, as_of="2026-06-10")) == ["Cello broke"]
