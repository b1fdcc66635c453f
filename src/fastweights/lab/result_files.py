"""The files that `eval`, `compare`, `bench` and `demo` leave in `--out`: JSON, a plot, and perhaps a page.

The latest result has the plain name, such as `needle.json`. No earlier one is lost: it is first copied to
`needle-1.json`, `needle-2.json` and so on, unless a file with the same content is there already.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path

from matplotlib.figure import Figure

from fastweights.common.files import alone_in, publishing
from fastweights.common.terminal import escaped
from fastweights.lab.plots import Json, save_figure

Z_95 = 1.959964  # Every interval in a result is at 95%, which is this many standard errors to each side.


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


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("fastweights", "torch", "transformers")}


def write_results(out: Path, task: str, content: Json, figure: Figure, page: str | None = None) -> None:
    """`write_result_files`, with the fields that every evaluation has."""
    import torch

    shared = {"format_version": 1, "task": task, "threads": torch.get_num_threads(), "versions": versions()}
    write_result_files(out, task, shared | content, figure, page)


def write_result_files(out: Path, name: str, results: Json, figure: Figure, page: str | None = None) -> None:
    """Writes `NAME.json`, `NAME.png` and any `NAME.html` in `out`, and prints their paths."""
    files = [out / f"{name}.{suffix}" for suffix in ("json", "png", "html")[: 2 if page is None else 3]]
    content = (json.dumps(results, indent=1) + "\n").encode()
    with alone_in(out):
        kept = {}
        others = chain([content], map(Path.read_bytes, out.glob(f"{name}-*.json")))
        if files[0].is_file() and files[0].read_bytes() not in others:
            stem = next(f"{name}-{number}" for number in count(1) if not any(out.glob(f"{name}-{number}.*")))
            kept = {file: file.with_stem(stem) for file in files if file.exists()}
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
    print("Results:", ", ".join(map(escaped, files)))
    if kept:
        print(f"The result before this one is kept as {escaped(kept[files[0]])}")
