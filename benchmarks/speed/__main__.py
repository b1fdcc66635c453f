"""Times every feature beside a rival, and prints our time over the rival's, worst first.

    python benchmarks/speed DATA
    python benchmarks/speed --only "scan|layer" --seed 1 --avx2
    python benchmarks/speed --only decod --repeats 1 --cpu-time

DATA holds `gutenberg/`. Without it, the text is Python's own help.
A run resumes: it keeps each row that was timed with the same options and the same code.
"""

import argparse
import os
import re
import sys
from pathlib import Path

# Each library reads its variable once, as it loads. ONNX Runtime has none.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA")
    parser.add_argument("--only", type=pattern, default="", metavar="PATTERN", help="sought in rows' names")
    parser.add_argument("--targets", action="store_true", help="only the rows that have a target")
    parser.add_argument("--seed", type=int, default=0, help="any but 0 changes the sizes")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"), metavar="DIR")
    parser.add_argument("--avx2", action="store_true", help="hold our kernels and the rivals to AVX2")
    parser.add_argument("--repeats", type=int, help="in place of each row's own number")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")

    os.environ.update(AVX2 if options.avx2 else {}, FASTWEIGHTS_CPU_KERNELS="always")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs each start and stop.
    sys.path[0] = str(Path(__file__).absolute().parents[1])
    from speed.runner import run

    return run(options)


if __name__ == "__main__":
    sys.exit(main())
