"""Tests the package on a real GPU and then times it there, in parts of under eight minutes. Saves each part's output.

It needs only what the package needs. The part "suite" also needs the test extra, and is left out without pytest.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
LIMIT = 470  # seconds
BENCHMARK = ["scripts/benchmark.py", "--device", "cuda"]
TESTS = {
    "checks": ["tests/gpu/on_card.py"],
    "suite": ["-m", "pytest", "-q", "-k", "cuda", "tests/costs", "tests/gpu", "tests/training"],
}
PARTS = TESTS | {
    "targets": [*BENCHMARK, "card"],
    "costs": [*BENCHMARK, "cost", "focal"],
    "heads": [*BENCHMARK, "labels"],
}


def passes(part: str, folder: Path) -> bool:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with (log := folder / f"{part}.txt").open("w") as stream:
        try:
            command, environment = [sys.executable, "-u", *PARTS[part]], os.environ | {"PYTHONPATH": paths}
            code = subprocess.call(command, cwd=ROOT, env=environment, stdout=stream, stderr=stream, timeout=LIMIT)
        except subprocess.TimeoutExpired:
            code = print(f"\nStopped after {LIMIT} s.", file=stream) or 1
    print(log.read_text(), f"{part}: {'FAILED' if code else 'done'}; saved {log}", sep="\n", flush=True)
    return not code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="the folder (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.exit(1, "error: torch sees no GPU\n")
    options.out.mkdir(parents=True, exist_ok=True)
    parts = options.parts or [part for part in PARTS if part != "suite" or importlib.util.find_spec("pytest")]
    for group in ([part for part in parts if part in TESTS], [part for part in parts if part not in TESTS]):
        if not all([passes(part, options.out) for part in group]):  # noqa: C419  (each of a group runs)
            sys.exit(1)


if __name__ == "__main__":
    main()
