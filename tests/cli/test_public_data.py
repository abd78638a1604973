"""Published fits of public data sets, from the files as they are."""

import csv

import numpy as np
import pytest
from reference import coefficients

from torch_logcost import ConvergenceWarning, fit

KNOWN = {
    "ex2data1.txt": ("", "-25.161 0.206 0.201", "", "0.203497702"),
    "ucla_binary.csv": (
        "--target admit --categorical rank",
        "-3.989979 0.002264 0.804038 -0.675443 -1.340204 -1.551464",
        "1.13995 0.001094 0.33182 0.31649 0.34531 0.41783",
        "",
    ),
    "islr_default.csv": (
        "--target default --features balance,income,student",
        "-10.869045 0.005737 0.000003 -0.646776",
        "0.492273 0.000232 0.000008 0.236257",
        "0.078577",
    ),
    "saheart.csv": ("--drop adiposity,typea", "-4.130 0.006 0.080 0.185 0.939 -0.035 0.001 0.043", "", ""),
    "titanic_train.csv": (
        "--target Survived --features Pclass,Sex,Age,SibSp,Parch,Fare",
        "5.389003 -1.242249 -2.634845 -0.043953 -0.375755 -0.061937 0.002160",
        "",
        "",
    ),
    "pima.csv": (
        "",
        "-8.4046964 0.1231823 0.0351637 -0.0132955 0.0006190 -0.0011917 0.0897010 0.9451797 0.0148690",
        "",
        "",
    ),
    "spambase.data": ("", "", "", "0.197322916"),
    "bank.csv": ("", "", "", "0.240394973"),
    "wells.dat": ("--target switch --features arsenic,dist,assoc,educ", "", "", "0.646991057"),
    "german.data": ("", "", "", "0.447908893"),
    "kaggle_breast_cancer.csv": ("--target diagnosis --features radius_mean,texture_mean", "", "", "0.255820129"),
    "menarche.csv": ("--target Menarche --trials Total --features Age", "-21.22639 1.63197", "0.7707 0.05895", ""),
}


def assert_digits(values, printed):
    if printed:
        texts = printed.split()
        assert [f"{value:.{len(text.split('.')[1])}f}" for value, text in zip(values, texts, strict=True)] == texts


@pytest.mark.parametrize("solver", ["auto", "gd"])
@pytest.mark.parametrize("name", KNOWN)
def test_known_fits(command, data, name, solver):
    options, estimates, errors, cost = KNOWN[name]
    found = command("train", data / name, *options.split(), "--solver", solver, "--json")
    assert_digits([found["intercept"], *found["coefficients"].values()], estimates)
    assert_digits([found["intercept_std_error"], *found["std_errors"].values()], errors)
    assert_digits([found["cost"]], cost)


def test_float32_comes_as_close(data):
    tables = [
        np.loadtxt(data / name, delimiter=",", skiprows=1) for name in ("ex2data1.txt", "pima.csv", "spambase.data")
    ]
    with open(data / "islr_default.csv") as file:
        tables.append(
            np.array(
                [[*row[3:], int(row[2] == "Yes"), int(row[1] == "Yes")] for row in list(csv.reader(file))[1:]], float
            )
        )
    for table in tables:
        X, y = table[:, :-1], table[:, -1]
        assert fit(X.astype(np.float32), y).unit.cost(X, y).item() == pytest.approx(fit(X, y).cost, abs=1e-8)


def test_polynomial_features_with_a_penalty(data):
    u, v, y = np.loadtxt(data / "ex2data2.txt", delimiter=",").T
    X = np.column_stack([u ** (degree - k) * v**k for degree in range(1, 7) for k in range(degree + 1)])
    result = fit(X, y, l2=1 / 118)
    assert_digits([result.cost], "0.529002730")
    assert (result.unit.predict(X).numpy() == y).sum() == 98


def test_the_endometrial_data_is_separated_by_nv(command, data):
    found = command("train", data / "endometrial.csv", "--json", code=3)
    assert found["status"] == "separated" and "column NV," in found["message"] and found["std_errors"]["NV"] is None
    table = np.loadtxt(data / "endometrial.csv", delimiter=",", skiprows=1)
    with pytest.warns(ConvergenceWarning):
        assert_digits(coefficients(fit(table[:, 1:4], table[:, 4]))[1:], "-0.0421834 -2.9026056 4.3045178")


@pytest.mark.parametrize("lr", [0.01, 1, 1e6])
def test_too_large_a_rate(command, data, lr):
    found = command("train", data / "ex2data1.txt", "--lr", lr, "--json", code=3)
    assert found["status"] == "diverged" and found["cost"] < 0.7 and "learning rate" in found["message"]


def test_the_credit_data_has_plus_for_positive(command, data):
    found = command("train", data / "crx.data", "--out", "model", "--json", code=3)
    assert (found["status"], found["positive_class"]) == ("separated", "+")
    assert_digits([found["cost"]], "0.278923819")
    shown = command("predict", "model", data / "crx.data")
    assert {line.split(",")[1] for line in shown.out.splitlines()[1:]} == {"+", "-", ""}
    assert "ended as separated" in shown.err


def test_svmlight_files(command, data):
    assert_digits(
        [270 * command("train", data / "heart_scale", "--no-bias", "--l2", 1 / 270, "--json")["cost"]], "98.2267995"
    )
    found = command("train", data / "a1a", "--no-bias", "--l2", 1 / 1605, "--out", "model", "--json")
    assert_digits([1605 * found["cost"]], "516.3438902")
    predictions = [int(line.split(",")[1]) for line in command("predict", "model", data / "a1a.t").out.splitlines()[1:]]
    truth = [int(line.split()[0]) for line in (data / "a1a.t").read_text().splitlines()]
    assert len(found["coefficients"]) == 119 and (np.array(predictions) == truth).sum() == 26_078


def test_rs_deviances(command, data):
    for options, expected in [
        (["ucla_binary.csv", "--target", "admit", "--categorical", "rank"], [499.977, 458.517, 470.517]),
        (["menarche.csv", "--trials", "Total"], [3693.884, 26.703, 114.76]),
    ]:
        found = command("train", data / options[0], *options[1:], "--json")
        assert [found[name] for name in ("null_deviance", "deviance", "aic")] == pytest.approx(expected, abs=5e-3)
        assert found["std_error_kind"] == "model-based"


def test_firth_and_clusters(command, data):
    found = command("train", data / "endometrial.csv", "--firth", "--json")
    assert found["intervals"]["NV"] == pytest.approx([0.6097244, 7.8546317], rel=2e-5)
    options = ["train", data / "ucla_binary.csv", "--target", "admit"]
    assert "on 4 clusters" in command(*options, "--cluster", "rank").out
    assert "robust" in command(*options, "--weight", "gpa").out and "robust" in command(*options, "--robust").out
    assert "--cluster cannot be used with --firth" in command(*options, "--cluster", "rank", "--firth", code=1).err


def test_a_weight_repeats_a_group_of_trials(command, data, tmp_path):
    header, *rows = (data / "menarche.csv").read_text().splitlines()
    (tmp_path / "weighted.csv").write_text("\n".join([f"w,{header}", *(f"2,{row}" for row in rows)]))
    found = command("train", "weighted.csv", "--features", "Age", "--trials", "Total", "--weight", "w", "--json")
    assert found["aic"] == pytest.approx(2 * 114.755 - 4, abs=5e-3)
