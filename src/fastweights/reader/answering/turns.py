"""What a user's turn is: small talk, a statement or a question.

These are rules of thumb for English, as a small model cannot be trusted to decide. A turn that fits no rule
counts as a question, which is the safe mistake: a question is only ever answered from a passage.
"""

import regex

from fastweights.store.texts.terms import sentences

_SMALL_TALK = regex.compile(
    r"(?i)(?:\W*+(?:hi|hey|hello|howdy|greetings|good (?:morning|afternoon|evening|night|day)|(?:good)?bye"
    r"|there|see you(?: later)?|thanks?(?: you)?(?: a lot| (?:so|very) much)?|cheers|ok(?:ay)?|great|cool"
    r"|nice|(?:nice|pleased) to meet you|sorry|got it|i see|yes|no|again|how are you(?: doing)?(?: today)?"
    r"|who are you|what(?:['’]s| is) (?:up|your name)|what can you do|can you help(?: me)?)\b)+\W*"
)
_ASKS = regex.compile(
    r"(?i)[?？؟]|(?:^|[.!]\s)(?:\W|(?:and|but|so|now|then|also|please|ok|okay)\b){0,20}+(?:who|whom|whose|what"
    r"|when|where|which|why|how|is|are|was|were|do|does|did|can|could|should|would|has|have|tell|explain"
    r"|describe|list|name|give|show|find|define|compare|summari[sz]e|outline|quote|remind|say|write)\b"
    r"|\b(?:to know|wonder(?:ing)?|curious)\b"
)
_STATES = regex.compile(r"(?i)[.!。！][\"'”’)]?\s*+$|\b(?:i|my|we|our|is|are|was|were|remember)\b")


def is_small_talk(text: str) -> bool:
    return bool(_SMALL_TALK.fullmatch(text))


def is_statement(text: str) -> bool:
    """Whether it tells something, and asks nothing."""
    return bool(_STATES.search(text)) and not (_ASKS.search(text) or is_small_talk(text))


def statements(text: str) -> str:
    """What it tells, without its questions."""
    return " ".join(filter(is_statement, sentences(text)))
