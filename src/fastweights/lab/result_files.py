"""The files that `eval`, `bench` and `demo` leave in their `--out` folder: JSON, a plot, and perhaps a page.

The latest result has the plain name, such as `needle.json`. No earlier one is lost: it is first copied to
`needle-1.json`, `needle-2.json` and so on, unless a file with the same content is there already.
"""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fastweights.common.files import alone_in, publishing
from fastweights.common.terminal import escaped


@contextmanager
def result_folder(out: Path) -> Iterator[None]:
    """Creates `out` before the block's work, so that a bad path is reported at once.

    If the block fails, the folders that this created are removed again.
    """
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()
        raise


def write_result_files(
    out: Path, name: str, results: dict[str, Any], figure: Figure, page: str | None = None
) -> None:
    """Writes `NAME.json`, `NAME.png` and any `NAME.html` in `out`, and prints their paths."""
    suffixes = [".json", ".png"] if page is None else [".json", ".png", ".html"]
    content = (json.dumps(results, indent=1) + "\n").encode()
    with alone_in(out):
        number = _number_to_keep_under(out, name, content)
        kept = {
            out / f"{name}{suffix}": out / f"{name}-{number}{suffix}"
            for suffix in suffixes
            if number and (out / f"{name}{suffix}").exists()
        }
        # Files are published in the order of their names, so the copies are safe before any is replaced.
        with publishing(out) as draft:
            for file, copy in kept.items():
                shutil.copyfile(file, draft / copy.name)
            (draft / f"{name}.json").write_bytes(content)
            save_figure(figure, draft / f"{name}.png")
            if page is not None:
                (draft / f"{name}.html").write_text(page, "utf-8")
        for file, copy in kept.items():
            with suppress(OSError):  # Some file systems have one mode for all.
                shutil.copymode(file, copy)
    print("Results:", ", ".join(escaped(out / f"{name}{suffix}") for suffix in suffixes))
    if kept:
        print(f"The result before this one is kept as {escaped(out / f'{name}-{number}.json')}")


def save_figure(figure: Figure, file: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A model's name may be in any script.
        figure.savefig(file, dpi=130)


def _number_to_keep_under(out: Path, name: str, new_content: bytes) -> int | None:
    """The first free number for a copy of the latest result, or None if replacing it would lose nothing."""
    if not (latest := out / f"{name}.json").is_file():
        return None
    content = latest.read_bytes()
    if content == new_content or any(file.read_bytes() == content for file in out.glob(f"{name}-*.json")):
        return None
    return next(number for number in count(1) if not any(out.glob(f"{name}-{number}.*")))
