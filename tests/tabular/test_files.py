"""What becomes of each kind of column and row in a file."""

import io
import re
import sys

import numpy as np
import pandas as pd
import pytest
from reference import newton
from sales import (
    AGE,
    BODY,
    CITY,
    CLEAN,
    COST,
    HEADER,
    INCOME,
    LINES,
    B,
    W,
    X,
    Y,
    assert_clean_fit,
    predictions,
    with_column,
    write,
)
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from torch_logcost.tabular.design import design_matrix
from torch_logcost.tabular.schema import Column
from torch_logcost.tabular.values import Categories

FRAME = pd.DataFrame({"age": AGE, "income": INCOME, "city": CITY, "bought": np.where(Y, "yes", "no")})
SHUFFLED = np.random.default_rng(1).permutation(300)
UNUSED = {
    "": (SHUFFLED, "row names"),
    "Unnamed: 0": (SHUFFLED // 2, "row names"),
    "rownames": ([f"r{i % 9}" for i in SHUFFLED], "row names"),
    "user_id": (7 * SHUFFLED, "identifier"),
    "note": ([f"text {i}" for i in SHUFFLED], "free text"),
    "day": (["2024-01-05", "2024-01-06"] * 150, "dates"),
    "blank": (["NA"] * 300, "empty"),
}


@pytest.mark.parametrize("name", UNUSED)
def test_columns_that_are_left_out_with_a_note(command, name):
    cells, reason = UNUSED[name]
    found = command("train", write(with_column(name, cells)), "--json")
    assert_clean_fit(found)
    assert list(found["unused_columns"]) == [name or "column1"] and reason in found["unused_columns"][name or "column1"]
    assert re.fullmatch(f"Left out 1 column: .*{reason}.*\n", command("train", "table.csv").err)


def test_what_is_named_or_merely_counts_up_is_a_feature(command):
    found = command("train", write(with_column("year", range(1700, 2000))), "--json")
    assert (
        found["cost"] == pytest.approx(newton(np.column_stack([range(300), X]), Y)[2]) and not found["unused_columns"]
    )
    assert (
        "user_id"
        in command("train", write(with_column("user_id", SHUFFLED)), "--features", "user_id", "--json")["coefficients"]
    )
    write(with_column("day", UNUSED["day"][0]))
    for option in ("--features", "--categorical"):
        assert "day=2024-01-06" in command("train", "table.csv", option, "day", "--json")["coefficients"]


def test_row_names_as_the_only_numbers_and_saved_twice(command):
    text = '"","city","bought"\n' + "".join(f'"{i}","{c}","{y}"\n' for i, c, y in zip(SHUFFLED, CITY, Y, strict=True))
    assert list(command("train", write(text), "--json")["coefficients"]) == ["city=Kyiv", "city=Oslo"]
    FRAME.assign(X=SHUFFLED)[["X", *FRAME]].to_csv("twice.csv")
    assert_clean_fit(command("train", "twice.csv", "--json"))


def test_parquet_has_real_nulls_and_an_index(command):
    frame = FRAME.replace("Oslo", "NA")
    frame.set_index(pd.Index(SHUFFLED % 2, name="group")).to_parquet("t.parquet")
    found = command("train", "t.parquet", "--json")
    assert_clean_fit(found)
    assert list(found["unused_columns"]) == ["group"] and "city=NA" in found["coefficients"]


def test_missing_markers_of_ones_own_are_kept_for_prediction(command):
    write(CLEAN.replace("Oslo", "NA") + "-999,1,Bern,no\n3,1,unknown,no\n3,NA,Bern,no\n")
    assert command("train", "table.csv", "--l2", 1, "--json")["rows"] < 250
    found = command("train", "table.csv", "--missing=-999,Unknown", "--out", "model", "--json")
    assert_clean_fit(found)
    assert predictions(command("predict", "model", "table.csv").out)[0] == pytest.approx(
        [*expit(X @ W + B), *[np.nan] * 3], nan_ok=True
    )


def test_a_spreadsheet_and_standard_input(command, monkeypatch):
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame([["Sales report"]]).to_excel(book, header=False, index=False)
        FRAME.assign(day=pd.Timestamp("2024-01-05")).to_excel(book, startrow=2)
    found = command("train", "t.xlsx", "--target", "bought", "--out", "model", "--json")
    assert_clean_fit(found)
    assert list(found["unused_columns"]) == ["column1", "day"]
    for content in (CLEAN.encode(), FRAME.to_parquet()):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert predictions(command("predict", "model", "-").out)[0] == pytest.approx(expit(X @ W + B))


def test_an_accent_far_down_a_large_file(command):
    text = HEADER + BODY * 80 + "".join(LINES[1:]).replace("Oslo", "Malmö")
    assert "city=Malmö" in command("train", write(text.encode("cp1252")), "--json")["coefficients"]


def test_options_overrule_the_guesses(command):
    assert_clean_fit(command("train", write(CLEAN.replace(",", "~")), "--separator", "~", "--json"))
    assert_clean_fit(command("train", write("1.5,7,3,4\n" + BODY), "--header", "yes", "--json"))
    words = "".join(line.split(",", 2)[2] for line in LINES[1:])
    assert command("train", write("Rome,YES\n" + words), "--header", "no", "--l2", 1, "--json")["rows"] == 301
    grouped = "income;y\n" + "".join(
        f"{round(x):,};{int(y)}\n".replace(",", ".") for x, y in zip(INCOME, Y, strict=True)
    )
    found = command("train", write(grouped), "--decimal", ",", "--json")
    assert found["coefficients"]["income"] == pytest.approx(newton(INCOME.round()[:, None], Y)[0][0])


def test_a_number_is_read_with_the_marks_of_training(command):
    german = re.sub(r"(\d)(\d{3},)", r"\1.\2", CLEAN.replace(",", ";").replace(".", ","))
    for text, income, other in ((german, 3500, "2.5"), (CLEAN, 3.5, "2,5")):
        command("train", write(text), "--out", "model")
        for rows in ("age;income;city\n30;3.500;Bern\n", "age,income,city\n30,3.500,Bern\n30.5,7,Bern\n"):
            assert predictions(command("predict", "model", write(rows)).out)[0][0] == pytest.approx(
                expit(W[:2] @ [30, income] + B)
            )
        assert (
            "--decimal"
            in command("predict", "model", write(f"age;income;city\n30;3.500;Bern\n30;{other};Bern\n"), code=1).err
        )


def test_percentages(command):
    found = command("train", write(re.sub(r"(?m)^(\d+)", r"\1%", CLEAN)), "--out", "model", "--json")
    assert found["coefficients"]["age"] == pytest.approx(100 * W[0])
    assert predictions(command("predict", "model", "table.csv").out)[0] == pytest.approx(expit(X @ W + B))
    assert "% signs" in command("predict", "model", write(CLEAN), code=1).err


@pytest.mark.parametrize("codes", [["250.1", "250.10", "250.2"], ["5", "1234567890123456781", "1234567890123456782"]])
def test_codes_keep_every_digit(command, codes):
    write(CLEAN.replace("Bern", codes[0]).replace("Kyiv", codes[1]).replace("Oslo", codes[2]))
    assert_clean_fit(command("train", "table.csv", "--categorical", "city", "--out", "model", "--json"))
    assert predictions(command("predict", "model", "table.csv").out)[0] == pytest.approx(expit(X @ W + B))


def test_bands_and_times_are_categories_and_svmlight_labels_may_have_exponents(command):
    assert_clean_fit(
        command("train", write(CLEAN.replace("Bern", "0").replace("Kyiv", "1").replace("Oslo", "2+")), "--json")
    )
    times = "".join(f"{int(y)}\t{'12:00' if x else '08:30'}\n" for x, y in zip(X[:, 2], Y, strict=True))
    assert list(command("train", write(times), "--target", "column1", "--json")["coefficients"]) == ["column2=12:00"]
    sparse = "".join(
        f"{y:e} " + " ".join(f"{j}:{x}" for j, x in enumerate(row, 1) if x) + "\r"
        for row, y in zip(X, 1.0 * Y, strict=True)
    )
    assert_clean_fit(command("train", write(sparse), "--json"))


def test_text_with_line_breaks_is_no_stray_quote(command):
    assert_clean_fit(
        command("train", write(with_column("note", [f'"a, b, c, {i}\nd, e"' for i in range(300)])), "--json")
    )


def test_trials_and_one_class_against_the_rest(command):
    found = command(
        "train",
        write("exposed,total,cases\n1,100,30\n0,100,10\n0,0,0\n"),
        "--trials",
        "total",
        "--out",
        "model",
        "--json",
    )
    assert found["coefficients"]["exposed"] == pytest.approx(1.349927, abs=1e-6)
    assert found["std_errors"]["exposed"] == pytest.approx((1 / 30 + 1 / 70 + 1 / 10 + 1 / 90) ** 0.5)
    assert f"J = {found['cost']:.9f}" in command("predict", "model", "table.csv").err
    FRAME.assign(bought=np.where(Y, 0, 1 + SHUFFLED % 4)).to_csv("grades.csv", index=False)
    assert_clean_fit(command("train", "grades.csv", "--positive", 0, "--out", "model", "--json"))
    shown = command("predict", "model", "grades.csv")
    assert set(predictions(shown.out)[1]) == {"0", "not 0"} and f"J = {COST:.9f}" in shown.err


def test_a_first_row_with_gaps_keeps_its_place(command):
    assert command("train", write(",,Oslo,\n" + BODY), "--out", "model", "--json")["dropped_rows"] == 1
    found = predictions(command("predict", "model", write(",,Oslo\n30,900,Bern\n")).out)[0]
    assert found == pytest.approx([np.nan, expit(W[:2] @ [30, 900] + B)], nan_ok=True)
    assert "Skipped 1 line" in command("train", write("Sales\n" + CLEAN)).err


@pytest.mark.parametrize("spellings", [("True", "1"), ("1", "TRUE")])
def test_truths_match_ones_and_zeros(command, spellings):
    def table(true):
        false = {"1": "0", "True": "False", "TRUE": "FALSE"}[true]
        return "flag,y\n" + "".join(f"{true if x else false},{int(y)}\n" for x, y in zip(X[:, 2], Y, strict=True))

    command("train", write(table(spellings[0])), "--out", "model")
    assert command("predict", "model", write(table(spellings[1]))) == command(
        "predict", "model", write(table(spellings[0]))
    )


def test_predict_keeps_columns_scores_itself_and_fails_on_nothing(command):
    command("train", write(CLEAN), "--out", "model")
    write(with_column("id", ["007", "=A1", "-5.0", '"a,b"', ""] * 60))
    shown, logits = command("predict", "model", "table.csv", "--keep", "ID,age"), X @ W + B
    table = pd.read_csv(io.StringIO(shown.out), dtype={"id": str}, keep_default_na=False)
    assert list(table) == ["id", "age", "probability", "prediction"] and (table.age == AGE).all()
    assert table.id[:5].tolist() == ["007", "'=A1", "-5.0", "a,b", ""] and table.probability.tolist() == pytest.approx(
        expit(logits)
    )
    assert f"J = {COST:.9f}, accuracy {np.mean((logits > 0) == Y):.4f}, AUC {roc_auc_score(Y, logits):.4f}" in shown.err
    assert "no row can be scored" in command("predict", "model", write("age,income,city\n1,2,Rome\n"), code=1).err


@pytest.mark.parametrize(("levels", "is_sparse"), [(3, False), (30, True), (250, True)])
def test_x_takes_the_smaller_form(levels, is_sparse):
    codes, numbers, names = np.arange(30_000) % levels, np.arange(30_000.0), list(map(str, range(levels)))
    found = design_matrix(
        [Column("a", names), Column("b", ["x"]), Column("c")],
        [Categories(names, codes), Categories(["x"], 0 * codes), numbers],
        30_000,
    )
    assert hasattr(found, "tocsr") == is_sparse
    assert np.array_equal(
        found[:999] @ np.eye(levels), np.column_stack([np.eye(levels)[codes[:999], 1:], numbers[:999]])
    )


def test_a_model_without_names_skips_row_names_and_no_row(command):
    command("train", write(BODY), "--out", "model")
    for names in (["age", "income", "city"], [0, 1, 2]):
        shown = command("predict", "model", write(FRAME.iloc[:, :3].set_axis(names, axis=1).to_csv()))
        assert predictions(shown.out)[0] == pytest.approx(expit(X @ W + B)) and "by position" in shown.err
    assert "'x*'" in command("predict", "model", write("x*,2.5,Bern\n3,4,Oslo\n3,5,Oslo\n"), code=1).err
    assert len(predictions(command("predict", "model", write(",,\n3,4,Oslo\n")).out)[0]) == 2


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("# " + CLEAN, "age"),
        ("# of " + CLEAN, "# of age"),
        ("# " + CLEAN.replace(",", " "), "age"),
        ("# a comment, as wide, as the, table\n" + CLEAN, "age"),
        ("Report, 2024,,\n,,,\n" + CLEAN, "age"),
        (FRAME.to_string(), "age"),
        (FRAME.to_csv(sep=";", decimal=",", float_format="%.6E", index=False), "age"),
    ],
    ids=range(7),
)
def test_more_ways_to_begin_a_file(command, text, first):
    found = command("train", write(text), "--json")
    assert_clean_fit(found)
    assert next(iter(found["coefficients"])) == first


@pytest.mark.parametrize("frame", [FRAME.rename(columns={"income": "net income"}), FRAME.rename_axis("id")])
def test_an_aligned_header_that_does_not_line_up_is_refused(command, frame):
    assert "line up" in command("train", write(frame.to_string()), code=1).err


def test_a_spreadsheets_numbers_are_never_in_doubt(command):
    command("train", write(CLEAN.replace(",", ";").replace(".", ",")), "--out", "model")
    FRAME[:1].assign(income=2.837, city="Bern").to_excel("new.xlsx", index=False)
    for options in ([], ["--decimal", ","]):
        found = predictions(command("predict", "model", "new.xlsx", *options).out)[0]
        assert found == pytest.approx([expit(W[:2] @ [AGE[0], 2.837] + B)])


def test_levels_that_version_1_saved_as_numbers_still_match():
    found = Categories(["2,000", "12345678901234567890", "1,000", "7"], np.arange(4))
    assert found.matched(["1", "1000", "2000", "1.2345678901234567e+19"]).codes.tolist() == [2, 3, -1, -1]
