"""The command line: options, exit codes and one-line errors. It loads nothing heavy, so --help is quick."""

import argparse
import contextlib
import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._text import printable
from .output import say

TRAIN_EXAMPLES = """\
examples:
  torch-logcost train                                  # the built-in breast cancer data
  torch-logcost train loans.csv --target default --holdout 0.2 --out loans.safetensors
"""
PREDICT_EXAMPLES = """\
  torch-logcost predict loans.safetensors new.csv --keep id --out scores.csv
"""
EXIT_CODES = "\nexit codes: 0 done, 1 bad input, 2 bad options, 3 the fit did not converge"
FORMATS = "CSV or other delimited text (gzipped too), .xlsx, Parquet, .npz or svmlight; - is standard input"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}; see {self.prog} --help\n")


def _fraction(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number between 0 and 1")


def _penalty(text: str) -> float | str:
    try:
        return "cv" if text.lower() == "cv" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number or cv") from None


def _separator(text: str) -> str:
    separator = SEPARATOR_NAMES.get(text.lower(), text)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character, tab or space")
    return separator


def _add_text_options(add: Callable[..., object]) -> None:
    add(
        "--separator", type=_separator, metavar="CHAR", help="between cells: a character, tab or space (default: guess)"
    )
    add("--header", choices=["yes", "no"], help="whether the first row names the columns (default: guess)")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or , (default: guess)")
    add("--missing", metavar="A,B", help="the cells that mean missing, in place of NA and its like")


def _parser(default_solver: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torch-logcost",
        description="Logistic regression, to the true optimum.",
        epilog=TRAIN_EXAMPLES + PREDICT_EXAMPLES + EXIT_CODES,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("train", help="fit a model to a file", epilog=TRAIN_EXAMPLES + EXIT_CODES).add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help=FORMATS)
    add("--target", metavar="COL", help="the label column (default: the last)")
    add("--features", metavar="A,B", help="use only these columns")
    add("--drop", metavar="A,B", help="leave these columns out")
    add("--categorical", metavar="A,B", help="treat these columns as categories")
    add("--weight", metavar="COL", help="how many times each row counts")
    add("--trials", metavar="COL", help="the target counts successes out of this column")
    add("--offset", metavar="COL", help="a fixed term in each row's logit; predict needs it too")
    add("--robust", action="store_true", help="give sandwich errors even if the weights are whole numbers")
    add("--cluster", metavar="COL", help="give standard errors clustered on this column")
    add("--positive", metavar="CLASS", help="the positive class, against all others (default: the later of two)")
    _add_text_options(add)
    add("--l1", type=_penalty, default=0.0, metavar="X", help="add X * sum |w| to J, the lasso; cv chooses X")
    add("--l2", type=_penalty, default=0.0, metavar="X", help="add (X / 2) * sum w^2 to J; cv chooses X")
    add("--standardize", action="store_true", help="penalise the weights of standardised columns")
    add("--folds", type=int, metavar="N", help="the folds for cv (default: 5)")
    add("--firth", action="store_true", help="Firth's bias-reduced estimate, which is finite under separation")
    add("--no-bias", action="store_true", help="fit no intercept")
    add(
        "--solver",
        choices=["auto", "gd"],
        help=f"default: {default_solver}" + ", or auto with --l1 or --firth" * (default_solver != "auto"),
    )
    add("--lr", type=float, metavar="X", help="textbook gradient descent with this fixed rate")
    add("--max-iter", type=int, metavar="N", help="the most steps to take")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="default: auto, a GPU for large data if one works",
    )
    add("--holdout", type=_fraction, metavar="FRACTION", help="score on this share of rows, left out of the fit")
    add("--out", type=Path, metavar="MODEL", help="save the model here")
    add("--plot", type=Path, metavar="PNG", help="draw the descent, calibration, boundary, lasso path and cv curve")
    add("--json", action="store_true", help="print one JSON object")
    add = commands.add_parser(
        "predict", help="apply a saved model", epilog="example:\n" + PREDICT_EXAMPLES
    ).add_argument
    add("model", type=Path, metavar="MODEL", help="a file from train --out")
    add("file", type=Path, metavar="FILE", help=FORMATS)
    add("--keep", metavar="A,B", help="copy these columns to the output")
    _add_text_options(add)
    add("--out", type=Path, metavar="CSV", help="write here (default: standard output)")
    return parser


def _check_outputs(options: argparse.Namespace) -> None:
    """Before any work, so that none is wasted and no input is lost."""
    taken = [path for name in ("file", "model") if (path := getattr(options, name, None)) and str(path) != "-"]
    for name in ("out", "plot"):
        if (path := getattr(options, name, None)) is None:
            continue
        for other in taken:
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"--{name} {path} would overwrite {other}, which this command also uses")
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"--{name} {path} must name a file in a folder that exists")
        if name == "plot" and path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot {path} must end in .png, .svg or .pdf")
        taken.append(path)


def main(arguments: Sequence[str] | None = None, default_solver: str = "auto") -> int:
    options = _parser(default_solver).parse_args(arguments)
    try:
        _check_outputs(options)
        if options.command == "train":
            options.solver = options.solver or ("auto" if options.l1 or options.firth else default_solver)
            from .train import train

            return train(options)
        from .predict import predict

        return predict(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
    except KeyboardInterrupt:
        return 130
    except MemoryError as error:
        say(f"error: not enough memory: {error}")
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except ValueError as error:
        say(f"error: {error}")
    return 1


def run(arguments: Sequence[str] | None = None, default_solver: str = "auto") -> NoReturn:
    """`main` as a whole process, whose settings are ours to choose."""
    gc.disable()  # the process is too short-lived to gain from collecting cycles
    sys.setswitchinterval(2e-4)  # the reading thread must not wait behind the imports
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own pool keeps what was freed
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and we hardly use it
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = main(arguments, default_solver)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)  # every file is closed, and taking torch and numba apart would take a tenth of a second
