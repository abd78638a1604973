"""One small table with a known fit, for the tests of files, frames and the command."""

from pathlib import Path

import numpy as np
import pytest
from reference import labels, newton

random = np.random.default_rng(0)
AGE, INCOME = random.integers(18, 70, 300), random.uniform(500, 5000, 300).round(2)
CITY = random.choice(["Oslo", "Bern", "Kyiv"], 300)
X = np.column_stack([AGE, INCOME, CITY == "Kyiv", CITY == "Oslo"])
Y = labels(X @ [0.05, -0.0005, 1, -1] - 1, random)
W, B, COST = newton(X, Y)
HEADER = "age,income,city,bought\n"
BODY = "".join(f"{a},{i},{c},{'yes' if y else 'no'}\n" for a, i, c, y in zip(AGE, INCOME, CITY, Y, strict=True))
CLEAN = HEADER + BODY
LINES = CLEAN.splitlines(keepends=True)


def write(text, name="table.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def with_column(name, cells):
    return "".join(f"{cell},{line}" for cell, line in zip([name, *cells], LINES, strict=True))


def assert_clean_fit(found):
    assert [*found["coefficients"].values(), found["intercept"]] == pytest.approx([*W, B], rel=1e-7)
    assert (found["rows"], found["status"]) == (300, "converged")


def predictions(shown):
    header, *lines = shown.splitlines()
    assert header == "probability,prediction"
    return [float(line.split(",")[0] or "nan") for line in lines], [line.split(",")[1] for line in lines]
