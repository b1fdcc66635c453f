"""Masking text that looks like a secret, which a memory would repeat to whoever recalls it."""

import re
from functools import cache, partial
from hashlib import sha256
from typing import Any

import regex

# Each pattern matches the secret alone: `\K` leaves what comes before it out of the match.
_KEYS = {
    "private-key": (
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-*+"
        r"(?:(?:[^-]|-(?!----))*+-----END [A-Z ]{0,40}-*|(?:(?:\s|\\n)*+[\w+/=]{16,})*)"
    ),
    "api-key": (
        r"(?<![A-Za-z0-9])(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35,}|SG\.[\w-]{16,}\.[\w-]{16,}"
        r"|(?:[sr]k_(?:live|test)|whsec|github_pat)_\w{16,}"
        r"|(?:gh[pousr]|hf|npm|gsk|r8|ntn|shpat|lin_api|dop_v1)_[A-Za-z0-9]{30,}"
        r"|ya29\.[\w-]{20,}|\d{8,10}:AA[\w-]{33}"
        r"|xox[abprs]-\d[\w-]{9,}"
        # Short words with hyphens are a name, as in "sk-learn-compatible-estimators".
        r"|(?:sk|glpat|xox[abprs]|xapp|pypi|xai|pplx|nvapi|tvly)-"
        r"(?!(?:[a-z]{1,15}-){1,20}[a-z]{1,15}(?![\w-]))[\w-]{20,})"
    ),
    "access-token": (
        r"\beyJ[\w-]{10,500}\.eyJ[\w-]{10,}(?:\.[\w-]*)?"
        r"|\b[Bb]earer \K(?=[\w.~+/-]{0,100}\d)[\w.~+/-]{19,}[\w=]+"
        r"|\bAuthorization: Basic \K[\w+/=]{8,}|hooks\.slack\.com/services/\K[\w/]{20,}"
    ),
}
_NAMED = r"password|passphrase|passwd|secret|(?:api|access|account|secret|auth)[ _-]?(?:key|token)"
_PURPOSE = r"(?: (?:for|to)(?: [^\s,;]{0,60}\w){1,4}?)"  # As in "the password for the router is".
# A variable is no secret, nor is code such as `sha256(name)`.
_NO_CODE = r"(?![$<{*\"'`]|\[masked-|[\w.]{1,100}[(\[]\S{0,100}[)\]])"
# It must have a letter and a digit, or "the secret is in the sauce" would count.
_VALUE = _NO_CODE + r"(?=\S{0,100}\d)(?=\S{0,100}[a-z])"
# Words that leave no doubt that a password follows.
_ANNOUNCED = (
    rf"(?i)(?:password{_PURPOSE}?[\"']?(?: ?[:=] ?|(?: is| was|['’]s)(?: now)?:? )"
    rf"|\b(?:chang|set|reset|updat)\w* (?:\S+ ){{0,3}}password{_PURPOSE}? to )"
)
_PASSWORDS = (
    r"://[^\s/:@]{0,100}:\K(?![$<{*]|\[masked-)[^\s/]{3,200}(?=@)",
    # A key after its purpose must be long, as in "Token for CI: v2.3.1-beta" it is none.
    rf"(?i)(?:(?:{_NAMED}|token)(?:{_PURPOSE}(?=(?::| is) [\"'`]?\w{{20}}))?|password{_PURPOSE})"
    r"[\"']?(?: ?[:=] ?| is:? )"
    rf"(?:(?P<quote>[\"'`])\K{_VALUE}(?:(?!(?P=quote))[^\n]){{7,500}}(?=(?P=quote))|[\"'`]?\K{_VALUE}\S{{6,}}[^\s.,;\"'`])",
    # After those words, it is enough that it is quoted, has a digit, or is a long word that ends the line.
    rf"{_ANNOUNCED}(?P<quote>[\"'“])\K{_NO_CODE}[^\n\"'”]{{4,500}}(?=(?P=quote)|”)",
    rf"{_ANNOUNCED}\K{_NO_CODE}(?=\S{{0,100}}\d)\S{{5,}}[^\s.,;\"'`]",
    r"(?im)password: \K[a-z]{9,}(?=\r?$)",
    # In a line of an environment file, it need have no digit.
    r"(?:PASSWORD|SECRET|API_KEY)=[\"']?\K\w[^\s\"'`.,;(\[]{5,}+(?![(\[]|\.\w)",
)
_compiled = cache(regex.compile)  # The library's own cache takes longer than most searches.
_MASK = re.compile(r"\[masked-(private-key|api-key|access-token|password)[-\]]")


class SecretMasked(UserWarning):
    """From a call that has no result in which to say so."""


def masked_keys(text: str) -> str:
    """A key's mask has a short hash, so that two keys stay apart. A password could be guessed from one."""
    for kind, pattern in _KEYS.items():
        text = _compiled(pattern).sub(partial(_mask, kind), text)
    return text


def with_masks(values: list[Any]) -> list[Any]:
    """A label or a source that has a key was masked when it was written, and is still found by that key."""
    return values + [mask for each in values if isinstance(each, str) and (mask := masked_keys(each)) != each]


def _mask(kind: str, key: regex.Match) -> str:
    return f"[masked-{kind}-{sha256(key[0].encode(errors='replace')).hexdigest()[:8]}]"


def masked(value: Any, name: str = "") -> Any:
    """A text, or any JSON value, with a mask in place of each secret. `name` is the key that holds it."""
    if isinstance(value, dict):
        return {masked_keys(key): masked(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [masked(each, name) for each in value]
    if not isinstance(value, str):
        return value
    value = masked_keys(value)
    for pattern in _PASSWORDS:
        value = _compiled(pattern).sub("[masked-password]", value)
    if not (named := name and _compiled(f"(?i)(?:{_NAMED})$").search(name)):
        return value
    shape = f"{_NO_CODE}.{{4,}}" if named[0].lower() == "password" else rf"(?i){_VALUE}\S{{7,}}"
    return "[masked-password]" if regex.fullmatch(shape, value) else value


def mask_warnings(*stored: object) -> tuple[str, ...]:
    """A sentence for each kind of mask in these texts and labels."""
    return tuple(
        f"a secret ({kind.replace('-', ' ')}) was masked, and is not stored; to store it, ask to keep secrets"
        for kind in dict.fromkeys(_MASK.findall(str(stored)))
    )
