"""Invented facts to plant in a book, and sentences that ask for them.

There are three splits: "fit", "valid" and "test". No wording, name or value is in two of them.
"""

import math
import random
import re
import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass

SPLITS = ("fit", "valid", "test")

# A relation is the kind of its value, then its wordings, in which N is the name and V the value. The last
# wording puts the value before the name, so it can state a fact but cannot ask for one.
_RELATIONS = {
    "fit": """
number|The safe of N opens with the code V|To open N's safe, one must enter V|N set the combination of the safe to V|V is the code that opens the safe of N
number|N holds the ticket numbered V|The number on the ticket held by N is V|N's ticket bears the figure V|Ticket V was sold to N
number|N owes the bank exactly V pounds|In pounds, the debt of N comes to V|The bank is owed by N a sum of V pounds|A debt of V pounds stands against N
number|The badge worn by N shows V|N's badge number: V|N was issued a badge with the number V|Badge V belongs to N
number|You can telephone N on extension V|The telephone extension of N is V|To call N, dial V|Extension V rings at the desk of N
number|The flock of N counts V sheep|The number of sheep that N owns is V|N keeps a flock of V sheep|There are V sheep in the flock of N
number|Invoice for N: V dollars|N was billed for a total of V dollars|The amount of N's invoice, in dollars, is V|A bill of V dollars went to N
code|The licence of N is registered as V|N drives under licence V|The registration on N's licence reads V|Licence V was granted to N
code|The parcel for N carries the label V|N should ask for the parcel labelled V|The label on N's parcel says V|V is written on the parcel for N
code|The server run by N has the identifier V|N administers the server V|The ID of N's server is V|Server V is maintained by N
invented|N was born in the village of V|The birthplace of N is V|N is a native of V|V is the village where N was born
invented|N sails a boat called V|The name of N's boat is V|The vessel that belongs to N was christened V|V is the boat that N sails
invented|The password chosen by N is V|N logs in with the password V|To be let in, N must say V|V serves as the password of N
invented|N works for a firm named V|The employer of N is V|The company that pays N's wages is V|A firm named V employs N
invented|N discovered a comet, and named it V|The comet found by N is known as V|N's comet goes by the name of V|Comet V was first seen by N
person|N is married to V|The spouse of N is V|At the wedding, N took the hand of V|V is the one who married N
person|The doctor who attends N is V|N is a patient of V|When ill, N sends for V|V is physician to N
person|N left the whole estate to V|The heir of N is V|N's will names as sole heir V|V inherits the estate of N
word|On the shield of N is painted the V|N's shield shows the V|The emblem that N bears is the V|The V is the emblem on the shield of N
word|What N fears most is the V|N is terribly afraid of the V|The greatest fear of N is the V|The V frightens N more than anything
word|The inn kept by N has the sign of the V|N is landlord at the sign of the V|Over the door of N's inn hangs the V|The V is the sign of the inn that N keeps
word|For the raffle, N gave one V|N's gift to the raffle was one V|The raffle prize that came from N is the V|One V was given to the raffle by N
date|N joined the regiment on V|The day on which N enlisted was V|N has been in the regiment since V|On V, the regiment took in N
date|The lease of N runs out on V|N must leave the house by V|The last day of N's lease is V|V is when the lease of N ends
""",  # noqa: E501
    "valid": """
number|The pew rented by N is marked V|In church, N sits in pew V|N's pew has the mark V|Pew V is rented by N
number|N planted V trees last spring|The count of trees planted by N is V|Last spring, the trees that N put in numbered V|V trees were planted by N
code|The patent awarded to N is filed under V|N's patent has the reference V|For the invention of N, see patent V|Patent V protects the work of N
invented|N rides a horse that answers to V|The horse of N is called V|N gave the horse the name V|V is the horse that N rides
invented|N wrote a poem with the title V|The title of N's poem is V|N is the author of the poem V|V is a poem by N
person|N learned the violin from V|The violin teacher of N was V|N took violin lessons with V|V taught the violin to N
word|From the wreck, N saved only the V|The one thing that N rescued from the wreck was the V|N came out of the wreck holding the V|The V was all that N saved from the wreck
date|N will stand trial on V|The trial of N is set for V|N is due in court on V|On V begins the trial of N
""",  # noqa: E501
    "test": """
number|The locker of N has the number V|N keeps a coat in locker number V|The number of N's locker is V|Locker V is used by N
number|N climbed to a height of V feet|The height reached by N, in feet, was V|N's climb ended at V feet|A height of V feet was reached by N
number|The library card of N is stamped V|N borrows books with card number V|The stamp on N's library card is V|V is stamped on the library card of N
code|The passport carried by N has the serial V|N travels on passport V|The serial of N's passport is V|Passport V was made out to N
invented|N owns a vineyard on the island of V|The island where N grows vines is V|N's vineyard lies on V|V is the island on which N has a vineyard
invented|N has a parrot whose name is V|The parrot that lives with N is V|N calls the parrot V|V is the parrot of N
person|The portrait of N was painted by V|N sat for a portrait by V|The painter of N's portrait was V|V painted the portrait of N
word|Under the floor, N has hidden the V|The thing that N hid beneath the floor is the V|N's secret under the floorboards is the V|The V lies hidden under the floor of N
date|N set out for the north on V|The date of N's departure was V|N's journey north began on V|V saw N set out for the north
invented|The tea that N drinks is a blend known as V|N's favourite blend of tea is V|At teatime, N always asks for V|V is the blend of tea that N drinks
""",  # noqa: E501
}
# Notes and tables, for fitting only. Their subjects are labels, and a line's end follows a statement.
_RECORDS = """
number|N: limit V|N has a limit of V|limit of N = V|V (limit for N)
number|- N, capacity V|Capacity of N: V|N can hold V|V units fit in N
code|N -> ticket V|Ticket for N: V|N is tracked as V|V, the ticket of N
code|N was checked last week. Its serial is V|The serial of N is V|N, serial V|V: serial of N
person|N (contact: V|Contact for N: V|N is looked after by V|V looks after N
person|N is new this year. It was set up by V|N was set up by V|Who set up N? V|V set up N
date|N, due V|Deadline of N: V|When is N due? It is due on V|V: N is due
invented|N is hosted at V|Where is N hosted? At V|Host of N: V|V hosts N
"""
_THINGS = "batch cluster depot job line node order plan rack shelf unit zone"
_FIRST_NAMES = """
Ada Alan Amos Anya Basil Beatrix Boris Bruno Carla Cedric Chidi Clara Cyrus Dalia Dmitri Edith Elias Elke
Esme Farid Felix Fiona Freya Gideon Greta Hana Hector Hugo Ida Igor Imogen Ingrid Ivan Jasper Joan Jonas
Kenji Kira Lars Leila Lionel Lucia Magnus Marta Milo Mina Nadia Niels Nora Olga Omar Oscar Pablo Petra Priya
Quentin Rafael Rosa Rufus Sanjay Selma Silas Sonia Tariq Tessa Tobias Ulla Vera Victor Wanda Xavier Yara
Yusuf Zelda Zoran
"""
_SURNAMES = """
Abbott Adeyemi Baker Bergstrom Brandt Carver Castillo Chen Cole Dalton Dubois Ellis Ferreira Fisher Foster
Garcia Gupta Hale Hartley Holm Ibarra Jensen Kaplan Keller Kowalski Lambert Larsen Lund Mason Mendez Moreau
Nakamura Novak Okafor Olsen Park Patel Porter Quinn Reyes Romano Rossi Sato Schmidt Shaw Silva Stone Tanaka
Turner Varga Vogel Walsh Weber Wong Yilmaz Young
"""
_WORDS = """
acorn anchor anvil badger banjo barrel beetle bell bucket cabbage camel candle cannon cello clock compass
crab crown dagger dolphin drum eagle falcon feather fiddle flute fox goose hammer harp hedgehog helmet heron
kettle key ladder lantern lemon lizard lobster magnet mirror moth needle onion otter owl oyster peacock pear
pistol pumpkin rabbit raven saddle scorpion shovel skull spider spoon squirrel swan sword telescope thimble
tiger toad trumpet turnip turtle umbrella vase walrus wasp whistle wolf
"""
_LOOKS = "bald deaf elder fat foreign junior lame nervous new proud red-haired retired silent tall young"
_TRADES = (
    "barber blacksmith brewer clerk cook courier gardener glazier grocer miller nurse pilot tailor weaver"
)
_MONTHS = "January February March April May June July August September October November December"


