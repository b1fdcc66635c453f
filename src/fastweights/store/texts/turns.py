"""What a text shows of its place in a conversation: who speaks, of whom, and whether it asks."""

import regex

from fastweights.store.texts.terms import LISTENER, SPEAKER, sentences, term_set, terms

# The bits of `marks`. A question is put to someone if it comes with a statement, a "you" or a speaker's name.
ASKS, ONLY_ASKS, ASKS_SOMEONE, OF_SELF, OF_YOU = 1, 2, 4, 8, 16
_YOU = LISTENER | term_set("u ur")

# "Ada: ", as in a transcript. A time may stand in brackets before the name, or after it.
_LABEL = regex.compile(
    r"(?:[\[(][^\])\n]{1,40}[\])] ?)?\**(\p{L}[\w.'’-]{0,30}(?: \p{Lu}[\w.'’-]{0,30}){0,2})\**"
    r"(?: [\[(][^\])\n]{1,40}[\])])?(?::\**\s|：)"
)
_MARK = regex.compile(r"""[?？؟][^\w"'”’`]{0,20}$""")
_WH = "what|where|when|why|how|who|which|whose"
_VERB = "do|does|did|is|are|was|were|am|can|could|will|would|should|have|has"
_PERSON = "i|you|u|we|they|he|she|my|your|ur|our"
# English puts a question's verb before its subject, so a mark is not needed. "When I was ten" has them in the
# other order, and "Do the dishes" has no subject.
_OPENING = regex.compile(
    rf"(?:(?:so|and|but|ok|hey|also|btw|please),? ){{0,3}}(?:(?:{_WH})(?:['’]?s| (?:{_VERB}))\b|who \w"
    rf"|(?:what|which|whose|how)(?: (?!(?:{_PERSON}|an?|to|it)\b)\w+){{1,2}} (?:{_VERB})\b"
    rf"|(?:do|have) (?:i|you|u|we|they)\b|(?!do |have )(?:{_VERB}) (?:{_PERSON}|it|there|the)\b"
    rf"|(?P<request>(?:tell|remind) me|i wonder) (?:{_WH}|if|whether|my|about)\b)",
    regex.IGNORECASE,
)
# "I live in Oslo, where should I eat?" tells something before it asks.
_FIRST_CLAUSE = regex.compile(r"[^\s,;:]+(?: [^\s,;:]+){2,}?(?:[,;:]| [-–—]) ")


def label_terms(text: str) -> list[str]:
    """The terms of the speaker's name that begins `text`, as in "ada:". No word has such a term."""
    return [f"{term}:" for term in terms(label[1])] if (label := _LABEL.match(text)) else []


def _said(text: str) -> list[str]:
    """Its sentences, without the speaker's name."""
    said = text[label.end() :] if (label := _LABEL.match(text)) else text
    return [part.strip() for line in said.splitlines() for part in sentences(line)]


def questions(text: str) -> str:
    return " ".join(filter(asks, _said(text)))


def marks(text: str) -> int:
    """The sum of those bits that hold for `text`."""
    words, label = term_set(" ".join(parts := _said(text))), _LABEL.match(text)
    found = OF_SELF * bool(words & SPEAKER) | OF_YOU * bool(words & _YOU)
    if not any(asking := [asks(part) for part in parts if any(map(str.isalnum, part))]):
        return found
    only = all(asking) and not any(_FIRST_CLAUSE.match(part) and not _OPENING.match(part) for part in parts)
    return found | ASKS | ONLY_ASKS * only | ASKS_SOMEONE * bool(label or found & OF_YOU or not only)


def asks(sentence: str) -> bool:
    """Whether one sentence is a question, by its mark or by the order of its first words."""
    if _MARK.search(sentence[-30:]):
        return True
    # With a full stop, "What matters is speed." is no question.
    opening = _OPENING.match(sentence)
    return bool(opening and (opening["request"] or sentence[-1] not in ".!:"))
