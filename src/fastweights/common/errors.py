"""The errors that the command line reports in one line, without a traceback."""


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class FailedRun(InputError):
    """A training run that would fail alike if it were resumed."""


class Unavailable(OSError):
    """A file that is busy, full or failing, so the same call may work later. The message has the remedy."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return str(error).strip().partition("\n")[0].rstrip(".: ")
