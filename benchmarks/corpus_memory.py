"""Peak memory of `fastweights train` on 100 MB and 1 GB of text. It needs 3 GB of temporary disk.

python benchmarks/corpus_memory.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

MEGABYTE = "".join(topics.values()).encode("ascii", "ignore")[:250_000] * 4


def measure(megabytes: int, folder: Path) -> str:
    text = folder / "corpus.txt"
    with text.open("wb") as file:
        file.writelines([MEGABYTE] * megabytes)
    command = [sys.executable, "-m", "fastweights", "train", text, "--out", folder / "run", "--steps", "50"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return (
        f"{megabytes:5} MB of text: peak {usage.ru_maxrss / 1024:.0f} MB, {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    for size in (100, 1000):
        with tempfile.TemporaryDirectory() as temporary:
            print(measure(size, Path(temporary)))
