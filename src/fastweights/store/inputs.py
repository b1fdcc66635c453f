"""Checks of the texts, numbers, paths and times that callers and imported files give.

Each function takes the argument's `name`, for its error message. The store keeps every time as seconds since
1970: `seconds` and `span` convert to that, and `as_datetime` converts back.
"""

import math
import re
from calendar import monthrange
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from itertools import product
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, cast
from zoneinfo import ZoneInfo

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable

_LONGEST_TEXT, _LONGEST_NAME = 20_000, 500


def check_text(name: str, text: Any, longest: int = _LONGEST_TEXT) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    if len(text) > longest:
        raise InputError(f"{name} has {len(text):,} characters, over the limit of {longest:,}; shorten it")
    if not text.strip():
        raise InputError(f"{name} is empty; give some text")
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{name} is not valid Unicode (it has a lone surrogate); give it as UTF-8") from None


def check_name(name: str, text: Any) -> None:
    """For short texts: ids, sources and tenants' names."""
    check_text(name, text, _LONGEST_NAME)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**53:
        raise InputError(f"{name} is {value!r:.40}; give a whole number from {least}")


def check_number(name: str, value: Any, most: float = 1) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= most or value == math.inf:
        limit = "" if most == math.inf else f" to {most:g}"
        raise InputError(f"{name} is {value!r:.40}; give a number from 0{limit}")


def expanded(path: str | PathLike[str]) -> Path:
    """`path` with a leading `~` expanded to the home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if Path(path).exists():
            return Path(path)
        raise InputError(
            f"{printable(str(path))} starts with ~, but names no user's home folder; "
            "write ~/ for your own, or give the full path"
        ) from None


# Times


Time = datetime | float
Bound = Time | date | str

_MICROSECOND, _YEAR = 1e-6, 366 * 86400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST = datetime.min.replace(tzinfo=UTC).timestamp()
_LAST = datetime.max.replace(tzinfo=UTC, microsecond=0).timestamp()
# `fromisoformat` alone takes any character between the day and the hour, even a digit or a zone's sign.
_ISO = re.compile(
    r"\d{4}-?(\d\d-?\d\d|W\d\d-?\d)"
    r"([T ](?P<hour>\d\d)(:?(?P<minute>\d\d)(:?(?P<second>\d\d)([.,](?P<fraction>\d+))?)?)?"
    r" ?(Z|[+-][\d:]+)?)?"
)
# A day such as "2025/3/1" is not ISO 8601, but is unambiguous, as the year comes first.
_LOOSE_DAY = re.compile(r"^(\d{4})([-/.])(\d\d?)\2(\d\d?)(?=[T ]|$)")
_YEAR_OR_MONTH = re.compile(r"(\d{4})(?:-(\d\d))?")
_HOUR_WITHOUT_DASHES = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
_NUMBER = re.compile(r"\d{9,}(\.\d+)?")


def as_datetime(time: float) -> datetime:
    """Seconds since 1970 as a datetime in UTC, clamped to the years 1 to 9999."""
    return _EPOCH + timedelta(seconds=min(max(time, _FIRST), _LAST))


def as_zone(name: str, zone: str | tzinfo | None) -> tzinfo | None:
    """From an IANA name or an offset. None stands for this machine's zone, here and below."""
    if zone is None or isinstance(zone, tzinfo):
        return zone
    try:
        return datetime.strptime(zone, "%z").tzinfo if re.match("[+-]", zone) else ZoneInfo(zone)
    except (KeyError, ValueError, OSError, TypeError):
        raise InputError(f"{name} is {zone!r:.40}; give a time zone's name, such as Europe/Oslo") from None


