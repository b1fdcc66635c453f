"""Finding the times that an English text names, such as "last Tuesday" or "9 June 2026", as spans of days.

A pattern finds each phrase, and dateutil does the calendar's arithmetic. A phrase can have several readings,
and all are kept: "in April" is the latest April or the next one. Phrases in a row may then share a year, or
join into a range.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import date, timedelta
from functools import cache, partial
from typing import NamedTuple

import regex
from dateutil.parser import parserinfo
from dateutil.relativedelta import relativedelta


class Period(NamedTuple):
    """The days from `first` to `last`, both included."""

    first: date
    last: date

    def overlaps(self, other: "Period") -> bool:
        return self.first <= other.last and other.first <= self.last


InYear = Callable[[int], Period]  # A time that lacks its year, as its period in any year.
_Reading = list[Period] | InYear


class Mention(NamedTuple):
    """The phrase at `text[start:end]`, and the periods that it may mean, the earliest first."""

    start: int
    end: int
    readings: tuple[Period, ...]
    in_year: InYear | None = None
    is_range: bool = False  # whether it gives both of its ends


def mentions(text: str, today: date) -> list[Mention]:
    """The times that `text` names, if it was said on `today`."""
    found: list[Mention] = []
    taken, lower = set[int](), text.lower()
    for cues, patterns, read in _PHRASES:
        for pattern in patterns if any(map(lower.__contains__, cues)) else ():
            for match in _compiled(pattern).finditer(text):
                if taken.isdisjoint(range(*match.span())) and not _is_verb(match):
                    taken.update(range(*match.span()))
                    with suppress(ValueError, OverflowError):  # "31 June" is no time.
                        found.append(_shifted(text, _mention(match, read(match, today), today)))
    # From the end, as that is where a shared year is mostly given.
    joined: list[Mention] = []
    for mention in sorted(found, key=lambda each: -each.end):
        try:
            joined[-1:] = _joined(text, mention, joined[-1]) if joined else [mention]
        except (ValueError, OverflowError):
            joined.append(mention)
    return joined[::-1]


def asked_periods(query: str, today: date) -> tuple[str, list[Period], list[InYear]]:
    """`query` without its times, the periods that it asks about, and its times that lack a year.

    The periods heed words such as "since" and "before".
    """
    rest, periods, end = "", list[Period](), 0
    for mention in (found := mentions(query, today)):
        before, readings = query[end : mention.start], list(mention.readings)
        lead = _LEAD.search(before)
        word = (lead["word"] or "").lower() if lead else ""
        if word in ("since", "after", "before", "until", "by") and not mention.is_range:
            first, last = next((each for each in reversed(readings) if each.first <= today), readings[0])
            if word == "after":
                first = last + timedelta(last < date.max)
            elif word == "before":
                last = first - timedelta(first > date.min)
            readings = [Period(first, date.max) if word in ("since", "after") else Period(date.min, last)]
        periods += readings
        rest, end = rest + before[: lead.start() if lead else None], mention.end
    return rest + query[end:], periods, [each.in_year for each in found if each.in_year]


# The vocabulary

_CALENDAR = parserinfo()
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_COUNTS = {"a": 1, "an": 1, "a couple of": 2, "couple of": 2, "a few": 3, "few": 3}
_COUNTS |= {word: count for count, word in enumerate(_NUMBERS, 1)}
_DAYS_AWAY = {"yesterday": -1, "last night": -1, "night before last": -2, "tomorrow": 1}
_DAYS_AWAY |= dict.fromkeys(("today", "tonight", "this morning", "this afternoon", "this evening"), 0)
_STEPS = {"last": -1, "previous": -1, "this past": -1, "this": 0, "next": 1, "coming": 1}
_ORDINALS = {"first": 0, "1st": 0, "second": 1, "2nd": 1, "third": 2, "3rd": 2, "fourth": 3, "4th": 3}
# Each as its first month and its length. The seasons are the northern ones.
_MONTHS_OF = {"spring": (3, 3), "summer": (6, 3), "autumn": (9, 3), "fall": (9, 3), "winter": (12, 3)}
_MONTHS_OF |= {f"q{n + 1}": (3 * n + 1, 3) for n in range(4)} | {"h1": (1, 6), "h2": (7, 6)}
_MONTHS_OF |= {f"{name} quarter": (3 * n + 1, 3) for name, n in _ORDINALS.items()}
# Each part of a period, as a slice of its days.
_FIXED_PARTS = {"first day of": slice(1), "last day of": slice(-1, None), "last week of": slice(-7, None)}
_FIXED_PARTS |= {f"{name} week of": slice(7 * n, 7 * n + 7) for name, n in _ORDINALS.items()}
# Each as the n-th of so many equal shares.
_SHARES = dict.fromkeys(("early in", "early", "start of", "beginning of"), (0, 3))
_SHARES |= dict.fromkeys(("late in", "late", "end of"), (2, 3)) | {"mid": (1, 3), "middle of": (1, 3)}
_SHARES |= {"first half of": (0, 2), "second half of": (1, 2)}
_SHARES |= {"last quarter of": (3, 4), "last month of": (11, 12)}
_MONTH = "|".join(name for names in _CALENDAR.MONTHS for name in reversed(names))
_WEEKDAY = "|".join(names[-1] for names in _CALENDAR.WEEKDAYS)
_COUNT = rf"(?<!\w-)(?P<count>\d{{1,3}}|{'|'.join(sorted(_COUNTS, key=len, reverse=True))})"
_UNITS = ("day", "week", "fortnight", "month", "quarter", "year")
_STEP, _UNIT = f"(?P<step>{'|'.join(_STEPS)})", f"(?P<unit>{'|'.join(_UNITS)})s?"
_DAY, _DIGITS = r"(?P<day>\d\d?)(?:st|nd|rd|th)?(?!:\d| ?[ap]m\b)", r"(?:19|20)\d\d"
_YEAR = rf"(?P<year>{_DIGITS})(?! ?(?:ms|px|[kmg]b|bytes|bits|tokens|steps|words|lines|rows)\b)"
_OF_YEAR = rf"(?:,? ?(?:of |in )?{_YEAR}| ['’](?P<year>\d\d)| (?:of )?(?P<year>last|this|next) year)"
_PART = rf"(?:(?P<part>{'|'.join(_FIXED_PARTS | _SHARES)})[ -])"
_TO = r"(?: (?:to|through|thru|until|till) | ?[-–—] ?)(?:the )?"
_AND = r"(?:,? (?:and|or) |, )(?:the )?"
# What may follow a time: no word, or one that neither a number nor the verb "may" would take.
_ENDED = (
    r"(?! (?!(?:and|or|but|to|through|until|till|at|in|on|of|for|with|from|by|about|when|that|last|this|next"
    r"|i|we|was|were|is|did)\b)[a-z])"
)


@cache  # Compiling them all would slow every command's start.
def _compiled(pattern: str) -> regex.Pattern:
    # Not inside a word, a path or an identifier.
    return regex.compile(rf"(?<![\w/.])(?:{pattern})(?![\w/]|\.\w)", regex.IGNORECASE | regex.ASCII)


# A phrase among its neighbours

_LEAD = regex.compile(
    r"(?i)\b(?:(?P<word>since|after|before|until|by|between|from|during|over|on|in|at|for|of)\s+)?"
    r"(?:the\s+)?$"
)
_IS_ENDED = regex.compile(_ENDED, regex.I)
_DATE_LEAD = regex.compile(r"(?<=\b(?:on|since|by|until|from|before|after|between|in|during) )", regex.I)
_COUNTED = regex.compile(r"(?<=\b(?:which|these|those|all|other|only) )\d", regex.I)
_SENTENCE_START = regex.compile(r"(?<=^|[.!?] )(?=[^.!]*\?)")
_SHIFT = regex.compile(
    rf"(?r)\b(?:{_COUNT} {_UNIT} (?P<way>before|after|from)"
    rf"|(?<!\b(?:every|each) ){_UNIT} (?P<way>before|after)) (?:the )?",
    regex.I,
)
_LINK = regex.compile(rf"(?P<to>{_TO})|{_AND}", regex.I)
_GIVES_YEAR = regex.compile(r"\d{4}|['’]\d\d|year", regex.I)
_BETWEEN = regex.compile(r"(?<=\bbetween (?:the )?)", regex.I)


def _is_verb(match: regex.Match) -> bool:
    """Whether its month is another word, as in "Which 2 may fail?" and "May 2 people join?"."""
    month, text = _group(match, "month"), match.string
    if month and match["month"] in ("may", "march") and _COUNTED.match(text, match.start()):
        return True
    if month not in ("may", "march", "mar", "dec") or _IS_ENDED.match(text, match.end()):
        return False
    if match["month"].istitle():
        return month == "may" and bool(_SENTENCE_START.match(text, match.start("month")))
    has_number = match.end("month") < match.end()
    is_led = match.start() < match.start("month") or _DATE_LEAD.match(text, match.start())
    return not (has_number and is_led)


def _shifted(text: str, mention: Mention) -> Mention:
    """Takes in a start such as "two days after" or "the week before"."""
    if not (lead := _SHIFT.match(text, 0, mention.start)):
        return mention
    step, readings = _length(lead["unit"], _count(lead)), []
    for each in mention.readings:
        if lead["way"].lower() == "before":
            far, near = each.first - step, each.first - timedelta(1)
        else:
            far, near = each.last + step, each.last + timedelta(1)
        readings.append(Period(far, far) if lead["count"] else Period(min(far, near), max(far, near)))
    return Mention(lead.start(), mention.end, tuple(readings))


def _joined(text: str, one: Mention, two: Mention) -> list[Mention]:
    """Two phrases in a row, as one range or else the later first. A year that only one gives is shared."""
    if one.end > two.start:  # As "the last week" is a part of "the last week before June".
        return [two]
    if not (link := _LINK.fullmatch(text, one.end, two.start)):
        return [two, one]
    starts, ends = one.readings, two.readings
    if two.is_range or not (link["to"] or _BETWEEN.match(text, one.start)):
        if one.in_year and not two.in_year and _GIVES_YEAR.search(text, two.start):
            one = one._replace(readings=(one.in_year(ends[0].first.year),), in_year=None)
        return [two, one]
    if one.in_year and not two.in_year:
        starts = tuple(dict.fromkeys(_latest_and_next(one.in_year, end.last)[0] for end in ends))
    ranges = []
    for start in starts:
        if two.in_year:
            ends = tuple(in_years(two.in_year, start.first.year, start.first.year + 1))
        ranges.append(Period(start.first, next((end for end in ends if end.last >= start.first), start).last))
    # In "May 20 - 3 people came", the 3 is no day.
    if two.end - two.start <= 2 and text[two.start].isdigit() and ranges[0].first.year < ranges[0].last.year:
        return [one]
    return [Mention(one.start, two.end, tuple(ranges), is_range=True)]


# The calendar


def _mention(match: regex.Match, reading: _Reading, today: date) -> Mention:
    """Applies the phrase's part, such as "late", and its year or a word such as "last"."""
    start, end = match.span()
    part, year, step = _group(match, "part"), _group(match, "year"), _STEPS.get(_group(match, "step"))
    if isinstance(reading, list):
        return Mention(start, end, tuple(_part(each, part) for each in reading))

    def in_year(year: int) -> Period:
        return _part(reading(year), part)

    if year:
        number = today.year + _STEPS[year] if year in _STEPS else _CALENDAR.convertyear(int(year))
        return Mention(start, end, (in_year(number),))
    if step is None:
        return Mention(start, end, tuple(_latest_and_next(in_year, today)), in_year)
    periods = in_years(in_year, today.year - 2, today.year + 1)
    if step < 0:
        return Mention(start, end, tuple(each for each in periods if each.last < today)[-1:])
    holding = [each for each in periods if each.first <= today <= each.last] or [in_year(today.year)]
    coming = [each for each in periods if each.first > today]
    return Mention(start, end, tuple(coming if step else holding)[:1])


