"""Answering from what a folder has read, by the search and the prompts of `fastweights.agents.assistant`.

answerer    a question or a chat's turn, from start to end
index       the folder's texts, and what the user has said, as tenants to recall from
chats       a named chat's file
turns       what kind of turn it is, which decides the answer when nothing is recalled
"""