def zone_name(zone: tzinfo) -> str | None:
    """What `as_zone` reads back, such as "Europe/Oslo" or "+0530". Some classes of zone have no name."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # The latter is pytz's.
        return str(name)
    return None if zone.utcoffset(None) is None else f"{datetime.now(zone):%z}"


def local(time: datetime, zone: tzinfo | None = None) -> datetime:
    """`time` in `zone`, or unchanged if that would leave the years 1 to 9999."""
    if zone and not time.tzinfo:
        return time.replace(tzinfo=zone)
    try:
        return time.astimezone(zone)
    except (ValueError, OverflowError, OSError):
        return time


def seconds(name: str, time: object, zone: tzinfo | None = None) -> float:
    """A datetime or a number, as seconds since 1970. A datetime without a zone is in `zone`.

    The result is rounded to microseconds, as datetimes are, so that a time which the store has returned
    compares equal when the caller passes it back.
    """
    if isinstance(time, datetime):
        zoned = time if time.tzinfo else local(time, zone)
        return as_datetime((zoned if zoned.tzinfo else zoned.replace(tzinfo=UTC)).timestamp()).timestamp()
    if isinstance(time, Real) and not isinstance(time, bool) and _FIRST <= cast(float, time) <= _LAST:
        return as_datetime(float(time)).timestamp()
    raise InputError(f"{name} is {time!r:.40}; give a datetime, or seconds since 1970")


def names_a_period(bound: Bound | None) -> bool:
    """Whether `bound` is a date or a text, which names a period, and not an instant."""
    return isinstance(bound, date | str) and not isinstance(bound, datetime)


def span(name: str, bound: Bound, zone: tzinfo | None = None) -> tuple[float, float]:
    """Where a bound begins and ends. A datetime or a number is an instant.

    A date or a text lasts as long as its last unit: "2025-03-01" is a day, and "2025-03-01T09:30" a minute.
    """
    if not names_a_period(bound):
        return (instant := seconds(name, bound, zone)), instant
    try:
        return _written_span(name, _tidied(str(bound)), zone)
    except ValueError:
        raise InputError(
            f"{name} is {bound!r:.40}, which is not a time; "
            "give a datetime such as 2025-03-01T09:30Z, or a day"
        ) from None


def last_instant(name: str, bound: Bound, zone: tzinfo | None) -> float:
    """A day or a minute stands for its end, so that what was written in it has happened by then."""
    start, end = span(name, bound, zone)
    return max(start, seconds(name, end - _MICROSECOND))


def is_placeholder(time: float) -> bool:
    """Whether it is at an end of the calendar, as Go's, .NET's and Python's stand-ins for no time are."""
    return not _FIRST + _YEAR < time < _LAST - _YEAR


def said_at(time: Bound, now: float, zone: tzinfo | None) -> float | None:
    """The `time` of `remember`. A number is read as in an import, so that 20250301 is not in 1970."""
    is_written = isinstance(time, date | str)
    said = span("time", time, zone)[0] if is_written else imported_time("time", time, now, zone)
    return None if is_placeholder(said) else said


def imported_time(name: str, value: Any, now: float, zone: tzinfo | None) -> float:
    """A time in an imported line, as seconds since 1970.

    A number's size decides its unit: 20250301 is a date, 1740787200 is in seconds, and 1740787200000 is in
    milliseconds. A small one, such as a spreadsheet's day number 45717, is refused.
    """
    with suppress(ValueError, OverflowError):
        for end, unit in product((_FIRST, _LAST), (1, 1000)):  # See `is_placeholder`.
            if isinstance(value, int | float) and abs(value / unit - end) < _YEAR:
                return end
        if isinstance(value, str) or (isinstance(value, int | float) and value >= 10**7):
            time = span(name, text := str(value).removesuffix(".0"), zone)[0]
            # 2025030109 may be 9:00 on 2025-03-01, or seconds (in 2034). While that is in the future,
            # the first is more likely, so it is refused rather than misread.
            if time <= now or not _HOUR_WITHOUT_DASHES.fullmatch(text):
                return time
    raise InputError(f"{name} is {value!r:.40}; give a time such as 2025-03-01T09:30Z")


def _tidied(text: str) -> str:
    text = re.sub(r" ?(UTC|GMT)$", "Z", text.strip().upper())
    return _LOOSE_DAY.sub(lambda day: f"{day[1]}-{day[3]:0>2}-{day[4]:0>2}", text)


def _written_span(name: str, text: str, zone: tzinfo | None) -> tuple[float, float]:
    if _NUMBER.fullmatch(text):
        # Seconds from 1973 to 2286, or milliseconds from 2001. Other sizes may be dates without dashes.
        for unit in (1, 1000):
            if 10**9 <= (count := float(text) / unit) < 10**10 or (unit == 1 and 10**8 <= count < 10**9):
                return seconds(name, count), seconds(name, count + 1 / unit)
        raise ValueError(text)
    if match := _YEAR_OR_MONTH.fullmatch(text):
        start = datetime(int(match[1]), int(match[2] or 1), 1)
        last = datetime(start.year, int(match[2] or 12), 1)
        length = last - start + timedelta(days=monthrange(last.year, last.month)[1])
    elif match := _ISO.fullmatch(text):
        start = datetime.fromisoformat(re.sub(r" (?=Z|[+-])", "", text))
        if match["fraction"]:
            length = timedelta(seconds=max(10 ** -len(match["fraction"]), _MICROSECOND))
        else:
            unit_name = next((unit for unit in ("second", "minute", "hour") if match[unit]), "day")
            length = timedelta(**{f"{unit_name}s": 1})
    else:
        raise ValueError(text)
    # The sum is on the wall clock, as a day on which the clocks change does not have 24 hours.
    room = datetime.max - start.replace(tzinfo=None)
    return seconds(name, start, zone), seconds(name, start + min(length, room), zone)
