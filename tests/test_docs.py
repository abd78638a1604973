"""The examples in the README, the docs and the docstrings give the output that they show."""

import doctest
import inspect
import re

import pytest
import torch
from reference import ROOT

import torch_logcost
from torch_logcost.sklearn import LogisticRegression

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = dict(re.findall(r"(?ms)^## (.*?)$(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text("utf-8")))
PUBLIC = {name: getattr(torch_logcost, name) for name in torch_logcost.__all__} | {"estimator": LogisticRegression}
METHODS = {
    "LogisticUnit": ["forward", "cost", "predict", "predict_proba", "from_parameters"],
    "BCECostLoss": ["forward"],
    "FitResult": ["inference"],
    "estimator": ["fit", "decision_function", "predict", "predict_proba", "predict_log_proba"],
}


def assert_runs(text, names=None):
    examples = doctest.DocTestParser().get_doctest(text, names or {}, "example", None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if ">>>" in page.read_text("utf-8") and page.stem != "recipes"],
    ids=lambda page: page.name,
)
def test_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert_runs(page.read_text("utf-8"))


@pytest.mark.parametrize("title", [pytest.param(t, marks=[pytest.mark.slow] * ("Hugging" in t)) for t in RECIPES])
def test_recipes(title):
    if "Hugging" in title:
        pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    assert_runs(RECIPES[title])


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_gives_every_argument_the_result_and_an_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = PUBLIC[name]
    assert_runs(public.__doc__, PUBLIC | {"torch": torch, "LogisticRegression": LogisticRegression})
    is_made_by_us = name in ("BCECost", "ConvergenceWarning", "FitResult", "Inference", "Status")
    for each in [*[public] * (not is_made_by_us), *(getattr(public, method) for method in METHODS.get(name, []))]:
        signature, text = inspect.signature(each), inspect.getdoc(each)
        described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    (\w[\w, ]*):", text)))
        assert set(signature.parameters) - {"self"} <= set(described), each
        assert inspect.isclass(each) or signature.return_annotation is None or "Returns:" in text, each


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, file, anchor)
    assert links
