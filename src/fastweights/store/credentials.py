"""Recognising text that looks like a secret, which a memory would repeat to whoever recalls it."""

import re

_SHAPES = {
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY",
    "an API key": (
        r"\b(?:sk-[\w-]{20}|[sr]k_(?:live|test)_\w{16}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|gh[pousr]_\w{30}"
        r"|github_pat_\w{20}|glpat-[\w-]{20}|xox[abprs]-[\w-]{10}|(?:hf|npm)_[A-Za-z0-9]{30}|pypi-[\w-]{50})"
    ),
    "an access token": r"\beyJ[\w-]{10,500}\.eyJ[\w-]{10}|\bBearer (?=[\w.~+/-]{0,100}\d)[\w.~+/-]{20}",
    "a password in a URL": r"://[^\s/:@]{0,100}:(?![$<{*])[^\s/@]{3,200}@",
    # The value must have a letter and a digit, or "the password is in the vault" would count.
    "a password or key": (
        r"(?i)(?:password|passphrase|passwd|secret|token|(?:api|access|secret)[ _-]?key)"
        r"[\"']?(?: ?[:=] ?| is )[\"']?(?![$<{])(?=\S{0,100}\d)(?=\S{0,100}[a-z])\S{7}"
    ),
}


def secret_warnings(text: str) -> tuple[str, ...]:
    """A sentence on the first kind of secret that `text` seems to hold, if any. It never quotes the text."""
    kind = next((kind for kind, shape in _SHAPES.items() if re.search(shape, text)), None)
    return (f"the text seems to hold {kind}; if that is a secret, forget the item",) if kind else ()
