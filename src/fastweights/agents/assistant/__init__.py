"""Answering from an agent's memory, with any language model.

`assistant` joins a tenant to a model, which is `local` or `served`. For each turn, `recalling` finds the
hits, `answering` makes the prompt, and `replies` takes the answer from the output. Only `local` needs torch.
"""

from fastweights.agents.assistant.assistant import Assistant
from fastweights.agents.assistant.replies import Answer, Source

__all__ = ["Answer", "Assistant", "Source"]
