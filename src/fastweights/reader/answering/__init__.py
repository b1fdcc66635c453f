"""Answering from what a folder has read, by the search and the prompts of `fastweights.agents.assistant`.

docs/ask.md describes it, and each module imports only those below it.

answerer    a question or a chat's turn, from start to end
index       the folder's texts, and what the user has said, as tenants to recall from
chats       a named chat's file
turns       what kind of turn it is, which decides the answer when nothing is recalled
derived     saving the index and the chats beside the folder's writer
"""

from fastweights.agents.assistant import Answer, Source

__all__ = ["Answer", "Source"]
