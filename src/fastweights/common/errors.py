"""The errors that the command line reports in one line, without a traceback."""

from importlib.util import find_spec


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class FailedRun(InputError):
    """A training run that would fail alike if it were resumed."""


class Unavailable(OSError):
    """A file that is busy, full or failing, so the same call may work later. The message has the remedy."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return str(error).strip().partition("\n")[0].rstrip(".: ")


def is_small_install() -> bool:
    """Whether this is the package fastweights-memory, which has only the parts that need no torch."""
    return find_spec("fastweights.lab") is None


def missing_package(feature: str, package: str, extra: str) -> InputError:
    """The error for a `feature` whose `package` is not in the default install, but in this `extra`."""
    project = "fastweights-memory" if is_small_install() else "fastweights"
    return InputError(f"{feature} needs the package {package}; run pip install '{project}[{extra}]'")


def require(feature: str, *packages: str, extra: str) -> None:
    """Raises `missing_package` unless all of `packages` are installed. None is imported."""
    for package in packages:
        # A folder such as ./wandb passes for a package too, but has no origin.
        if not getattr(find_spec(package), "origin", None):
            raise missing_package(feature, package, extra)