def _group(match: regex.Match, name: str) -> str:
    return (match.groupdict().get(name) or "").lower()


def in_years(in_year: InYear, first: int, last: int) -> list[Period]:
    found = []
    for year in range(first, last + 1):
        with suppress(ValueError, OverflowError):  # Most years have no 29 February.
            found.append(in_year(year))
    return found


def _latest_and_next(in_year: InYear, today: date) -> list[Period]:
    periods = in_years(in_year, today.year - 4, today.year + 1)
    if not (past := [each for each in periods if each.first <= today]):
        raise ValueError("no year has this date")
    return periods[len(past) - 1 :][:2]


def _part(whole: Period, name: str) -> Period:
    if not name:
        return whole
    starts = [whole.first + timedelta(n) for n in range((whole.last - whole.first).days + 1)]
    if name in _FIXED_PARTS:
        days = starts[_FIXED_PARTS[name]] or starts
        return Period(days[0], days[-1])
    # A long period is shared out by months. In a short one, a day on the border is in both shares.
    (nth, shares), is_short = _SHARES[name], len(starts) <= 88
    starts = [day for day in starts if is_short or day.day == 1]
    ends = [*(day - timedelta(1) for day in starts[1:]), whole.last]
    first, last = (len(starts) * nth - is_short) // shares, math.ceil(len(starts) * (nth + 1) / shares) - 1
    return Period(starts[max(0, first)], ends[last])


