"""What users give to every part of the library: their files, and their own recall tasks.

documents   files and folders, read as text
conversion  HTML, PDF and Word files as Markdown
passages    that text, cut where a person would cut it
tables      the tables in it, as rows
problems    the parts of a recall task
"""

from fastweights.data.documents import read_document
from fastweights.data.problems import Fact, Problem, Task

__all__ = ["Fact", "Problem", "Task", "read_document"]
