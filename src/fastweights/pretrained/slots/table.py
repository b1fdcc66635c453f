"""What a slot holds. There is at most one slot for each token that was read.

A slot's value is its token. It is found by a key, which is the model's last hidden state from just before
that token, and by the terms on either side of it. All that it holds, but for its worth, comes from its own
document, so a document's slots can be dropped and leave none of its text in the others.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

KEY_SIZE = 384
BEFORE, AFTER = 24, 12
# The share of a term's closeness that is left after one more token, a line's end and a sentence's end.
_PAST_TOKEN, _PAST_LINE, PAST_SENTENCE = 0.96, 0.7, 0.3
_SENTENCE_ENDS = ".!?。！？"
_RIDGE = 2.0


class Slots(NamedTuple):
    """A table with a row for each slot, in no order."""

    keys: Tensor  # `[slots, key size]`, int8: unit vectors times `key_scale`
    values: Tensor  # `[slots]`, int32
    terms: Tensor  # `[slots, BEFORE + AFTER]`, int32: those before the value, then those after
    closeness: Tensor  # `[slots, BEFORE + AFTER]`, uint8: of each of those terms, from 0 to 255
    losses: Tensor  # `[slots, 2]`, float32: the model's own loss on the value, and its entropy there
    positions: Tensor  # `[slots]`, int64: the value's place in the stream
    worth: Tensor  # `[slots]`, float32: the write gate's logit

    @property
    def size(self) -> int:
        return len(self.values)

    def take(self, rows: Tensor | slice) -> "Slots":
        """The slots at `rows`, which are indices of any shape, a mask or a slice."""
        return Slots(*(column[rows] for column in self))

    def joined(self, other: "Slots") -> "Slots":
        return Slots(*map(torch.cat, zip(self, other, strict=True)))


@dataclass(frozen=True)
class Vocabulary:
    """What the memory knows about each token from its spelling. Each has a last row for "no token"."""

    terms: Tensor  # `[tokens + 1]`. Tokens that differ only in case or spaces, as "The" and " the", are one.
    passes: Tensor  # `[tokens + 1]`, the factor on the closeness of this token and of those beyond it
    traits: Tensor  # `[tokens + 1, 4]`, whether it starts with a digit, a capital, a letter or digit, a space

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, size: int, device: torch.device) -> Self:
        """For a model with `size` logits, which may be more than the tokenizer has tokens."""
        texts = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))])
        texts += [""] * (size + 1 - len(texts))
        first_with: dict[str, int] = {}
        terms, passes, traits = [], [], []
        for token, text in enumerate(texts):
            word = text.strip()
            terms.append(first_with.setdefault(word.casefold(), token) if word.isalnum() else token)
            ends_sentence = any(mark in text for mark in _SENTENCE_ENDS)
            passes.append(PAST_SENTENCE if ends_sentence else _PAST_LINE if "\n" in text else _PAST_TOKEN)
            traits.append([word[:1].isdigit(), word[:1].isupper(), word[:1].isalnum(), text[:1] == " "])
        new = partial(torch.tensor, device=device)
        return cls(new(terms), new(passes), new(traits, dtype=torch.float32))

    @property
    def nothing(self) -> int:
        return len(self.terms) - 1

    def before(self, text: Tensor, count: int) -> Tensor:
        """`[count, BEFORE]`, the tokens before each of the last `count` places, the nearest first.

        The last place is the end of `text`.
        """
        return F.pad(text, (BEFORE, 0), value=self.nothing).unfold(0, BEFORE, 1)[-count:].flip(1)

    def after(self, text: Tensor) -> Tensor:
        """The tokens after each token of `text`: `[time, AFTER]`, the nearest first."""
        return F.pad(text[1:], (0, AFTER), value=self.nothing).unfold(0, AFTER, 1)

    def context(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The terms of `tokens`, which are from `before` or `after`, and their closeness from 0 to 1."""
        terms = self.terms[tokens]
        # A term counts once, where it is nearest.
        repeated = (terms[:, :, None] == terms[:, None, :]).tril(-1).any(2)
        return terms, self.passes[tokens].cumprod(1) * ~repeated * (tokens != self.nothing)

    def in_names(self, before: Tensor) -> Tensor:
        """Whether each of `before` `[time, BEFORE]` is in a word with a capital, as 0 or 1."""
        _, capital, in_word, spaced = self.traits[before].unbind(2)
        named = capital.clone()
        for lag in reversed(range(BEFORE - 1)):
            goes_on = in_word[:, lag] * (1 - spaced[:, lag])
            named[:, lag] = torch.maximum(named[:, lag], named[:, lag + 1] * goes_on)
        return named


class Whitening(NamedTuple):
    """Turns hidden states into keys. Raw states all point much the same way, so their cosines say little."""

    centre: Tensor  # `[hidden]`
    matrix: Tensor  # `[hidden, key size]`

    @classmethod
    def of(cls, sample: Tensor) -> Self:
        """From the hidden states `[time, hidden]` of a sample text, which may be fewer than their width.

        With X the standardised states and C their covariance, the matrix is (C + ridge · I)^−½, followed by
        a random projection.
        """
        x, width = sample.cpu().double(), sample.shape[1]
        centre, scale = x.mean(0), 1 / x.std(0).clamp(min=1e-6)
        x = ((x - centre) * scale).nan_to_num()
        _, singular, directions = torch.linalg.svd(x / len(x) ** 0.5, full_matrices=False)
        shrink = 1 - (_RIDGE / (singular**2 + _RIDGE)).sqrt()
        noise = torch.randn(width, min(width, KEY_SIZE), generator=torch.Generator().manual_seed(0))
        projection = torch.linalg.qr(noise.double()).Q
        matrix = projection - directions.T @ (shrink[:, None] * (directions @ projection))
        return cls(*(x.float().contiguous().to(sample.device) for x in (centre, scale[:, None] * matrix)))

    def keys(self, hidden: Tensor) -> Tensor:
        """`[time, key size]` in int8, from `hidden` `[time, hidden]`."""
        unit = F.normalize((hidden.float() - self.centre) @ self.matrix, dim=1)
        return (unit * key_scale(unit)).round().clamp(-127, 127).to(torch.int8)


def key_scale(keys: Tensor) -> float:
    """The length of each of `keys`. Their numbers are then about 20, so eight bits reach six times that."""
    return 20 * keys.shape[-1] ** 0.5
