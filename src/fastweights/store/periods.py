"""Finding the times that an English text names, such as "last Tuesday" or "9 June 2026", as spans of days.

A pattern finds each phrase, and dateutil does the calendar's arithmetic. A phrase can have several readings,
and all are kept: "in April" is the latest April or the next one.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import regex
from dateutil.parser import parse, parserinfo
from dateutil.relativedelta import relativedelta


@dataclass(frozen=True)
class Period:
    """The days from `first` to `last`, both included."""

    first: date
    last: date

    def overlaps(self, other: "Period") -> bool:
        return self.first <= other.last and other.first <= self.last


@dataclass(frozen=True)
class Mention:
    """The phrase at `text[start:end]`, and the periods that it may mean, the earliest first."""

    start: int
    end: int
    readings: tuple[Period, ...]


def mentions(text: str, today: date) -> list[Mention]:
    """The times that `text` names, if it was said on `today`."""
    found: list[Mention] = []
    for pattern, read in _PHRASES if _ANY_TIME.search(text.lower()) else ():
        for match in pattern.finditer(text):
            if not any(match.start() < other.end and other.start < match.end() for other in found):
                with suppress(ValueError, OverflowError):  # "31 June" is no time.
                    found.append(Mention(match.start(), match.end(), tuple(read(match, today))))
    return sorted(found, key=lambda mention: mention.start)


def asked_periods(query: str, today: date) -> tuple[str, list[Period]]:
    """`query` without its times, and the periods that it asks about, which heed "since" and "before"."""
    rest, periods, end = "", list[Period](), 0
    for mention in mentions(query, today):
        before, readings = query[end : mention.start], list(mention.readings)
        lead = _LEAD.search(before)
        word = (lead["word"] or "").lower() if lead else ""
        if periods and _RANGE.fullmatch(before) and (before.strip() != "and" or "between" in query.lower()):
            periods, before = _ranges(periods, readings), ""
        elif word in ("since", "after", "before", "until", "by"):
            periods.append(_open_ended(word, readings, today))
        else:
            periods += readings
        rest, end = rest + before[: lead.start() if lead else None], mention.end
    return rest + query[end:], periods


_LEAD = regex.compile(
    r"\b(?:(?P<word>since|after|before|until|by|between|from|during|over|on|in|at|for|of)\s+)?(?:the\s+)?$",
    regex.I,
)
_RANGE = regex.compile(r"\s*(and|to|through|until|-|–)\s*", regex.I)


def _ranges(starts: list[Period], ends: list[Period]) -> list[Period]:
    """From each reading of the start to the first reading of the end that follows it."""
    pairs = ((start, next((end for end in ends if end.last >= start.first), start)) for start in starts)
    return [Period(start.first, end.last) for start, end in pairs]


def _open_ended(word: str, readings: list[Period], today: date) -> Period:
    period = next((each for each in reversed(readings) if each.first <= today), readings[0])
    if word in ("since", "after"):
        return Period(period.first if word == "since" else period.last, date.max)
    return Period(date.min, period.first if word == "before" else period.last)


# Reading each kind of phrase

_CALENDAR = parserinfo()
_COUNTS = {"a": 1, "an": 1, "a couple of": 2, "a few": 3, "few": 3} | {
    word: count
    for count, word in enumerate("one two three four five six seven eight nine ten eleven twelve".split(), 1)  # noqa: SIM905
}
_DAYS_AWAY = {"day before yesterday": -2, "yesterday": -1, "last night": -1, "tomorrow": 1}
_STEPS = {"last": -1, "previous": -1, "this past": -1, "this": 0, "next": 1, "coming": 1}
_MONTH = "|".join(name for names in _CALENDAR.MONTHS for name in reversed(names))
_WEEKDAY = "|".join(names[-1] for names in _CALENDAR.WEEKDAYS)
_COUNT = rf"(?P<count>\d{{1,3}}|{'|'.join(sorted(_COUNTS, key=len, reverse=True))})"
_STEP, _UNIT = f"(?P<step>{'|'.join(_STEPS)})", "(?P<unit>day|week|month|year)s?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?P<year>(?:19|20)\d\d)"
# Each part of a month, as its first and last day. A negative day counts back from the month's end.
_PARTS = {
    "first day of": (1, 1),
    "last day of": (-1, -1),
    "first week of": (1, 7),
    "second week of": (8, 14),
    "last week of": (-7, -1),
    "early": (1, 10),
    "start of": (1, 10),
    "beginning of": (1, 10),
    "mid": (10, 21),
    "middle of": (10, 21),
    "late": (-11, -1),
    "end of": (-11, -1),
}


def _length(unit: str, count: int) -> relativedelta:
    return relativedelta(**{f"{unit.lower()}s": count})  # type: ignore[arg-type]


def _around(day: date, unit: str) -> Period:
    """The day, week, month or year that holds `day`. A week starts on Monday."""
    starts = {
        "week": day - timedelta(day.weekday()),
        "month": day.replace(day=1),
        "year": date(day.year, 1, 1),
    }
    first = starts.get(unit.lower(), day)
    return Period(first, first + _length(unit, 1) - timedelta(1))


def _count(match: regex.Match) -> int:
    count = (match["count"] or "one").lower()
    return int(count) if count.isdigit() else _COUNTS[count]


def _step(match: regex.Match) -> int | None:
    return _STEPS.get((match["step"] or "").lower())


def _latest_and_next(in_year: Callable[[int], Period], today: date) -> list[Period]:
    """For a date without a year."""
    year = today.year - (in_year(today.year).first > today)
    return [in_year(year), in_year(year + 1)]


def _date(match: regex.Match, today: date) -> list[Period]:
    def in_year(year: int) -> Period:
        return _around(
            parse(f"{match.groupdict().get('day', '')} {match['date']}", default=datetime(year, 1, 1)).date(),
            "day",
        )

    return [in_year(int(match["year"]))] if match["year"] else _latest_and_next(in_year, today)


def _month(match: regex.Match, today: date) -> list[Period]:
    def in_year(year: int) -> Period:
        whole = _around(date(year, _CALENDAR.month(match["month"]) or 1, 1), "month")
        days = _PARTS.get((match["part"] or "").lower(), (1, -1))
        return Period(*(whole.first.replace(day=day % (whole.last.day + 1)) for day in days))

    if match["year"]:
        return [in_year(int(match["year"]))]
    if (step := _step(match)) is None:
        return _latest_and_next(in_year, today)
    this = in_year(today.year)
    reached = this.last < today if step < 0 else this.first > today
    return [this if reached else in_year(today.year + step)]


def _weekday(match: regex.Match, today: date) -> list[Period]:
    step, name = _step(match), match["weekday"]
    # A weekend is its Saturday and the day after.
    weekday, more_days = (5, 1) if name.lower() == "weekend" else (_CALENDAR.weekday(name), 0)
    latest = today + relativedelta(days=-6 - (step == -1) * (1 + more_days), weekday=weekday)
    coming = today + relativedelta(days=1, weekday=weekday)
    # On a Thursday, "last Tuesday" is two days ago to some people and nine to others. "Next" is as unclear.
    this_week = _around(today, "week")
    if step == -1:
        days = [latest - timedelta(7), latest] if latest >= this_week.first else [latest]
    elif step == 1:
        days = [coming, coming + timedelta(7)] if coming <= this_week.last else [coming]
    else:
        days = [latest] if latest == today else [latest, coming]
    return [Period(day, day + timedelta(more_days)) for day in days]


def _ago(match: regex.Match, today: date) -> list[Period]:
    count, unit = _count(match), match["unit"].lower()
    day, spread = today - _length(unit, count), _length(unit, "few" in match["count"].lower())
    period = Period(_around(day - spread, unit).first, _around(day + spread, unit).last)
    if unit == "week":  # Two weeks before a Monday is as near to the calendar's week before.
        return [Period(min(period.first, day - timedelta(3)), max(period.last, day + timedelta(3)))]
    return [period]


def _year(match: regex.Match, today: date) -> list[Period]:
    return [_around(date(int(match["year"]), 1, 1), "year")]


def _recent(match: regex.Match, today: date) -> list[Period]:
    return [Period(today - _length(match["unit"], _count(match)), today)]


def _stepped(match: regex.Match, today: date) -> list[Period]:
    return [_around(today + _length(match["unit"], _step(match) or 0), match["unit"])]


def _near_day(match: regex.Match, today: date) -> list[Period]:
    return [_around(today + timedelta(_DAYS_AWAY.get(match[0].lower(), 0)), "day")]


def _phrase(pattern: str) -> regex.Pattern:
    # Not inside a word, a path or an identifier.
    return regex.compile(rf"(?<![\w/.])(?:{pattern})(?![\w/]|\.\w)", regex.IGNORECASE | regex.ASCII)


_Read = Callable[[regex.Match, date], list[Period]]
_PART = rf"(?:(?P<part>{'|'.join(_PARTS)})[ -])?"
_NAMED_DAY = rf"(?:(?:{_WEEKDAY}),? (?:the )?)?"
# Every phrase has one of these. Most texts have none, and one search tells that.
_ANY_TIME = regex.compile(
    rf"\d|day|week|month|year|night|morning|morrow|noon|evening|\b(?:{_MONTH.lower()})\b"
)
# Where two phrases overlap, the one that is listed first wins.
_PHRASES: list[tuple[regex.Pattern, _Read]] = [
    (_phrase(rf"(?P<date>{_YEAR}[-/]\d\d?[-/]\d\d?)"), _date),
    # The start of "18 to 21 February".
    (
        _phrase(rf"(?P<day>{_DAY})(?=(?: and | to | ?[-–] ?){_DAY} (?P<date>{_MONTH})\b(?:,? {_YEAR})?)"),
        _date,
    ),
    (
        _phrase(rf"{_NAMED_DAY}(?P<date>{_DAY} (?:of )?(?:{_MONTH})|(?:{_MONTH})\.? {_DAY})(?:,? ?{_YEAR})?"),
        _date,
    ),
    # A month alone may be a name or a verb, as April and may are. So it needs a year, or a word before it.
    (
        _phrase(
            rf"(?:(?<=\b(?:in|during|since|before|after|until|between) |\b(?:{_MONTH}) (?:and|to|through) )"
            rf"|(?=(?:{'|'.join(_PARTS | _STEPS)})[ -]|\w+,? \d{{4}}|\w+ (?:to|through) (?:{_MONTH})\b))"
            rf"(?:{_STEP} )?{_PART}(?P<month>{_MONTH})(?:,? {_YEAR})?(?!['’]s)"
        ),
        _month,
    ),
    (_phrase(rf"(?<=\b(?:in|during|since) ){_YEAR}"), _year),
    (_phrase(rf"{_COUNT} {_UNIT} ago"), _ago),
    (_phrase(rf"(?:past|(?<=the )last) (?:{_COUNT} )?{_UNIT}(?! of)"), _recent),
    (_phrase(rf"last {_COUNT} {_UNIT}(?! of)"), _recent),
    (_phrase(rf"{_STEP} {_UNIT}(?! of)"), _stepped),
    (
        _phrase(
            rf"(?<!every )(?<!each )(?:{_STEP} |(?<=the )|(?!weekend))(?P<weekday>{_WEEKDAY}|weekend)(?! of)"
        ),
        _weekday,
    ),
    (_phrase(rf"{'|'.join(_DAYS_AWAY)}|today|tonight|this (?:morning|afternoon|evening)"), _near_day),
]
