from .answering.answerer import Answer as Answer
from .answering.answerer import Source as Source
from .changes import RejectedRead as RejectedRead
from .learning import Reading as Reading
from .log import LogEntry as LogEntry
from .reader import Reader as Reader
