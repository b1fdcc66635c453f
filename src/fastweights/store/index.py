"""One tenant's part of the word index.

A term is stored behind its tenant's number and a letter for its item's state. So a term's list holds nothing
that a search cannot see, and neither another tenant nor the quarantine can make a word look frequent.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fastweights.store.database import Database
from fastweights.store.times import moment
from fastweights.store.words import terms

# BM25 gives little for more, and one text must not make a word look frequent.
_MOST_REPEATS = 3
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905


def item_terms(text: str, created: float) -> list[str]:
    """The month and year let a question such as "what happened in May?" find the item."""
    date = moment(created)
    return terms(f"{text} {_MONTHS[date.month - 1]} {date.year}")


class Index:
    def __init__(self, database: Database, tenant: int) -> None:
        self._database, self._tenant = database, tenant

    def put(self, number: int, words: list[str], state: str) -> None:
        counts, prefix = Counter(words), self._prefix(state)
        stored = [prefix + term for term, count in counts.items() for _ in range(min(count, _MOST_REPEATS))]
        self._database.execute("REPLACE INTO words (rowid, terms) VALUES (?, ?)", (number, " ".join(stored)))

    def postings(self, term: str, states: Iterable[str], most: int) -> np.ndarray | None:
        """An item's number for each time that it has `term`, or None if a state has over `most`."""
        found = []
        for state in states:
            ((count, numbers),) = self._database.execute(
                "SELECT count(*), group_concat(doc) FROM (SELECT doc FROM postings WHERE term = ? LIMIT ?)",
                (self._prefix(state) + term, most + 1),
            )
            if count > most:
                return None
            found.append(np.fromstring(numbers or "", np.int64, sep=","))
        return np.concatenate(found)

    def terms_of(self, numbers: Iterable[int]) -> list[set[str]]:
        """Of current items."""
        chosen = list(map(int, numbers))
        places = ", ".join("?" * len(chosen))
        rows = self._database.execute(f"SELECT terms FROM words WHERE rowid IN ({places})", chosen)
        return [set(f" {stored}".split(f" {self._prefix('current')}")[1:]) for (stored,) in rows]

    def _prefix(self, state: str) -> str:
        return f"{self._tenant}{state[0]}"
