"""Progress bars. They go to standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def progress_bars(transient: bool = False, hidden: bool = False) -> Progress:
    """A display for bars. A `transient` one leaves nothing behind, so that an error stands alone."""
    console = Console(stderr=True, quiet=hidden, markup=False, emoji=False)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        transient=transient,
        disable=transient and not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
    )
