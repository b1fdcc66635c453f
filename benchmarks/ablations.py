"""The rules of the store's recall, each with the constants that turn it off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

RULES = {
    "words": {"scoring.MEANING": 1},
    "meaning": {"scoring.MEANING": 0},
    "context": {"scoring.CONTEXT": 0},
    "replies": {"scoring.REPLY": 0},
    "speakers": {"scoring.OTHER_SPEAKERS": 1},
    "common names": {"query.COMMON_SHARE": 2},
    "answers first": {"recall.Ranked._hold_back_questions": lambda *_: None},
    "times": {"recall.TIME": 0},
    "the second step": {"recall.SECOND_STEP": 0},
    "changes": {"recall.Ranked._find_changes": lambda *_: None},
}


@contextmanager
def without(*rules: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in (each for rule in rules for each in RULES[rule].items()):
            stack.enter_context(patch(f"fastweights.store.search.{name}", value))
        yield