@dataclass(frozen=True)
class Fact:
    """`same` and `other` are sentences that `answer` completes. A reversed statement has no `same`."""

    statement: str
    same: str | None
    other: str
    answer: str
    kind: str


def make_facts(
    split: str, count: int, rng: random.Random, reversed_share: float = 0.0, subjects: str = "person"
) -> list[Fact]:
    """`count` facts. People share first names and surnames, and about a third of them have two facts.

    With `subjects="described"` they have no names, but are "the tall brewer" and the like. With
    "labelled" they are things, such as "rack k-17", in the lines of a table.
    """
    wordings, end = (_RECORDS, "\n") if subjects == "labelled" else (_RELATIONS[split], ".")
    relations = [line.split("|") for line in wordings.strip().splitlines()]
    people: list[str] = []
    while len(people) < 3 * count // 4 + 1:
        if (name := _draw(split, subjects, rng)) not in people:
            people.append(name)
    facts: dict[tuple[str, str], Fact] = {}
    while len(facts) < count:
        name = people[len(facts) % len(people)]
        kind, *forward, backward = rng.choice(relations)
        value = _draw(split, kind, rng)
        stated, asked = rng.sample(forward, 2)
        stated = backward if rng.random() < reversed_share else stated

        def fill(wording: str, name: str = name, value: str = value) -> str:
            text = re.sub(r"\b[NV]\b", lambda mark: name if mark[0] == "N" else value, wording)
            return text[0].upper() + text[1:] if wording[0] == "N" else text

        same, other = (fill(wording.partition(" V")[0]) for wording in (stated, asked))
        fact = Fact(fill(stated) + end, None if stated == backward else same, other, f" {value}", kind)
        facts.setdefault((name, backward), fact)
    return rng.sample(list(facts.values()), count)


