from .answering import Answer as Answer
from .answering import Source as Source
from .drafts import RejectedRead as RejectedRead
from .learning import Reading as Reading
from .log import LogEntry as LogEntry
from .reader import Reader as Reader
