"""Answering from an agent's memory, with any language model.

Each module imports only those below it. Only `local` needs torch.

assistant   `Assistant`: a tenant and a model, joined
answering   sharing a model's context among passages, the question and the chat
local       a Hugging Face model
served      a model behind OpenAI's API
endpoint    the requests to such a server, and the parts of its replies
replies     `Answer`, what any model must do, and the part of its output that is the answer
options     a caller's options and messages, checked
recalling   the hits for a chat's last turn, and those as quotations
"""

from fastweights.agents.assistant.assistant import Assistant
from fastweights.agents.assistant.replies import Answer, Source

__all__ = ["Answer", "Assistant", "Source"]
