"""Data frames through `fit`, prediction and the model file."""

import pickle
import re
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from reference import assert_near, coefficients, ends_as, run_python
from sales import AGE, CITY, CLEAN, COST, INCOME, B, W, X, Y, predictions, write
from scipy.special import expit
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import roc_auc_score

from torch_logcost import fit, fit_path, load_model, save_model

FRAME = pd.DataFrame({"age": AGE, "income": INCOME, "city": CITY})
BOUGHT = pd.Series(np.where(Y, "yes", "no"), name="bought")
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "Arrow": pa.table}
CODES = np.unique(CITY, return_inverse=True)[1]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("city", [CITY, pd.Categorical(CITY, ["Oslo", "Rome", "Kyiv", "Bern"])])
def test_each_library_fits_and_predicts_by_name(library, city):
    frame = LIBRARIES[library](FRAME.assign(city=city, bought=BOUGHT))
    result = fit(LIBRARIES[library](FRAME.assign(city=city)), frame["bought"])
    assert coefficients(result) == pytest.approx([*W, B], rel=1e-7)
    assert (result.unit.feature_names, result.unit.positive_class) == (
        ["age", "income", "city=Kyiv", "city=Oslo"],
        "yes",
    )
    assert_near(result.unit.cost(frame, frame["bought"]), COST, 1e-12)
    for other in LIBRARIES.values():
        assert_near(pickle.loads(pickle.dumps(result.unit))(other(FRAME.iloc[:2, ::-1])), (X @ W + B)[:2], 1e-7)


def test_integer_categories_booleans_and_nullable_numbers():
    expected = pytest.approx([*W, B], rel=1e-7)
    assert coefficients(fit(FRAME.assign(city=pd.Categorical(5 * CODES)).convert_dtypes(), Y)) == expected
    flags = FRAME.drop(columns="city").assign(kyiv=CITY == "Kyiv", oslo=CITY == "Oslo")
    result = fit_path(flags, Y, [1, 0])[1]
    assert coefficients(result) == expected and result.unit.feature_names[2:] == ["kyiv=true", "oslo=true"]
    assert_near(result.unit(flags.astype(float)), X @ W + B, 1e-7)
    assert coefficients(fit(FRAME.assign(city=[0 if city == "Bern" else city for city in CITY]), Y)) == expected


def test_plain_numbers_keep_their_dtype_and_match_by_name():
    frame = pd.DataFrame(X.astype("f4"))
    unit = fit(frame, Y).unit
    assert unit.weight.dtype == torch.float32
    assert_near(unit(frame[[3, 1, 2, 0]]), unit(X), 1e-5)


@pytest.mark.parametrize(
    "y",
    [BOUGHT.tolist(), BOUGHT.to_numpy(), BOUGHT.astype("category"), BOUGHT.to_frame(), pl.Series(Y),
     pd.Series(Y), 1 + Y, pd.Series(2 * Y - 1), torch.tensor(4 * Y + 2), np.where(Y, "+", "-"), np.where(Y, "10", "9")],
)  # fmt: skip
def test_any_two_labels(y):
    assert coefficients(fit(X, y)) == pytest.approx([*W, B], rel=1e-7)


def changed(frame, row, column, value):
    frame = frame.copy()
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "y", "words"),
    [
        (changed(FRAME, 7, "income", np.nan), Y, "'income' has a missing value in row 7;"),
        (changed(FRAME[["income"]], 7, "income", np.nan)[::-1], Y, r"'income'.*row 292 \(index 7\)"),
        (pl.from_pandas(changed(FRAME, 9, "city", None)), Y, "'city' has a missing value in row 9"),
        (changed(FRAME, 3, "income", np.inf), Y, "'income' holds inf in row 3"),
        (changed(FRAME, 3, "city", "OSLO"), Y, "'Oslo' and 'OSLO'|'OSLO' and 'Oslo'"),
        (FRAME, BOUGHT.where(BOUGHT.index != 4), "y has a missing value in row 4"),
        (FRAME, CITY, "y has 3 values"),
        (FRAME, ["no"] * 300, "only one class, 'no'"),
        (FRAME.sort_values("age"), BOUGHT, "indexes of X and y differ"),
        (FRAME[["age", "age"]], Y, "more than one column is named 'age'"),
    ],
)
def test_errors_name_the_column_and_row(frame, y, words):
    with pytest.raises(ValueError, match=words):
        fit(frame, y)


def test_a_new_frame_must_have_the_columns_and_levels():
    unit = fit(FRAME, BOUGHT).unit
    for frame, words in (
        (FRAME.drop(columns="income"), "no column 'income'"),
        (changed(FRAME, 5, "city", "Rome"), "'city' has the unseen level 'Rome', first in row 5"),
        (changed(FRAME, 6, "age", np.nan), "'age' has a missing value, first in row 6"),
    ):
        with pytest.raises(ValueError, match=words):
            unit.predict_proba(frame)
    with pytest.raises(ValueError, match="sample_weight differ"):
        fit(FRAME, Y, sample_weight=FRAME.age.sort_values())


def test_text_and_dates_are_left_out_with_a_warning():
    frame = FRAME.assign(name=[f"n{i}" for i in range(300)], day=pd.Timestamp("2024-01-05"))
    with pytest.warns(UserWarning, match="'name' looks like an identifier.*'day' holds dates"):
        result = fit(frame, Y)
    assert coefficients(result) == pytest.approx([*W, B], rel=1e-7) and list(result.unused_columns) == ["name", "day"]


