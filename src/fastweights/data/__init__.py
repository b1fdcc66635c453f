"""What models are trained and tested on. Nothing here is public.

documents   users' files and folders, read as text
tokenizer   the byte tokenizer, and loading any other
corpus      that text as tokens on disk, and streamed datasets
tasks       recall problems, as sentences
haystack    a problem hidden in filler tokens, and scoring a model's answers
"""
