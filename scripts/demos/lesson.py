"""What the demos share: two options and a figure."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure


def options(description: str | None, picture: str) -> tuple[torch.device, Path]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is the CPU: the data is small"
    )
    parser.add_argument("--out", type=Path, default=Path(picture), help="the picture (default: %(default)s)")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "error: torch sees no GPU\n")
    return torch.device("cuda" if given.device == "cuda" else "cpu"), given.out


def panels(count: int) -> tuple[Figure, list]:
    figure = Figure(figsize=(4.8 * count, 4), dpi=100, layout="constrained")
    return figure, list(figure.subplots(1, count))
