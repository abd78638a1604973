"""`fit` against each peer at its fastest tolerance, dtype and thread count that reaches the optimum."""

import itertools
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from torch_logcost import fit, fit_path

from . import timing
from .text import which_package
from .timing import Work, duration, extra_mebibytes, header, race, ratio, row, rows, seconds

ACCURACY = 1e-6
EQUAL_COST = 1e-12
TOLERANCES = [1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7, 3e-8, 1e-8, 3e-9, 1e-9, 1e-10]
COLUMNS = ("Rows × columns", "Ours", "Fastest peer", "Its settings", "Ratio", "The same, float64")
Solver = Callable[[Any, np.ndarray, list[float], float], list[tuple[np.ndarray, float]]]


def correlated(m: int, n: int, raw: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring columns correlate by 0.9, and the true logits have a spread of 2."""
    random = np.random.default_rng(0)
    X = random.standard_normal((n, m), dtype=np.float32)
    for j in range(1, n):
        X[j] = 0.9 * X[j - 1] + 0.436 * X[j]
    X = np.ascontiguousarray(X.T)
    y = _labels(X, random)
    if raw:
        X = ((X + random.uniform(-20, 20, n)) * 10 ** random.uniform(-2, 3, n)).astype(np.float32)
    return X, y


def _labels(X: Any, random: np.random.Generator) -> np.ndarray:
    logits = X @ random.standard_normal(X.shape[1], dtype=np.float32)
    return (random.random(len(logits)) < expit(2 * (logits - logits.mean()) / logits.std() - 0.5)).astype(np.float32)


def scikit(solver: str, X: Any, y: np.ndarray, l2s: list[float], tol: float) -> list[tuple[np.ndarray, float]]:
    model, found = LogisticRegression(solver=solver, tol=tol, max_iter=1000, warm_start=True), []
    if solver == "liblinear":  # it penalises the intercept, unless the intercept's column is large
        model.set_params(intercept_scaling=10)
    for l2 in l2s:
        model.set_params(C=1 / (l2 * len(y)) if l2 else np.inf).fit(X, y)
        found.append((model.coef_[0].copy(), model.intercept_[0]))
    return found


def glum(X: Any, y: np.ndarray, l2s: list[float], tol: float) -> list[tuple[np.ndarray, float]]:
    from glum import GeneralizedLinearRegressor

    models = [
        GeneralizedLinearRegressor(family="binomial", alpha=l2, l1_ratio=0, gradient_tol=tol).fit(X, y) for l2 in l2s
    ]
    return [(model.coef_, model.intercept_) for model in models]


def peers(*names: str) -> dict[str, Solver]:
    return {name: glum if name == "glum" else partial(scikit, name) for name in names}


@cache
def _thread_pools() -> Any:
    import glum  # noqa: F401  (loaded first, so that its pool is seen)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def limited(threads: int, work: Work) -> Any:
    with _thread_pools().limit(limits=threads):
        return work()


def _costs(X: Any, y: np.ndarray, l2s: list[float], found: Iterable[tuple[Any, Any]]) -> np.ndarray:
    return np.array([
        np.logaddexp(0, (1 - 2 * y) * (X @ w + b)).mean() + l2 / 2 * (w @ w)
        for (w, b), l2 in zip(((np.asarray(w, float), float(b)) for w, b in found), l2s, strict=True)
    ])  # fmt: skip


def ours(X: Any, y: np.ndarray, l2s: list[float]) -> list[tuple[Any, Any]]:
    results = fit_path(X, y, l2s) if len(l2s) > 1 else [fit(X, y, l2=l2s[0])]
    return [(result.unit.weight.detach(), result.unit.bias.detach()) for result in results]


def fastest_peer(
    X: Any, y: np.ndarray, l2s: list[float], solvers: dict[str, Solver], accuracy: float = ACCURACY
) -> tuple[str, Work]:
    """Its settings and its work."""
    return min(_finalists(X, y, l2s, solvers, accuracy), key=lambda finalist: finalist[0])[1:]


def _finalists(
    X: Any, y: np.ndarray, l2s: list[float], solvers: dict[str, Solver], accuracy: float
) -> list[tuple[float, str, Work]]:
    """The seconds, settings and work of those that come within `accuracy` of the optimal cost."""
    single, double = X.astype(np.float32), X.astype(np.float64)
    optimum = _costs(double, y, l2s, ours(double, y, l2s))
    assert (_costs(double, y, l2s, ours(X, y, l2s)) - optimum).max() < accuracy
    finalists: list[tuple[float, str, Work]] = []
    # float64 first: on raw scales a float32 trial can take minutes, and a time to beat cuts such trials short.
    for (peer, solve), data in itertools.product(solvers.items(), (double, single)):
        for tol in TOLERANCES:
            work, found = partial(solve, data, y, l2s, tol), []
            try:
                took = seconds(lambda: found.extend(work()))  # noqa: B023
            except np.linalg.LinAlgError:
                break
            excess = _costs(double, y, l2s, found) - optimum
            assert excess.min() > -1e-9, f"{peer} found a lower cost"
            if took > min(finalists, default=(20,))[0] * 3 + 0.1:  # out of the race: tighter only takes longer
                break
            if excess.max() < accuracy:
                for threads in {1, torch.get_num_threads()}:
                    bounded = partial(limited, threads, work)
                    settings = f"{peer}, {data.dtype}, tol {tol:g}, {threads} thr."
                    finalists.append((race(bounded, rounds=1)[0], settings, bounded))
                break
    return finalists


def contest(name: str, X: Any, y: np.ndarray, l2s: list[float], solvers: dict[str, Solver], *extra: str) -> None:
    finalists, double = _finalists(X, y, l2s, solvers, ACCURACY), X.astype(np.float64)
    _, settings, best = min(finalists, key=lambda finalist: finalist[0])
    # Given float64, a peer may still work in float32, but it pays for the conversion.
    (converting,) = race(partial(double.astype, np.float32), rounds=2)
    _, from_double, rival = min(finalists, key=lambda finalist: finalist[0] + converting * ("float32" in finalist[1]))
    times = race(partial(ours, X, y, l2s), best, partial(ours, double, y, l2s), rival, rounds=3, each=0.3)
    wide = ratio(times[3] + converting * ("float32" in from_double), times[2])
    row(name, duration(times[0]), duration(times[1]), settings, ratio(times[1], times[0]), wide, *extra)


def dense(device: torch.device) -> None:
    """`fit`"""
    header(*COLUMNS, "Extra memory / X")
    shapes = [(2000, 15, False), (700_000, 33, False), (300_000, 60, True), (120_000, 200, False), (40_000, 640, False)]
    for m, n, raw in rows(shapes, *shapes[:2]):
        X, y = correlated(m, n, raw)
        fit(X, y)
        memory = extra_mebibytes(partial(fit, X, y), device) * 2**20 / X.nbytes
        contest(f"{m:,} × {n}{', raw' * raw}", X, y, [0.0], peers("newton-cholesky", "lbfgs", "glum"), f"{memory:.2f}")
    if timing.is_quick:
        return
    small, large = race(*(partial(fit, *correlated(m, 30)) for m in (10**6, 10**7)), rounds=3)
    print(f"\nTen times the rows (10^7 × 30) takes {large / small:.1f} times as long.")


def shapes(device: torch.device) -> None:
    """`fit` on other shapes"""
    header(*COLUMNS)
    for m, n, l2, order in (
        (101, 2, 0.0, "C"),
        (700_001, 1, 0.0, "C"),
        (700_001, 3, 0.0, "C"),
        (200_003, 77, 0.0, "F"),
        (503, 20_011, 0.01, "C"),
    ):
        X, y = correlated(m, n)
        solvers = peers("lbfgs", "newton-cg") if n > m else peers("newton-cholesky", "lbfgs", "glum")
        contest(
            f"{m:,} × {n:,}{', column-major' * (order == 'F')}{f', l2 = {l2}' * bool(l2)}",
            np.asarray(X, order=order),
            y,
            [l2],
            solvers,
        )


def path(device: torch.device) -> None:
    """`fit_path`, 40 penalties from 10 to 1e-6"""
    header(*COLUMNS)
    contest("15,000 × 512", *correlated(15_000, 512), np.logspace(1, -6, 40).tolist(), peers("newton-cholesky"))


def sparse(device: torch.device) -> None:
    """`fit` on text-like sparse data, l2 = 1/m"""
    header(*COLUMNS)
    m, n, random = 200_000, 50_000, np.random.default_rng(0)
    frequency = 1 / (np.arange(n) + 10)
    words = random.choice(n, 64 * m, p=frequency / frequency.sum()).astype(np.int32)
    counts = scipy.sparse.csr_matrix((np.ones(64 * m, np.float32), words, np.arange(m + 1) * 64), (m, n))
    counts.sum_duplicates()
    X = normalize(counts.multiply(np.log(m / (1 + counts.getnnz(0))) + 1).tocsr()).astype(np.float32)
    name = f"{m:,} × {n:,}, {X.nnz // m} a row, tf-idf"
    contest(name, X, _labels(X, random), [1 / m], peers("newton-cg", "liblinear", "lbfgs"))


def text(device: torch.device) -> None:
    """`fit` on real text: tf-idf of words and bigrams, in float64"""
    header("Docstrings of", "C", "Ours", "Peer at equal J", "Its settings", "Ratio", "Ratio with the peer within 1e-6")
    for packages in rows(
        [("scipy", "sklearn"), ("pandas", "matplotlib"), ("sympy", "numpy")], ("pandas", "matplotlib")
    ):
        X, y = which_package(*packages)
        for C in rows([1, 30, 1000], 1, 1000):
            l2s, solvers = [1 / (C * len(y))], peers("newton-cg", "liblinear", "lbfgs")
            (settings, equal), (_, near) = (fastest_peer(X, y, l2s, solvers, each) for each in (EQUAL_COST, ACCURACY))
            mine, *theirs = race(partial(ours, X, y, l2s), equal, near, rounds=3, each=0.4)
            name = f"{' or '.join(packages)}, {X.shape[0]:,} × {X.shape[1]:,}"
            row(name, C, duration(mine), duration(theirs[0]), settings, *(ratio(time, mine) for time in theirs))


def one_hot(device: torch.device) -> None:
    """`fit` on one-hot data with no penalty, against the same data with a baseline and no level of one class"""
    header(
        "Rows, levels",
        "Plain",
        "All levels kept",
        "A level of one class",
        "The baseline of one class",
        "All kept, one of one class",
    )
    for m, levels, is_dense in (
        (100_000, (50, 20, 10), True),
        (100_000, (300, 30), False),
        (60_000, (2000,), False),
        (200_000, (12_000, 40), False),
    ):
        random = np.random.default_rng(0)
        numbers, codes = random.standard_normal((m, 3)), [random.permutation(m) % count for count in levels]
        dummies = [scipy.sparse.eye_array(count, format="csr")[code] for count, code in zip(levels, codes, strict=True)]
        every, plain = (
            scipy.sparse.hstack([*(part[:, first:] for part in dummies), numbers], "csr") for first in (0, 1)
        )
        y = 1.0 * (random.random(m) < expit(every @ random.normal(0, 0.3, every.shape[1])))
        order = np.argsort(codes[0], kind="stable")
        starts = np.searchsorted(codes[0][order], np.arange(levels[0]))
        y[order[starts]], y[order[starts + 1]] = 0, 1  # both classes in every level
        if is_dense:
            every, plain = every.toarray(), plain.toarray()
        one, baseline = (np.maximum(y, codes[0] == level) for level in (3, 0))
        works = [
            partial(fit, *data) for data in ((plain, y), (every, y), (plain, one), (plain, baseline), (every, one))
        ]
        assert [work().status for work in works] == ["converged"] * 2 + ["separated"] * 3
        usual, *others = race(*works, rounds=3, each=0.3)
        name = f"{m:,}, {' + '.join(f'{count:,}' for count in levels)}{', dense' * is_dense}"
        row(name, duration(usual), *(f"{time / usual:.1f} times" for time in others))
