"""What models are trained and tested on.

tokenizer   the byte tokenizer, and loading any other
corpus      users' text as tokens on disk, and streamed datasets
tasks       recall problems, as sentences
probes      synthetic tasks of tokens, such as MQAR
haystack    a problem hidden in filler tokens, and scoring a model's answers
"""
