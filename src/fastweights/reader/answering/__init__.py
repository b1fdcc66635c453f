"""Answering from what a folder has read. This is memory as context: passages are recalled into the window.

docs/ask.md describes it, and each module imports only those below it.

answerer    a question or a chat's turn, from start to end
replies     the answer's text
prompts     the best sentences of the evidence, the question, and as much of the chat as fits, as token ids
evidence    the passages that bear on a question, from the folder's texts and from what the user has said
chats       a named chat's file
turns       what kind of turn it is, and what a follow-up is about
passages    cutting a text into passages and sentences
derived     saving the index and the chats beside the folder's writer
"""
