"""`torch-logcost` on files as people save them."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
from matplotlib.figure import Figure
from reference import ROOT, newton, run_python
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

from torch_logcost import load_model
from torch_logcost.cli.train import EXAMPLE

SAVED_AS = {
    "clean": CLEAN,
    "no header": BODY,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": BODY.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands": re.sub(r"(\d)(\d{3}\.\d+)", r'"\1,\2"', CLEAN),
    "German thousands": re.sub(r"(\d)(\d{3},)", r"\1.\2", CLEAN.replace(",", ";").replace(".", ",")),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "padded": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "empty rows": "\n" + "".join(LINES[:9]) + "\n,,,\n  \n" + "".join(LINES[9:]) + ",,,\n",
    "title": "Sales report, 2024\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported:,2024-01-01,,\n,,,\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "letter case in labels": CLEAN.replace("yes", "YES", 20).replace("no\n", "No\n", 20),
    "true and false": CLEAN.replace("yes", "True").replace("no\n", "FALSE\n"),
    "signs": CLEAN.replace("yes", "+1").replace("no\n", "-1\n"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join("".join(f"{cell:>9}" for cell in line.strip().split(",")) + "  \n" for line in LINES),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "write.table": re.sub(r"([A-Za-z]+)", r'"\1"', HEADER + "".join(f"{i},{row}" for i, row in enumerate(LINES[1:])))
    .replace(",", " ")
    .replace("Bern", 'B\\"e, r n'),
    "a header one cell short": HEADER + "".join(f"r{i},{row}" for i, row in enumerate(LINES[1:])),
    "a header with a trailing separator": HEADER.replace("\n", ",\n") + BODY,
    "rows with a trailing separator": HEADER + BODY.replace("\n", ",\n"),
    "many empty columns": CLEAN.replace("\n", ",,,,,,\n"),
    "two columns of row names": ",," + HEADER + "".join(f"{i // 9},{i % 9},{row}" for i, row in enumerate(LINES[1:])),
    "cp1252": CLEAN.replace("Bern", "Bërn €").encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").replace("Bern", "Bërn").encode("utf-16"),
    "plus and minus": CLEAN.replace("yes", "+").replace("no\n", "-\n"),
    "years as names": "2019,2020,city,bought\n" + BODY,
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_each_way_of_saving_gives_the_clean_result(command, way):
    found = command("train", write(SAVED_AS[way]), "--json")
    assert_clean_fit(found)
    assert found["dropped_rows"] == 0


def test_other_formats(command):
    columns = {"age": AGE, "income": INCOME, "city": pa.array(CITY).dictionary_encode(), "bought": Y}
    pyarrow.parquet.write_table(pa.table(columns), "table.parquet")
    np.savez("arrays.npz", y=Y, X=X)
    np.savez("columns.npz", **columns | {"city": CITY})
    sparse = "".join(
        f"{2 * y - 1} " + " ".join(f"{j}:{x}" for j, x in enumerate(row, 1) if x) + "\n"
        for row, y in zip(X, Y, strict=True)
    )
    packed = [write(gzip.compress(text.encode()), name) for text, name in ((CLEAN, "t.csv.gz"), (sparse, "t.svm.gz"))]
    for name in ("table.parquet", "arrays.npz", "columns.npz", *packed):
        assert_clean_fit(command("train", name, "--json", "--out", "model"))
        assert predictions(command("predict", "model", name).out)[0] == pytest.approx(expit(X @ W + B), rel=1e-6)


def test_missing_values_drop_rows_and_are_counted(command):
    write(CLEAN + "NA,1,Oslo,no\n3,?,Rome,no\n,,Oslo,yes\n3,1,n/a,yes\n3,1,Bern,\n")
    found = command("train", "table.csv", "--json")
    assert_clean_fit(found)
    assert found["dropped_rows"] == 5 and list(found["coefficients"]) == ["age", "income", "city=Kyiv", "city=Oslo"]
    assert "1 in 'bought', 2 in 'age', 2 in 'income', 1 in 'city'" in command("train", "table.csv").err


def test_options_that_choose_columns_and_classes(command):
    write(with_column("id", range(300)).replace("Bern", "2").replace("Kyiv", "9.0").replace("Oslo", "10"))
    assert_clean_fit(command("train", "table.csv", "--drop", "ID", "--categorical", "city", "--json"))
    flipped = command(
        "train", "table.csv", "--features", "age, income, city", "--categorical", "city", "--positive", "NO", "--json"
    )
    assert flipped["positive_class"] == "no" and flipped["coefficients"]["city=10"] == pytest.approx(-W[3])
    weights = np.random.default_rng(1).integers(0, 4, 300)
    weighted = command("train", write(with_column("n", weights)), "--weight", "n", "--l2", 0.1, "--json")
    assert weighted["cost"] == pytest.approx(newton(X, Y, 0.1, weights)[2], rel=1e-10)


def test_many_levels(command):
    codes = np.arange(6000) % 300
    y = np.arange(6000) // 300 <= codes % 7
    write("shop,y\n" + "".join(f"s{code:03},{int(label)}\n" for code, label in zip(codes, y, strict=True)))
    command("train", "table.csv", "--out", "model")
    assert predictions(command("predict", "model", "table.csv").out)[0] == pytest.approx((codes % 7 + 1) / 20, rel=1e-6)


REFUSED = [
    (CLEAN + "3,oops,Oslo,no\n", "", "'income'.*row 301.*'oops'"),
    (CLEAN + "3,inf,Oslo,no\n", "", "'income'.*row 301"),
    (CLEAN + "3,1,Oslo\n", "", "3 cells.*4"),
    (CLEAN + "3,1,OSLO,no\n", "", "'Oslo' and 'OSLO'"),
    (CLEAN + "3,1,Ｏslo.,no\n", "", "spell them alike"),
    (CLEAN + "3,1,Oslo,maybe\n", "", "3 values.*'maybe'"),
    (CLEAN.replace("yes", "no"), "", "one class, 'no'"),
    (CLEAN, "--target bougth", "'bougth'.*nearest.*'bought'"),
    (CLEAN, "--positive sure", "'sure'.*'no', 'yes'"),
    (CLEAN, "--drop bought", "is the target"),
    (CLEAN, "--out table.csv", "would overwrite"),
    (CLEAN, "--out nowhere/model", "folder"),
    (CLEAN, "--l2 -1", "l2"),
    (with_column("fee", ["$5", "$7"] * 150), "", r"'fee'.*'\$5'"),
    (with_column("age", AGE), "", "more than one column.*'age'"),
    (with_column("w", [-1] * 300), "--weight w", "'w' is -1 in row 1"),
    ("a;y\n1,234;0\n2,345;1\n", "", "decimals or thousands"),
    ("a,b,c\n" + BODY, "", "names 3 columns"),
    (CLEAN.replace(",", "~"), "", "separated by"),
    (CLEAN + '3,1,"Oslo,no\n4,1,Bern,no\n', "", "line 302 opens a quote"),
    (CLEAN + '3,1,"Oslo,no\n4,1,Bern",no\n', "", "line 302 opens a quote that"),
    (CLEAN.replace("\n", ",ok\n").replace("no,ok", 'no,"ok', 1), "", "opens a quote that runs"),
    ("a;y\n2.465;0\n812;1\n", "", "'2.465'.*point could mark.*--decimal"),
    ("a\ty\n812\t1\n" + "1\t0\n" * 300 + "2.465\t0\n", "", "'2.465' in row 302"),
    (with_column("rate", ["3.5%", "4"] * 150), "", "percentages.*row 2"),
    (with_column("n", ["" if y else 1 for y in Y]), "", "every row with another class.*in 'n'"),
    ("exposed,total,cases\n1,100,30\n0,100,10\n", "--weight total", "--trials total"),
    ("exposed,total,cases\n1,100,130\n0,100,10\n", "--trials total", "row 1 has 130 out of 100"),
    ("name,y\n" + "".join(f"n{i},{i % 2}\n" for i in range(30)), "", "no feature column is left; 'name'"),
    (b"RDX3\nX\n\0\0\0\3" + bytes(range(256)), "", "binary file"),
    (b"ARROW1\0\0", "", "binary file in a format"),
    (HEADER, "", "no rows"),
    ("", "", "no table"),
    (("1," * 60_000 + "0\n") * 2, "", "60,001 columns.*50,000"),
    ("a,y\n" + "".join(f"k{i},{i % 2}\n" for i in range(10_001)), "--categorical a", "limit of 10,000 levels"),
    ("1 1:1\n0 999999999:1\n", "", "limit"),
]


@pytest.mark.parametrize(("text", "options", "words"), REFUSED, ids=[case[2] for case in REFUSED])
def test_one_line_names_the_cause(command, text, options, words):
    assert re.search(words, command("train", write(text), *options.split(), code=1).err)


@pytest.mark.parametrize("name", ["t.parquet", "t.npz", "t.csv.gz", "t.xlsx"])
def test_files_that_are_not_what_they_say(command, name):
    assert name in command("train", name, code=1).err
    assert name in command("train", write("junk", name), code=1).err


def test_the_report(command):
    shown = command("train", write(CLEAN))
    assert not shown.err and "positive class is yes" in shown.out and f"{COST:.9f}" in shown.out
    assert re.search(rf"city=Oslo +{W[3]:.6g}( +[-\d.e]+){{5}} +{np.exp(W[3]):.4g} +1\n", shown.out)
    found, logits = command("train", "table.csv", "--features", "city", "--json"), X[:, 2:] @ [1, -1]
    assert found["auc"] == pytest.approx(roc_auc_score(Y, logits))
    assert command("train", "table.csv", "--json")["accuracy"] == pytest.approx(np.mean((X @ W + B > 0) == Y))


def test_held_out_rows_take_no_part_in_the_fit(command):
    found = command("train", write(CLEAN), "--features", "age,income", "--holdout", 0.2, "--plot", "p.png", "--json")
    logits = X[:, :2] @ list(found["coefficients"].values()) + found["intercept"]
    assert (found["rows"], found["holdout"]["rows"]) == (240, 60)
    assert 0.8 * found["cost"] + 0.2 * found["holdout"]["cost"] == pytest.approx(
        np.logaddexp(0, (1 - 2 * Y) * logits).mean()
    )
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_predict_matches_by_name_and_never_guesses(command):
    command("train", write(CLEAN), "--out", "model")
    write(
        "CITY;extra;income;age\nkyiv;a;900,5;30\nRome;b;1;30\n;;;\nBern;c;;30\nBern;d;1000;40\nNA;NA;NA;NA\n;;;\n",
        "new.csv",
    )
    shown = command("predict", "model", "new.csv", "--out", "out.csv")
    first, last = expit(np.array([[30, 900.5, 1, 0], [40, 1000, 0, 0]]) @ W + B)
    probabilities, classes = predictions(Path("out.csv").read_text())
    assert probabilities == pytest.approx([first, np.nan, np.nan, np.nan, last, np.nan], nan_ok=True)
    assert classes == ["yes" if first > 0.5 else "no", "", "", "", "yes" if last > 0.5 else "no", ""]
    assert re.search("4 of 6 rows.*unseen level of 'CITY'.*'Rome'", shown.err)
    assert "'income'" in command("predict", "model", write("age,city\n1,Oslo\n"), code=1).err
    os.link("new.csv", "alias.csv")
    for output in ("model", "alias.csv"):
        assert "overwrite" in command("predict", "model", "new.csv", "--out", output, code=1).err


def test_predict_without_a_header_or_the_target(command):
    command(
        "train",
        write("".join(f"{int(y)},{a},{i}\n" for y, a, i in zip(Y, AGE, INCOME, strict=True))),
        "--target",
        "column1",
        "--out",
        "model",
    )
    w, b, _ = newton(X[:, :2], Y)
    for row in ("30,900.5\n", "1,30,900.5\n"):
        assert predictions(command("predict", "model", write(row)).out)[0] == pytest.approx(
            [expit(w @ [30, 900.5] + b)]
        )
    assert "4 columns" in command("predict", "model", write("1,2,3,4\n"), code=1).err


def test_users_text_stays_text(command):
    write(CLEAN.replace("yes", "=1+1").replace("no\n", "@x\n").replace("age", "\x1b[2J$\\age$"))
    shown = command("train", "table.csv", "--drop", "city", "--out", "model", "--plot", "p.png").out
    assert "\x1b" not in shown and r"\x1b[2J" in shown
    assert set(predictions(command("predict", "model", "table.csv").out)[1]) == {"'=1+1", "'@x"}


def test_a_version_1_model_opens_whole(command):
    path = ROOT / "tests/fixtures/model_v1.safetensors"
    unit = load_model(path)
    assert (unit.feature_names, unit.positive_class) == (["age", "income", "city=Kyiv", "city=Oslo"], "yes")
    assert unit(X).tolist() == pytest.approx(X @ W + B, abs=1e-7)
    assert predictions(command("predict", path, write(CLEAN)).out)[0] == pytest.approx(expit(X @ W + B), rel=1e-6)


def test_a_version_2_model_opens_whole():
    unit = load_model(ROOT / "tests/fixtures/model_v2.safetensors")
    assert (unit.feature_names[-1], unit.positive_class, unit.schema.offset) == ("city=Oslo", "yes", "prior")
    assert unit(X).tolist() == pytest.approx(X @ W + B, abs=1e-7)


def test_damaged_and_newer_models(command):
    command("train", write(CLEAN), "--out", "model")
    whole = Path("model").read_bytes()
    foreign = safetensors.numpy.save({"weight": np.zeros(3)})
    old = (ROOT / "tests/fixtures/model_v1.safetensors").read_bytes()
    renamed = [each.replace(b'"bias"', b'"cias"') for each in (whole, old)]
    edited = [whole.replace(b"Kyiv", b"Kiev"), whole.replace(b"converged", b"separated"), whole.replace(b"F64", b"I64")]
    for damaged in (b"", whole[:-5], whole[:-1] + b"\x00", foreign, *renamed, *edited):
        assert "damaged" in command("predict", write(damaged, "model"), "table.csv", code=1).err
    with pytest.raises(ValueError, match="version 3, newer"):
        load_model(write(whole.replace(b'"format_version":"2"', b'"format_version":"3"'), "model"))


def test_a_failed_run_leaves_the_old_model_whole(command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    write("old", "model")
    assert "max_iter" in command("train", write(CLEAN), "--max-iter", 1, "--out", "model", code=3).out
    monkeypatch.setattr(os, "fsync", interrupt)
    command("train", "table.csv", "--out", "model", code=130)
    assert Path("model").read_text() == "old" and sorted(os.listdir()) == ["model", "table.csv"]


def test_the_script_reaches_the_optimum_of_the_built_in_data():
    done = run_python(ROOT / "scripts/train.py", "--json")
    assert json.loads(done.stdout)["cost"] == pytest.approx(0.128409858, abs=1e-9) and not done.stderr


def test_the_first_run_shows_j_falling_and_odds_ratios_that_mean_something(command):
    shown = command("train", "--solver", "gd").out
    steps, costs = np.array(re.findall(r"(?m)^(\d+) +(0\.\d{9})$", shown), float).T
    assert steps[0] == 0 and len(steps) >= 5 and (np.diff(costs) < 0).all() and costs[-1] == 0.128409858
    spread = np.genfromtxt(EXAMPLE, delimiter=",", names=True)["smoothness"].std()
    coefficient, *_, ratio, per = map(float, re.search(r"smoothness (.*)", shown)[1].split())
    assert per == pytest.approx(spread, rel=0.05) and ratio == pytest.approx(np.exp(coefficient * per), rel=1e-3)
    assert "--lr" in shown.splitlines()[-1] and "--plot" in shown.splitlines()[-1]


@pytest.mark.parametrize(("lr", "way"), [(1e-5, "larger,"), (1e-3, "smaller,")])
def test_the_next_learning_rate_to_try_follows_from_the_last(command, lr, way):
    assert way in command("train", "--lr", lr, "--max-iter", 50, code=3).out.splitlines()[-1]


def test_the_rise_of_an_odds_ratio_in_long_paired_data(command):
    rows = "".join(f"{500 * (i % 2)},{i % 2 * 10 + i % 3},{int(i % 7 < 2 + i % 2)}\n" for i in range(30_000))
    shown = command("train", write("dose,score,y\n" + rows), "--firth").out
    assert re.search(r"dose .* 500\n", shown) and re.search(r"score .* 5\.1\n", shown) and "J + penalty" in shown


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--lr", 1e-5, "--max-iter", 20], 3), (["--max-iter", 0], 3)])
def test_the_descent_is_drawn_above_the_true_minimum(command, monkeypatch, options, code):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure.axes[0]))
    last = command("train", *options, "--plot", "descent.png", "--json", code=code)["cost"]
    heights = drawn[0].lines[0].get_ydata()
    assert drawn[0].get_yscale() == "log" and np.nan_to_num(heights[-1]) == pytest.approx(last - 0.128409858, abs=1e-9)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_an_absent_gpu(command):
    assert "no such GPU" in command("train", "--device", "cuda", code=1).err


def test_help_loads_nothing_heavy():
    done = run_python("-X", "importtime", "-m", "torch_logcost", "train", "--help")
    assert "examples:" in done.stdout and not re.search(r"\| +(torch|numpy|pyarrow)\b", done.stderr)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(
        [sys.executable, "-m", "torch_logcost", "train"], stdout=subprocess.DEVNULL, stderr=theirs, check=True
    )
    os.close(theirs)
    assert b"J = 0.128409858" in os.read(ours, 65536)
    os.close(ours)


def test_the_lasso_lists_what_it_kept_and_draws_its_path(command, tmp_path):
    options = ["train", "--l1", "cv", "--standardize", "--folds", 3]
    found, text = command(*options, "--json"), command(*options, "--plot", "path.svg").out
    kept = [name for name, value in found["coefficients"].items() if value]
    assert found["l1"] > 0 and 3 < len(kept) < 10 and f"kept {len(kept)} of 10" in text
    assert [name for name in found["coefficients"] if f"\n{name} " in text] == kept
    assert all(title in (tmp_path / "path.svg").read_text() for title in ("Lasso path", "Cross-validation"))
    assert "--folds needs" in command("train", "--folds", 3, code=1).err
    assert "l1 cannot be used with lr" in command("train", "--l1", 0.1, "--lr", 1, code=1).err
