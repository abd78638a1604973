"""Minimises J by gradient descent: `torch-logcost train`, with "gd" as the default solver."""

import sys

from torch_logcost.cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]], default_solver="gd")
