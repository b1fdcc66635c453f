"""The slot memory: a fixed number of slots, written in the forward pass, whose tokens join the prediction.

It is a neural cache (Grave et al., 2017) that is searched as in kNN-LM (Khandelwal et al., 2020),
and written and erased by surprise, as in Titans. It is in neither of our two papers. To predict a token:

    candidates = the slots that match best                     search.py
    shares     = Mixer(the evidence for each)
    p(token)   = share_model · p_model(token) + Σ share_slot · [the slot's value is the token]

After a chunk, each of its tokens is offered a slot (table.py), and the slots of highest priority stay:

    worth    = Gate(the token's surprise, with and without the memory, and its neighbours')
    priority = worth − ½ log(1 + age / capacity)               age is in tokens

Surprise alone would drop numbers, as a digit's loss is ordinary. Neither network sees a token's identity or a
hidden state, so the same weights serve every base model. They were fitted once, by benchmarks/fit_slots.py. A
folder replays bit for bit only with the weights that wrote it, so the shipped file is part of the folder's
format: new weights need a new file and a new version.
"""

from collections.abc import Callable
from importlib.resources import files
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastweights.common.checks import Within
from fastweights.pretrained.loading import encode, start_token
from fastweights.pretrained.slots.search import Queries, Search, rarity
from fastweights.pretrained.slots.table import AFTER, BEFORE, Slots, Vocabulary, Whitening

# Prose on several subjects. Keys are whitened on it, so it is part of a folder's format. It is also a
# reader's default probe, as no memory should make it less likely.
PLAIN_PROSE = """\
Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. The gas is trapped by \
gluten, a stretchy network of proteins that forms when dough is kneaded. A cool kitchen slows the process, \
which many bakers prefer, since a longer rise gives the loaf more flavor.

The city council voted on Tuesday to repair the old railway bridge rather than replace it. Officials said \
the work would take about eighteen months, and that one lane would stay open to traffic. Several residents \
asked how the project would be paid for.

To find a name in a sorted list, look at the middle entry first. If the name comes before it, throw away \
the second half and repeat. Each step cuts the list in two, so even a million entries need only twenty \
comparisons.

"Did you remember to lock the door?" she asked.
"I think so," he said, "but I can go back and check if it would make you feel better."

Most of the water on Earth is in the oceans. Heat from the sun turns some of it into vapor, which cools as \
it rises and falls again as rain or snow."""

Capacity = Annotated[int, Within(1, 1 << 22)]  # the number of slots in a table
DEFAULT_CAPACITY = 65_536
WEIGHTS = "networks.safetensors"
_AGEING = 0.5
_CALIBRATION_WINDOWS = 4
_LONGEST_CHUNK = 256


def chunk_size(window: int) -> int:
    """The tokens that are written together, by default."""
    return min(_LONGEST_CHUNK, window // 2)


def calibrated(
    hidden: Callable[[Tensor], Tensor], tokenizer: PreTrainedTokenizerBase, window: int
) -> Whitening:
    """For a model whose last `hidden` states are `[time, width]`, given ids `[time]` that fit its `window`.

    It is from a fixed text and not from the user's, which could then never be forgotten.
    """
    start, ids = torch.tensor([start_token(tokenizer)]), torch.tensor(encode(tokenizer, PLAIN_PROSE))
    pieces = ids.split(window - 1)[:_CALIBRATION_WINDOWS]
    return Whitening.of(torch.cat([hidden(torch.cat([start, piece]))[-len(piece) :] for piece in pieces]))


class Mixer(nn.Module):
    """Shares the next token's probability between the candidate slots and the model."""

    def __init__(self, features: int = 49, compared: int = 23, width: int = 48) -> None:
        super().__init__()
        self.compared = compared
        self.each = nn.Linear(features + compared, width)
        self.own, self.rivals = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.slot = nn.Linear(width, 1)
        self.model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, evidence: Tensor) -> Tensor:
        """Log shares `[time, candidates + 1]`, the model's last, from `Search.evidence`."""
        # The first features measure a match, and it matters how far each is below the best candidate's.
        matches = evidence[..., : self.compared]
        each = F.relu(self.each(torch.cat([evidence, matches - matches.amax(1, keepdim=True)], 2)))
        field = each.amax(1)
        slots = self.slot(F.relu(self.own(each) + self.rivals(field)[:, None]))[..., 0]
        return torch.cat([slots, self.model(field)], 1).log_softmax(1)


class Gate(nn.Module):
    """Judges what each token of a chunk is worth keeping, from its surprise and that of its neighbours."""

    def __init__(self, features: int = 10, width: int = 16) -> None:
        super().__init__()
        self.near = nn.Conv1d(features, width, 7, padding="same")
        self.far = nn.Conv1d(width, width, 5, padding="same", dilation=4)
        self.worth = nn.Conv1d(2 * width, 1, 1)

    def forward(self, signals: Tensor) -> Tensor:
        """Logits `[..., time]` of being needed later, from `signals` `[..., time, features]`."""
        near = F.relu(self.near(signals.mT))
        return self.worth(torch.cat([near, F.relu(self.far(near))], -2))[..., 0, :]


class SlotNetworks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mixer, self.gate = Mixer(), Gate()

    @classmethod
    def shipped(cls) -> Self:
        with torch.device("meta"):  # Initial weights would draw on the caller's random numbers.
            networks = cls()
        networks.load_state_dict(load((files(__package__) / WEIGHTS).read_bytes()), assign=True)
        return networks.requires_grad_(False)


