"""Real text that every machine with this package has: the docstrings of its dependencies."""

import ast
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

LEAST_CHARACTERS = 100


@cache
def docstrings(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return [
        text
        for path in sorted(Path(spec.origin).parent.rglob("*.py"))
        if "tests" not in path.parts
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and len(text := ast.get_docstring(node) or "") > LEAST_CHARACTERS
    ]


def which_package(positive: str, negative: str) -> tuple[Any, np.ndarray]:
    """Tf-idf of the words and bigrams that occur in two docstrings or more, as scikit-learn gives it."""
    texts = docstrings(positive) + docstrings(negative)
    X = TfidfVectorizer(ngram_range=(1, 2), min_df=2).fit_transform(texts)
    return X, 1.0 * (np.arange(len(texts)) < len(docstrings(positive)))