def _length(unit: str, count: int) -> relativedelta:
    unit, size = {"fortnight": ("week", 2), "quarter": ("month", 3)}.get(unit.lower(), (unit.lower(), 1))
    return relativedelta(**{f"{unit}s": count * size})  # type: ignore[arg-type]


def _around(day: date, unit: str) -> Period:
    """The day, week, month, quarter or year that holds `day`. A week starts on Monday."""
    starts = {
        "week": day - timedelta(day.weekday()),
        "fortnight": day - timedelta(7),
        "month": day.replace(day=1),
        "quarter": date(day.year, day.month - (day.month - 1) % 3, 1),
        "year": date(day.year, 1, 1),
    }
    first = starts.get(unit.lower(), day)
    return Period(first, first + _length(unit, 1) - timedelta(1))


def _count(match: regex.Match) -> int:
    count = _group(match, "count") or "one"
    return int(count) if count.isdigit() else _COUNTS[count]


def _months(first: int, count: int, year: int) -> Period:
    return Period(date(year, first, 1), date(year, first, 1) + relativedelta(months=count, days=-1))


# The phrases. Where two overlap, the one that is declared first wins.

# An abbreviation may have a stop. After a whole name, a stop ends the sentence.
_NAMED = rf"(?P<month>{_MONTH})(?:(?<=\b(?!may)\w{{3}}|sept)\.(?=.))?"
_NAMED_DAY = rf"(?:(?:{_WEEKDAY}),? (?:the )?)?"
_OTHER_DAY, _TO_OR_AND = r"\d\d?(?:st|nd|rd|th)?", rf"(?:{_TO}| and )"
_SEASON = "|".join(name for name in _MONTHS_OF if name.isalpha())
_QUARTER = rf"q[1-4]|(?:{'|'.join(_ORDINALS)}) quarter"
_LEADS = "in|during|since|before|after|until|between"
_Reader = Callable[[regex.Match, date], _Reading]
_PHRASES: list[tuple[Collection[str], tuple[str, ...], _Reader]] = []