def test_a_sparse_frame_stays_sparse():
    codes, y = np.arange(20_000) % 1000, np.arange(20_000) % 7 < 3
    frame = pd.get_dummies(codes, sparse=True).assign(x=np.cos(codes), kind=pd.Categorical(codes % 3))
    fit(frame[:50], y[:50], l2=1)
    tracemalloc.start()
    result = fit(frame, y, l2=0.01)
    logits, peak = result.unit(frame), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    matrix = scipy.sparse.hstack(
        [scipy.sparse.eye_array(1000, format="csr")[codes], np.c_[np.cos(codes), np.eye(3)[codes % 3, 1:]]]
    )
    assert peak < 40e6  # dense, it is 160 MB
    assert_near(logits, fit(matrix, y, l2=0.01).unit(matrix), 1e-6)


def test_probabilities_go_straight_into_other_libraries():
    unit = fit(FRAME, BOUGHT).unit
    assert np.asarray(unit.predict_proba(X)) == pytest.approx(expit(X @ W + B))
    assert roc_auc_score(Y, unit.predict_proba(FRAME)) == roc_auc_score(Y, X @ W)
    assert FRAME.assign(p=unit.predict_proba(FRAME)).p.dtype == float
    assert unit.predict_proba(torch.tensor(X)).requires_grad


def test_the_table_is_named_and_the_command_prints_the_same(command):
    table = fit(FRAME, BOUGHT).inference()
    assert table.names == ["(intercept)", "age", "income", "city=Kyiv", "city=Oslo"]
    shown = command("train", write(CLEAN)).out  # whose odds ratios are for other rises
    assert all(line[:-10].rstrip() in shown for line in str(table).splitlines())
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
    header, *rows = (re.split(r"\s\s+", line.strip()) for line in str(table).splitlines())
    assert header == ["coefficient", "std error", "z", "p", "lower 95%", "upper 95%", "odds ratio"]
    assert [float(cell) for cell in rows[4][1:]] == pytest.approx(
        [*(part[4].item() for part in table), np.exp(W[3])], rel=5e-3
    )
    found = command("train", "table.csv", "--json")
    assert found["p_values"]["age"] == pytest.approx(table.p_values[1].item(), rel=1e-5)
    assert found["intervals"]["age"] == pytest.approx([table.lower[1].item(), table.upper[1].item()])


def test_a_coefficient_with_no_finite_value_is_infinite():
    table = ends_as("separated", FRAME.assign(flag=~Y & (AGE < 22)), Y, match="flag=true").inference()
    assert table.estimates.isinf().tolist() == [False] * 5 + [True]
    assert str(table).splitlines()[-2].split() == ["flag=true", "-inf", *"-----", "0"]


def test_models_pass_between_python_and_the_command(command):
    expected = expit(X @ W + B)
    save_model(fit(FRAME, BOUGHT), "model")
    shown = command("predict", "model", write(CLEAN))
    assert predictions(shown.out)[0] == pytest.approx(expected) and f"J = {COST:.9f}" in shown.err
    command("train", "table.csv", "--out", "model")
    assert load_model("model").predict_proba(pl.from_pandas(FRAME)).tolist() == pytest.approx(expected)
    np.savetxt("plain.csv", X, delimiter=",")
    dump_svmlight_file(X, Y, "sparse.txt")
    for matrix, name in ((X.astype("f4"), "plain.csv"), (scipy.sparse.csr_array(X), "sparse.txt")):
        save_model(fit(matrix, Y), "model")
        assert predictions(command("predict", "model", name).out)[0] == pytest.approx(expected, rel=1e-4)
        assert load_model("model").predict_proba(pd.DataFrame(X, columns=[*"abcd"])).tolist() == pytest.approx(
            expected, rel=1e-4
        )


def test_pandas_is_not_needed():
    program = """
import sys
class Absent:
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
import pyarrow as pa, torch_logcost
print(torch_logcost.fit(pa.table({"a": list("xxxyyy")}), list("nnynyy")).unit.weight.item())
"""
    assert float(run_python("-c", program).stdout) == pytest.approx(2 * np.log(2))


def test_bands_periods_huge_integers_and_no_rows():
    bands = pd.cut(CODES, 3)
    with pytest.warns(UserWarning, match="'month'"):
        unit = fit(FRAME.assign(city=bands, month=pd.Period("2024-01")), Y).unit
    assert_near(unit(FRAME.assign(city=bands)), X @ W + B, 1e-7)
    assert unit.predict_proba(FRAME.assign(city=bands)[:0]).shape == unit.predict(X[:0]).shape == (0,)
    assert fit(pl.from_pandas(FRAME).cast({"age": pl.Int128}), Y).cost == pytest.approx(COST)


def test_a_units_cost_takes_its_own_labels_or_zeros_and_ones(command):
    command("train", write(CLEAN.replace("yes", "0").replace("no\n", "1\n")), "--positive", 0, "--out", "model")
    named, flipped = fit(FRAME, BOUGHT).unit, load_model("model")
    for cost in (named.cost(X, Y), named.cost(FRAME, 1.0 * Y), flipped.cost(X, 1 * Y), flipped.cost(FRAME, 1 - Y)):
        assert_near(cost, COST, 1e-12)
    with pytest.raises(ValueError, match=r"y\[0\] is neither 'yes' nor 'no'"):
        named.cost(FRAME, CITY)
