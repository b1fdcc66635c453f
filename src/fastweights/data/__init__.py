"""What models are trained and tested on. Only `read_document` and the parts of a recall task are public.

documents   users' files and folders, read as text
conversion  HTML, PDF and Word files as Markdown
tokenizer   the byte tokenizer, and loading any other
corpus      that text as tokens on disk, and streamed datasets
tasks       recall problems, as sentences
probes      synthetic tasks of tokens, such as MQAR
haystack    a problem hidden in filler tokens, and scoring a model's answers
"""

from fastweights.data.documents import read_document
from fastweights.data.tasks import Fact, Problem, Task

__all__ = ["Fact", "Problem", "Task", "read_document"]
