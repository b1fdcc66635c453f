"""Times as callers and files give them, and as the store keeps them: in seconds since 1970."""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from numbers import Real
from typing import Any, cast

from fastweights.common.errors import InputError

Time = datetime | float
Bound = Time | date | str

MICROSECOND = 1e-6
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST = datetime.min.replace(tzinfo=UTC).timestamp()
_LAST = datetime.max.replace(tzinfo=UTC, microsecond=0).timestamp()
# `fromisoformat` alone takes any character between the day and the hour, even a digit or a zone's sign.
_ISO = re.compile(
    r"\d{4}-?(\d\d-?\d\d|W\d\d-?\d)"
    r"([T ](?P<hour>\d\d)(:?(?P<minute>\d\d)(:?(?P<second>\d\d)([.,](?P<fraction>\d+))?)?)?"
    r" ?(Z|[+-][\d:]+)?)?"
)
# With the year first, other separators and missing zeros leave no doubt.
_LOOSE_DAY = re.compile(r"^(\d{4})([-/.])(\d\d?)\2(\d\d?)(?=[T ]|$)")
_YEAR_OR_MONTH = re.compile(r"(\d{4})(?:-(\d\d))?")
_HOUR_WITHOUT_DASHES = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
_NUMBER = re.compile(r"\d{9,}(\.\d+)?")


def moment(time: float) -> datetime:
    return _EPOCH + timedelta(seconds=min(max(time, _FIRST), _LAST))


def local(time: datetime) -> datetime:
    """In this machine's zone, or as it is where the calendar has no room for that."""
    try:
        return time.astimezone()
    except (ValueError, OverflowError, OSError):
        return time


def seconds(name: str, time: object) -> float:
    """In whole microseconds, so that a time which we hand out comes back equal. No zone is local time."""
    if isinstance(time, datetime):
        zoned = time if time.tzinfo else local(time)
        return moment((zoned if zoned.tzinfo else zoned.replace(tzinfo=UTC)).timestamp()).timestamp()
    if isinstance(time, Real) and not isinstance(time, bool) and _FIRST <= cast(float, time) <= _LAST:
        return moment(float(time)).timestamp()
    raise InputError(f"{name} is {time!r:.40}; give a datetime, or seconds since 1970")


def is_written(bound: Bound | None) -> bool:
    """Whether it is a date or a text, and not an instant."""
    return isinstance(bound, date | str) and not isinstance(bound, datetime)


def span(name: str, bound: Bound) -> tuple[float, float]:
    """Where a bound begins and ends. A datetime or a number is an instant.

    A date or a text lasts as long as its last unit: "2025-03-01" is a day, and "2025-03-01T09:30" a minute.
    """
    if not is_written(bound):
        return (instant := seconds(name, bound)), instant
    try:
        return _written_span(name, _tidied(str(bound)))
    except ValueError:
        raise InputError(
            f"{name} is {bound!r:.40}, which is not a time; "
            "give a datetime such as 2025-03-01T09:30Z, or a day"
        ) from None


def imported_time(name: str, value: Any, now: float) -> float:
    """Of a value in JSON. A number must show by its size what it counts, so 20250301 is a day."""
    with suppress(ValueError):
        if isinstance(value, str) or (isinstance(value, int | float) and value >= 10**7):
            time = span(name, text := str(value).removesuffix(".0"))[0]
            # As seconds, 2025030109 is in 2034. Before then, it more likely means 9:00 on a day in 2025.
            if time <= now or not _HOUR_WITHOUT_DASHES.fullmatch(text):
                return time
    raise InputError(f"{name} is {value!r:.40}; give a time such as 2025-03-01T09:30Z")


def _tidied(text: str) -> str:
    text = re.sub(r" ?(UTC|GMT)$", "Z", text.strip().upper())
    return _LOOSE_DAY.sub(lambda day: f"{day[1]}-{day[3]:0>2}-{day[4]:0>2}", text)


def _written_span(name: str, text: str) -> tuple[float, float]:
    if _NUMBER.fullmatch(text):
        # Other sizes are more likely a date without its dashes.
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
            length = timedelta(seconds=max(10 ** -len(match["fraction"]), MICROSECOND))
        else:
            unit_name = next((unit for unit in ("second", "minute", "hour") if match[unit]), "day")
            length = timedelta(**{f"{unit_name}s": 1})
    else:
        raise ValueError(text)
    # The sum is on the wall clock, as a day on which the clocks change does not have 24 hours.
    room = datetime.max - start.replace(tzinfo=None)
    return seconds(name, start), seconds(name, start + min(length, room))
