"""The times and zones that callers and imported files give. `name` is for the error's message.

The store keeps every time as seconds since 1970: `seconds`, `span` and `given_time` convert to that, and
`as_datetime` converts back.
"""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from itertools import product
from numbers import Real
from typing import Any, cast
from zoneinfo import ZoneInfo

from dateutil.parser import isoparse
from dateutil.relativedelta import relativedelta

from fastweights.common.errors import InputError

Time = datetime | float
Bound = Time | date | str

_YEAR = 366 * 86400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST = datetime.min.replace(tzinfo=UTC).timestamp()
_LAST = datetime.max.replace(tzinfo=UTC, microsecond=0).timestamp()
# It finds a time's last unit. The parsers alone would also take any character between the day and the hour.
_ISO = re.compile(
    r"(?P<years>\d{4})(?:-(?P<months>\d\d)|(?P<days>-?\d\d-?\d\d|-?W\d\d-?\d)(?:[T ](?P<hours>\d\d)"
    r"(?::?(?P<minutes>\d\d)(?::?(?P<seconds>\d\d)(?:[.,](?P<fraction>\d+))?)?)?(?:Z|[+-][\d:]+)?)?)?"
)
# A day such as "2025/3/1" is not ISO 8601, but is unambiguous, as the year comes first.
_LOOSE_DAY = re.compile(r"^(\d{4})([-/.])(\d\d?)\2(\d\d?)(?=[T ]|$)")
# Seconds from 1973 to 2286, or milliseconds from 2001. Numbers of other sizes may be dates without dashes.
_COUNT = re.compile(r"[1-9](?:\d{8,9}|(?P<milliseconds>\d{12}))(?:\.\d+)?")
_HOUR_WITHOUT_DASHES = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")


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
    start, unit, count = _written(name, bound)
    try:
        # The sum is on the wall clock, as a day on which the clocks change does not have 24 hours.
        end = seconds(name, start + relativedelta(**{unit: count}), zone)
    except (ValueError, OverflowError):
        end = _LAST
    return seconds(name, start, zone), end


def last_instant(name: str, bound: Bound, zone: tzinfo | None) -> float:
    """A day or a minute stands for its end, so that what was written in it has happened by then."""
    start, end = span(name, bound, zone)
    return max(start, seconds(name, end - 1e-6))


def given_time(name: str, value: Any, now: float, zone: tzinfo | None) -> float:
    """When a text was said, from `remember` or an imported line. A period stands for its start.

    A number's size decides its unit: 20250301 is a date, 1740787200 is in seconds, and 1740787200000 is in
    milliseconds. A small one, such as a spreadsheet's day number 45717, is refused.
    """
    if isinstance(value, datetime):
        return seconds(name, value, zone)
    if isinstance(value, int | float):
        for end, unit in product((_FIRST, _LAST), (1, 1000)):  # See `is_placeholder`.
            if (end - _YEAR) * unit < value < (end + _YEAR) * unit:
                return end
        if value < 10**7:
            raise _no_time(name, value)
    time = seconds(name, _written(name, value)[0], zone)
    # 2025030109 may be 9:00 on 2025-03-01, or seconds (in 2034). While that is in the future, the first is
    # more likely, so it is refused rather than misread.
    if time > now and _HOUR_WITHOUT_DASHES.fullmatch(str(value).removesuffix(".0")):
        raise _no_time(name, value)
    return time


def is_placeholder(time: float) -> bool:
    """Whether it is at an end of the calendar, as Go's, .NET's and Python's stand-ins for no time are."""
    return not _FIRST + _YEAR < time < _LAST - _YEAR


def _written(name: str, value: object) -> tuple[datetime, str, Any]:
    """The start of a time as it is written, and its length as a count of some unit of `relativedelta`."""
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip().upper()
    text = re.sub(r" (?=[Z+-])", "", re.sub("(UTC|GMT)$", "Z", text))
    text = _LOOSE_DAY.sub(lambda day: f"{day[1]}-{day[3]:0>2}-{day[4]:0>2}", text)
    if match := _COUNT.fullmatch(text):
        unit = 1000 if match["milliseconds"] else 1
        return as_datetime(float(text) / unit), "microseconds", 10**6 // unit
    if not (match := _ISO.fullmatch(text)):
        raise _no_time(name, value)
    try:
        start = datetime.fromisoformat(text) if match["days"] else isoparse(text)
    except ValueError:
        raise _no_time(name, value) from None
    if match["fraction"]:
        return start, "microseconds", 10 ** max(0, 6 - len(match["fraction"]))
    return start, str(match.lastgroup), 1


def _no_time(name: str, value: object) -> InputError:
    return InputError(
        f"{name} is {value!r:.40}, which is not a time; give a time such as 2025-03-01T09:30Z, or a day"
    )
