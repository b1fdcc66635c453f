"""A model's loss on each token of a document that it reads as one stream."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.evals.subject import Subject
from fastweights.pretrained.context import CachedContext


def token_losses(subject: Subject, pieces: Iterable[list[int]]) -> Iterator[Tensor]:
    """Nats for the tokens of `pieces`, some at a time. Without a start token, the first has no loss."""
    stream, unread = CachedContext(subject.model, subject.window), subject.start()

    def losses(ids: list[int]) -> Tensor:
        tokens = torch.tensor([ids])
        logits = stream.read(tokens[:, :-1], keep=len(ids) - 1)
        assert logits is not None
        return F.cross_entropy(logits[0], tokens[0, 1:].to(logits.device), reduction="none").cpu()

    for piece in pieces:
        unread += piece
        while len(unread) > stream.piece_tokens:
            yield losses(unread[: stream.piece_tokens + 1])
            del unread[: stream.piece_tokens]
    if len(unread) > 1:
        yield losses(unread)
