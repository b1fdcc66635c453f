"""The error that the command line reports in one line, without a traceback."""


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class FailedRun(InputError):
    """A training run that would fail alike if it were resumed."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return str(error).strip().partition("\n")[0].rstrip(".: ")