def _phrase(cues: Collection[str], *patterns: str) -> Callable[[_Reader], None]:
    """The patterns are sought only in a text that has a cue, as a search takes a hundred times as long."""
    return lambda read: _PHRASES.append((cues, patterns, read))


@_phrase(
    "0123456789",
    rf"{_YEAR}[-/](?P<month>\d\d?)[-/]{_DAY}",
    rf"{_NAMED_DAY}{_DAY} (?:of )?{_NAMED}{_OF_YEAR}?",
    rf"{_NAMED_DAY}{_NAMED} (?:the )?{_DAY}{_OF_YEAR}?",
    # The start of "18 to 21 February", and the end of "May 1-7".
    rf"{_DAY}(?={_TO_OR_AND}{_OTHER_DAY} (?:of )?{_NAMED}\b(?:(?<=(?-i:[A-Z][a-z]+))|{_ENDED}))",
    rf"(?<=\b{_NAMED} {_OTHER_DAY}(?:{_TO}| and (?=\w+\b{_ENDED}))){_DAY}{_OF_YEAR}?",
)
def _date(match: regex.Match, today: date) -> _Reading:
    month = _CALENDAR.month(match["month"]) or int(match["month"])
    return lambda year: _around(date(year, month, int(match["day"])), "day")


@_phrase(
    ["-0", "-1", *(names[0].lower() for names in _CALENDAR.MONTHS)],
    rf"{_YEAR}-(?P<month>0[1-9]|1[0-2])(?!-)",
    # A month alone may be a name or a verb, as April and may are. It needs a year, or a word beside it.
    rf"{_PART}?{_NAMED}{_OF_YEAR}",
    rf"(?:{_PART}?{_STEP} |(?:{_STEP} )?{_PART}){_NAMED}(?!['’]s)",
    rf"(?<=\b(?:{_LEADS}) |\b(?:{_MONTH})\.?(?:(?:,? \d+)?{_TO}| and )){_NAMED}(?!['’]s)",
    rf"{_NAMED}(?={_TO}(?:\d\d? )?(?:{_MONTH})\b|{_AND}(?:{_MONTH}){_OF_YEAR})",
)
def _month(match: regex.Match, today: date) -> _Reading:
    return partial(_months, _CALENDAR.month(match["month"]) or int(match["month"]), 1)