class SlotMemory:
    """Reads and writes tables of at most `capacity` slots. It changes no table that it is given."""

    def __init__(self, vocabulary: Vocabulary, capacity: int) -> None:
        self.vocabulary, self.capacity = vocabulary, capacity
        self.networks = SlotNetworks.shipped().to(vocabulary.terms.device)

    def mixed(self, slots: Slots, queries: Queries) -> Tensor:
        """The log probabilities `[time, vocabulary]` with the memory. Autograd takes the shares as fixed."""
        own_share, values, raised = self._shared_out(slots, queries)
        return (queries.log_probs + own_share).scatter_(1, values, raised)

    def losses(self, slots: Slots, queries: Queries, tokens: Tensor) -> Tensor:
        """The losses `[time]` of `tokens` under `mixed`, without a pass over the vocabulary."""
        own_share, values, raised = self._shared_out(slots, queries)
        is_held, first = (values == tokens[:, None]).max(1, keepdim=True)
        alone = queries.log_probs.gather(1, tokens[:, None]) + own_share
        return -raised.gather(1, first).where(is_held, alone)[:, 0]

    def _shared_out(self, slots: Slots, queries: Queries) -> tuple[Tensor, Tensor, Tensor]:
        """The model's log share `[time, 1]`; the candidates' tokens, and their mixed log probabilities."""
        with torch.no_grad():
            search = Search(slots, queries, self.vocabulary)
            chosen = search.candidates()
            shares, values = self.networks.mixer(search.evidence(chosen)), slots.values[chosen].long()
        # Only the candidates' tokens gain. Several slots may hold the same one.
        same = values[:, :, None] == values[:, None, :]
        gains = shares[:, None, :-1].where(same, -torch.inf).logsumexp(2)
        raised = torch.logaddexp(queries.log_probs.gather(1, values) + shares[:, -1:], gains)
        if raised.requires_grad:  # Each of those slots would pass the token's gradient on.
            raised = raised.detach().where(same.tril(-1).any(2), raised)
        return shares[:, -1:], values, raised

    def written(
        self,
        slots: Slots | None,
        offered: Slots,
        losses: Tensor,
        text: Tensor,
        now: int,
        staying: Tensor | None = None,
    ) -> Slots:
        """The table after a chunk.

        Args:
            offered: the chunk's `new_slots`.
            losses: `[time]`, of the chunk's tokens with the memory.
            text: the latest tokens, which end with the chunk at position `now`.
            staying: if given, the slots at these positions stay, whatever their priority, and no others.
        """
        worth = self.networks.gate(gate_signals(offered, losses, slots, self.vocabulary))
        offered = offered._replace(worth=worth)
        table = (slots or offered.take(slice(0))).joined(offered)  # A copy, which may be changed.
        # The last slots of the chunk before could not know the terms after them until now.
        known = text[-(offered.size + AFTER) :]
        places = table.positions - (now - len(known))
        recent = (places >= 0).nonzero()[:, 0]
        following = self.vocabulary.after(known)[places[recent]]
        terms, closeness = self.vocabulary.context(following)
        table.terms[recent, BEFORE:], table.closeness[recent, BEFORE:] = terms.int(), _as_bytes(closeness)
        if staying is not None:
            return table.take(torch.isin(table.positions, staying.to(text.device)))
        return self._evicted(table, now)

    def _evicted(self, table: Slots, now: int) -> Slots:
        """`table` less the slots of lowest priority that it has no room for. It is changed in place."""
        if (excess := table.size - self.capacity) <= 0:
            return table
        leaving = torch.zeros_like(table.worth, dtype=torch.bool)
        leaving[priority(table, now, self.capacity).topk(excess, largest=False).indices] = True
        # Moving the few rows beyond the capacity into the gaps is much quicker than closing the gaps up.
        gaps = leaving[: self.capacity].nonzero()[:, 0]
        moving = self.capacity + (~leaving[self.capacity :]).nonzero()[:, 0]
        for column in table:
            column[gaps] = column[moving]
        return table.take(slice(self.capacity))


def new_slots(keys: Tensor, losses: Tensor, text: Tensor, now: int, vocabulary: Vocabulary) -> Slots:
    """Slots of no worth, with these `keys` and `losses`, for the tokens that end `text` at position `now`."""
    count = len(keys)
    values = text[-count:]
    sides = map(vocabulary.context, (vocabulary.before(text[:-1], count), vocabulary.after(values)))
    terms, closeness = (torch.cat(parts, 1) for parts in zip(*sides, strict=True))
    positions = torch.arange(now - count, now, device=text.device)
    worth = losses.new_zeros(count)
    return Slots(keys, values.int(), terms.int(), _as_bytes(closeness), losses, positions, worth)


def gate_signals(offered: Slots, losses: Tensor, slots: Slots | None, vocabulary: Vocabulary) -> Tensor:
    """What the gate sees of each token, `[time, features]`. `losses` are those with the memory of `slots`."""
    values = offered.values
    rarities = rarity(slots.terms if slots else offered.terms[:0], vocabulary)[vocabulary.terms[values]]
    spelling = vocabulary.traits[values], vocabulary.passes[values]
    # The ones tell a token from the padding beyond the chunk's ends.
    ones = torch.ones_like(losses)
    return torch.column_stack([losses / 5, offered.losses / 5, 2 * rarities, *spelling, ones])


def priority(slots: Slots, now: int, capacity: int) -> Tensor:
    """`[slots]`. It falls ever more slowly with age, so a fact outlasts a great deal of ordinary text."""
    return slots.worth - _AGEING * ((now - slots.positions) / capacity).log1p()


def _as_bytes(closeness: Tensor) -> Tensor:
    return (255 * closeness).round().byte()
