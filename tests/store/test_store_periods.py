"""Times in questions and in notes."""

from datetime import date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, strategies
from stores import open_store, texts

from fastweights.store.texts.periods import asked_periods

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
        ("before 2025", "0001-01-01:2024-12-31"),
        ("after 3 May 2026", "05-04:9999-12-31"),
        ("from March to May 2024", "2024-03-01:2024-05-31"),
        ("from March 2024 to May", "2024-03-01:2024-05-31"),
        ("from November to February 2025", "2024-11-01:2025-02-28"),
        ("March-May 2024", "2024-03-01:2024-05-31"),
        ("between 3 March and 9 April 2024", "2024-03-03:2024-04-09"),
        ("from early March to late May last year", "2025-03-01:2025-05-31"),
        ("from 2023 to 2025", "2023-01-01:2025-12-31"),
        ("between 2023 and 2024", "2023-01-01:2024-12-31"),
        ("from Monday to Wednesday", "06-15:06-17 06-22:06-24"),
        ("in April of 2024", "2024-04-01:2024-04-30"),
        ("in April last year", "2025-04-01:2025-04-30"),
        ("in Apr '24", "2024-04-01:2024-04-30"),
        ("in Sept. 2024", "2024-09-01:2024-09-30"),
        ("on 3 Feb. 2024", "2024-02-03"),
        ("on Feb. 3, 2024", "2024-02-03"),
        ("from Jan. to Mar. 2024", "2024-01-01:2024-03-31"),
        ("in the past couple of days", "06-16:06-18"),
        ("in 2024-04", "2024-04-01:2024-04-30"),
        ("on the 3rd of May of 2024", "2024-05-03"),
        ("on 29 February", "2024-02-29"),
        ("May 1-7", "05-01:05-07 2027-05-01:2027-05-07"),
        ("from May 1 to 7, 2024", "2024-05-01:2024-05-07"),
        ("between May 1st and 7th 2024", "2024-05-01:2024-05-07"),
        ("1–7 May 2024", "2024-05-01:2024-05-07"),
        ("Dec 28 - Jan 3, 2026", "2025-12-28:01-03"),
        ("on 2 may", "05-02 2027-05-02"),
        ("in late November 2025", "2025-11-20:2025-11-30"),
        ("in late 2025", "2025-09-01:2025-12-31"),
        ("in mid-2025", "2025-05-01:2025-08-31"),
        ("early last year", "2025-01-01:2025-04-30"),
        ("in the first half of 2025", "2025-01-01:2025-06-30"),
        ("at the end of last month", "05-21:05-31"),
        ("at the end of the year", "09-01:12-31"),
        ("in Q1 2026", "01-01:03-31"),
        ("in 2025-Q4", "2025-10-01:2025-12-31"),
        ("in Q2", "04-01:06-30 2027-04-01:2027-06-30"),
        ("from Q1 to Q3 2024", "2024-01-01:2024-09-30"),
        ("in the third quarter of 2025", "2025-07-01:2025-09-30"),
        ("in the last quarter of 2025", "2025-10-01:2025-12-31"),
        ("last quarter", "01-01:03-31"),
        ("last winter", "2025-12-01:02-28"),
        ("in the summer of 2024", "2024-06-01:2024-08-31"),
        ("the day after tomorrow", "06-20"),
        ("a week from tomorrow", "06-26"),
        ("two days before 9 June 2026", "06-07"),
        ("the week before 9 June 2026", "06-02:06-08"),
        ("the week before last", "06-01:06-07"),
        ("the week after next", "06-29:07-05"),
        ("on Tuesday last week", "06-09"),
        ("in three days", "06-21"),
        ("in the next 3 days", "06-18:06-21"),
    ],
)
def test_a_phrase_is_read_as_its_days_and_leaves_the_topic(phrase, days):
    topic, periods, _ = asked_periods(f"What broke {phrase}?", THURSDAY)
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
        "Which 2 may fail?",
        "Which 3 may or may not fail?",
        "Will these 15 march on Rome?",
        "Steps 1-3 may fail, and the last may hang",
        "Those who log in may see it",
        "May 2 people join?",
        "Did the 20 march home?",
        "Why is it done in 2048 steps, or read by 2000 users?",
        "What is the answer to Q1?",
    ],
)
def test_other_words_are_no_time(text):
    assert asked_periods(text, THURSDAY) == (text, [], [])


@pytest.mark.parametrize(
    "text", ["in March, April and May 2024", "on May 9 and 3, 2024", "in Q1 and Q2 2024"]
)
def test_a_list_shares_its_year(text):
    periods = asked_periods(text, THURSDAY)[1]
    assert len(periods) >= 2 and {each.first.year for each in periods} == {2024}


@pytest.mark.parametrize(
    "text",
    ["on 3 May 10:00", "On May 3 - 2 people came", "on May 3 and 4 people came", "on 3 May. 2024 was worse"],
)
def test_a_number_after_a_date_is_no_day(text):
    assert asked_periods(text, THURSDAY)[1] == asked_periods("3 May", THURSDAY)[1]


def test_a_note_is_of_each_day_of_a_range_that_it_names(store, clock):
    clock.now = datetime(2026, 6, 18, tzinfo=PACIFIC)
    memory = store.tenant("a", zone=PACIFIC)
    memory.remember_many(["Away May 1-20", "Away May 21-30"], time="2026-04-01")
    assert [memory.recall(f"Away on {day} May?")[0].text for day in (9, 25)] == texts(memory.items())


WORDS = (
    "last next this the past in since to and 0 2 29 999 1999 feb may week days ago sunday weekend end of "
    "late q1 winter before after between - year"
)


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


@pytest.mark.parametrize("zone", ["Pacific/Honolulu", timezone(timedelta(hours=-10))])
def test_a_tenants_zone_is_kept_in_the_file_and_in_an_export(tmp_path, zone):
    def hour(name):
        return store.tenant(name).get(store.tenant(name).remember("x", time="2026-03-01").id).created.hour

    with open_store(tmp_path / "store.db") as store:
        store.tenant("a", zone="Asia/Tokyo")
        store.tenant("a", zone=zone)
        assert store.tenants() == []
    with open_store(tmp_path / "store.db") as store:
        store.tenant("a").remember("whale")
        store.tenant("a").export_file(tmp_path / "a.jsonl")
        store.tenant("b").import_file(tmp_path / "a.jsonl")
        store.tenant("c", zone="UTC").import_file(tmp_path / "a.jsonl")
        assert list(map(hour, "abc")) == [10, 10, 0]
        store.erase_tenant("a")
        assert store.tenant("a")._zone is None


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
        assert texts(memory.recall(f"What happened {time}?", min_relevance=0.8))[:1] == [text]
    assert memory.recall("What happened on 3 May?", min_relevance=0.3) == []
    assert texts(memory.recall("yesterday", 1, as_of="2026-06-10")) == ["Cello broke"]