@_phrase(
    [*_MONTHS_OF, "19", "20"],
    rf"{_YEAR}[ -](?P<name>q[1-4]|h[12])",
    rf"(?:{_PART}(?:the )?)?(?P<name>{'|'.join(_MONTHS_OF)}){_OF_YEAR}",
    rf"{_PART}?{_STEP} (?P<name>{_SEASON}|q[1-4])",
    rf"(?:{_PART}|(?<=\b(?:(?:{_LEADS}|by|from) (?:the )?|q\d{_TO_OR_AND})))(?P<name>{_QUARTER})(?! of)",
    rf"(?:{_PART}|(?<=\b(?:in|during|since) )){_YEAR}",
    rf"(?<=\b(?:(?:{_LEADS}|by|from) |{_DIGITS}{_TO_OR_AND})){_YEAR}{_ENDED}",
)
def _season_or_year(match: regex.Match, today: date) -> _Reading:
    return partial(_months, *_MONTHS_OF.get(_group(match, "name"), (1, 12)))


@_phrase(_UNITS, rf"{_COUNT} {_UNIT} (?:(?P<ago>ago)|from now)|(?<=\bin ){_COUNT} {_UNIT}(?! of)")
def _away(match: regex.Match, today: date) -> _Reading:
    count, unit = _count(match) * (-1 if match["ago"] else 1), _group(match, "unit")
    day, spread = today + _length(unit, count), _length(unit, "few" in _group(match, "count"))
    period = Period(_around(day - spread, unit).first, _around(day + spread, unit).last)
    if unit == "week":  # Two weeks before a Monday is as near to the calendar's week before.
        return [Period(min(period.first, day - timedelta(3)), max(period.last, day + timedelta(3)))]
    return [period]


@_phrase(
    [*_WEEKDAY.lower().split("|"), "weekend"],
    rf"(?<!every |each )(?:{_STEP} |(?<=the )|(?!weekend))(?P<weekday>{_WEEKDAY}|weekend)"
    r"(?: (?:of )?(?P<week>last|this|next) week|(?! of))",
)
def _weekday(match: regex.Match, today: date) -> _Reading:
    step, name = _STEPS.get(_group(match, "step")), match["weekday"]
    # A weekend is its Saturday and the day after.
    weekday, more_days = (5, 1) if name.lower() == "weekend" else (_CALENDAR.weekday(name), 0)
    latest = today + relativedelta(days=-6 - (step == -1) * (1 + more_days), weekday=weekday)
    coming = today + relativedelta(days=1, weekday=weekday)
    # On a Thursday, "last Tuesday" is two days ago to some people and nine to others. "Next" is as unclear.
    this_week = _around(today, "week")
    if week := _group(match, "week"):
        days = [this_week.first + relativedelta(weeks=_STEPS[week], weekday=weekday)]
    elif step == -1:
        days = [latest - timedelta(7), latest] if latest >= this_week.first else [latest]
    elif step == 1:
        days = [coming, coming + timedelta(7)] if coming <= this_week.last else [coming]
    else:
        days = [latest] if latest == today else [latest, coming]
    return [Period(day, day + timedelta(more_days)) for day in days]


@_phrase(
    _UNITS,
    rf"(?:past|(?<=the )last) (?:{_COUNT} )?{_UNIT}(?! of)",
    rf"(?P<step>last|next|coming) {_COUNT} {_UNIT}(?! of)",
)
def _stretch(match: regex.Match, today: date) -> _Reading:
    far = today + _length(match["unit"], _count(match) * _STEPS.get(_group(match, "step"), -1))
    return [Period(min(far, today), max(far, today))]


@_phrase(
    _UNITS,
    rf"{_UNIT} (?P<twice>before (?P<step>last)|after (?P<step>next)){_ENDED}",
    rf"(?:{_PART}?{_STEP}|{_PART}the(?! day)) {_UNIT}(?! of)",
)
def _stepped(match: regex.Match, today: date) -> _Reading:
    count = _STEPS.get(_group(match, "step"), 0) * (2 if _group(match, "twice") else 1)
    return [_around(today + _length(match["unit"], count), match["unit"])]


@_phrase(_DAYS_AWAY, "|".join(_DAYS_AWAY))
def _near_day(match: regex.Match, today: date) -> _Reading:
    return [_around(today + timedelta(_DAYS_AWAY.get(match[0].lower(), 0)), "day")]