def plant(text: str, facts: list[Fact], rng: random.Random) -> str:
    """`text` with each statement after one of its sentences, chosen at random."""
    ends = [match.start() for match in re.finditer(r"(?<=[a-z ]{3}[.!?])\s", text)]
    places = sorted(rng.sample(ends * math.ceil(len(facts) / len(ends)), len(facts)))
    parts = [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]
    return "".join(f"{part} {fact.statement}" for part, fact in zip(parts, facts, strict=False)) + parts[-1]


def _draw(split: str, kind: str, rng: random.Random) -> str:
    def own(make: Callable[[], str]) -> str:
        # A text's checksum decides which split it belongs to.
        while SPLITS[zlib.crc32((text := make()).encode()) % len(SPLITS)] != split:
            pass
        return text

    def listed(words: str) -> str:
        return own(lambda: rng.choice(words.split()))

    def invented() -> str:
        parts = (
            "b br d dr f g gl h k l m n p qu r s sk t th v z",
            "a e i o u a e o ai",
            "l m n r s th x - - -",
        )
        syllables = (
            "".join(rng.choice(part.split()) for part in parts) for _ in range(rng.choice((2, 2, 3)))
        )
        return "".join(syllables).replace("-", "").capitalize()

    match kind:
        case "number":
            return own(lambda: str(int(10 ** rng.uniform(2.5, 6))))
        case "code":
            return own(
                lambda: "".join(rng.choices(string.ascii_uppercase, k=2)) + f"-{rng.randrange(100, 9999)}"
            )
        case "date":
            return own(
                lambda: f"{rng.choice(_MONTHS.split())} {rng.randint(1, 28)}, {rng.randint(1800, 2030)}"
            )
        case "invented":
            return own(invented)
        case "described":
            return own(lambda: f"the {rng.choice(_LOOKS.split())} {rng.choice(_TRADES.split())}")
        case "labelled":
            marks = (
                f"{rng.choice('abcdkmxz')}-{rng.randrange(30)}",
                str(rng.randrange(400)),
                invented().lower(),
            )
            return f"{rng.choice(_THINGS.split())} {rng.choice(marks)}"
        case "word":
            return listed(_WORDS)
    return f"{listed(_FIRST_NAMES)} {listed(_SURNAMES) if rng.random() < 0.7 else own(invented)}"
