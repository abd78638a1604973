"""Forward plus backward, against the faster of eager and compiled torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_logcost import BCECost, BCECostLoss, LogisticUnit, bce_cost, focal_loss, log_loss, logistic_cost

from .timing import Work, duration, header, race, ratio, row, rows

torch_loss = F.binary_cross_entropy_with_logits
COLUMNS = ("Work", "Ours", "Eager", "Compiled", "Against the faster")


def step(function: Callable[..., Tensor], *arguments: Any) -> Work:
    leaves = [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]
    sample = function(*arguments)
    upstream = torch.rand_like(sample) if sample.dim() else None

    def work() -> None:
        for leaf in leaves:
            leaf.grad = None
        result = function(*arguments)
        if result.requires_grad:
            result.backward(upstream)

    return work


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def compare(
    name: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *arguments: Any, read: Tensor | None = None
) -> None:
    torch.compiler.reset()
    works = [step(function, *arguments) for function in (ours, theirs, compiled(theirs))]
    torch.testing.assert_close(ours(*arguments).double(), theirs(*arguments).double(), rtol=1e-2, atol=1e-5)
    times = race(*works, *([] if read is None else [read.sum]))
    row(name, *map(duration, times[:3]), ratio(min(times[1:3]), times[0]), *(f"{times[0] / t:.2f}" for t in times[3:]))


def labelled(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    z = (2 * torch.randn(shape, device=device)).to(dtype)
    return z.requires_grad_(), (torch.rand(shape, device=device) < 0.3).to(dtype)


def large_powers(device: torch.device) -> list[int]:
    return [20, 24] if device.type == "cpu" else [24, 28]


def elementwise(device: torch.device) -> None:
    """`bce_cost`"""
    header(*COLUMNS)
    compare("96", bce_cost, torch_loss, *labelled(device, 96))
    for power in rows([16, *large_powers(device)], *large_powers(device)):
        compare(f"2^{power}", bce_cost, torch_loss, *labelled(device, 2**power))
    for power in rows(large_powers(device)):
        compare(f"2^{power}, float64", bce_cost, torch_loss, *labelled(device, 2**power, dtype=torch.float64))


def options(device: torch.device) -> None:
    """`bce_cost` with options"""
    header(*COLUMNS)
    for power in large_powers(device):
        _options(device, power)


def _options(device: torch.device, power: int) -> None:
    z, y = labelled(device, 2 ** (power - 8), 256)
    size, mask = f"2^{power}", torch.rand_like(y) < 0.8

    def both(name: str, *arguments: Tensor, **given: Any) -> None:
        compare(
            f"{size}, {name}",
            partial(bce_cost, **given),
            lambda z, y: torch_loss(z, y, **given),
            *(arguments or (z, y)),
        )

    both("`weight`", weight=torch.rand_like(y))
    both("`pos_weight` for each label", pos_weight=torch.rand_like(y[0]) + 1)
    compare(
        f"{size}, `mask`",
        partial(bce_cost, mask=mask),
        lambda z, y: (torch_loss(z, y, reduction="none") * mask).sum() / mask.sum(),
        z,
        y,
    )
    both("sum", reduction="sum")
    both("no reduction", reduction="none")
    compare(f"{size}, bool targets", bce_cost, lambda z, y: torch_loss(z, y.float()), z, y.bool())
    images = [x.detach().view(-1, 32, 32, 8).permute(0, 3, 1, 2) for x in (z, y)]
    both("channels-last", images[0].requires_grad_(), images[1])
    both("bfloat16", *labelled(device, *z.shape, dtype=torch.bfloat16))
    with torch.no_grad():
        both("`no_grad`")
    compare(f"{size}, ours compiled too", compiled(bce_cost), torch_loss, z, y)


def textbook_focal(z: Tensor, y: Tensor, gamma: float = 2.0, reduction: str = "none") -> Tensor:
    """The operations of torchvision's `sigmoid_focal_loss`."""
    p = torch.sigmoid(z)
    p_t = p * y + (1 - p) * (1 - y)
    losses = (0.25 * y + 0.75 * (1 - y)) * (torch_loss(z, y, reduction="none") * (1 - p_t) ** gamma)
    return losses if reduction == "none" else losses.sum()


def focal(device: torch.device) -> None:
    """`focal_loss`, against torchvision's formula"""
    header(*COLUMNS)
    compare("96", focal_loss, textbook_focal, *labelled(device, 96))
    for power in rows(large_powers(device), large_powers(device)[0]):
        for name, given in rows([("", {}), (", sum", {"reduction": "sum"}), (", γ = 1.5", {"gamma": 1.5})], ("", {})):
            functions = (partial(function, **given) for function in (focal_loss, textbook_focal))
            compare(f"2^{power}{name}", *functions, *labelled(device, 2**power))


def torch_cost(X: Tensor, y: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return torch_loss(X @ w + b if w.dim() == 1 else F.linear(X, w, b), y)


def problem(device: torch.device, m: int, n: int, *k: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
    unit = LogisticUnit(n, *k, device=device, dtype=dtype)
    y = torch.rand(m, *k, device=device) < (1e-3 if k else 0.3)
    return torch.randn(m, n, device=device, dtype=dtype), y.to(dtype), *unit.parameters()


def linear(device: torch.device) -> None:
    """`logistic_cost`"""
    header(*COLUMNS, "Reads of X")
    entries = 2**26 if device.type == "cpu" else 2**29
    for dtype, widths in rows([single := (torch.float32, (31, 300, 1536)), (torch.float64, (31, 768))], single):
        for n in widths:
            X, *rest = problem(device, entries // n * 4 // dtype.itemsize, n, dtype=dtype)
            compare(f"{len(X):,} × {n:,}, {str(dtype)[6:]}", logistic_cost, torch_cost, X, *rest, read=X)


def small_and_odd(device: torch.device) -> None:
    """Small and odd inputs"""
    header(*COLUMNS)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    compare("`bce_cost`, 1,000,003, one thread", bce_cost, torch_loss, *labelled(device, 1_000_003))
    compare("`logistic_cost`, 200,003 × 77, one thread", logistic_cost, torch_cost, *problem(device, 200_003, 77))
    torch.set_num_threads(threads)
    compare("`BCECost.apply`, 1,001", BCECost.apply, torch_loss, *labelled(device, 1001))
    z, y = labelled(device, 333_331, 3)
    pos_weight = torch.rand_like(y[0])
    compare(
        "`BCECostLoss`, 333,331 × 3, `pos_weight`",
        BCECostLoss(pos_weight=pos_weight),
        nn.BCEWithLogitsLoss(pos_weight=pos_weight),
        z,
        y,
    )
    compare(
        "the same, 64 × 3",
        BCECostLoss(pos_weight=pos_weight),
        nn.BCEWithLogitsLoss(pos_weight=pos_weight),
        *labelled(device, 64, 3),
    )
    compare(
        "`bce_cost` times 0.5, 999,993", lambda z, y: 0.5 * bce_cost(z, y), lambda z, y: 0.5 * torch_loss(z, y), z, y
    )
    compare("target needs a gradient, 999,993", bce_cost, torch_loss, z, torch.rand_like(y).requires_grad_())
    for size in (100, 10**6):
        p, y = torch.rand(2, size, device=device)
        compare(
            f"`log_loss`, {size:,}",
            log_loss,
            lambda p, y: F.binary_cross_entropy(p, y, reduction="none"),
            p.requires_grad_(),
            y,
        )
    for m, n in ((3_000_001, 1), (3_000_001, 3), (301, 50_021)):
        compare(f"`logistic_cost`, {m:,} × {n:,}", logistic_cost, torch_cost, *problem(device, m, n))
    compare("`logistic_cost`, 256 × 128, 10 labels", logistic_cost, torch_cost, *problem(device, 256, 128, 10))
    X, *rest = problem(device, 200_003, 77)
    weight = torch.rand_like(rest[0])
    compare("200,003 × 77, column-major", logistic_cost, torch_cost, X.T.contiguous().T, *rest)
    compare(
        "the same, row-major, `sample_weight`",
        partial(logistic_cost, sample_weight=weight),
        lambda X, y, w, b: torch_loss(X @ w + b, y, weight / weight.mean()),
        X,
        *rest,
    )
    compare("the same, X needs a gradient", logistic_cost, torch_cost, X.clone().requires_grad_(), *rest)
    for count in (32, 1024):
        _optimiser_step(device, count)
    unit = LogisticUnit.from_parameters(*rest[1:])
    peer = nn.Sequential(nn.Linear(77, 1, device=device), nn.Sigmoid(), nn.Flatten(0))
    peer[0].load_state_dict({"weight": unit.weight[None], "bias": unit.bias[None]})
    with torch.no_grad():
        for count in (32, len(X)):
            compare(f"`predict_proba`, {count:,} × 77", unit.predict_proba, peer, X[:count])


def _optimiser_step(device: torch.device, rows: int) -> None:
    X, y, w, b = problem(device, rows, 100)
    unit, layer, loss = (LogisticUnit.from_parameters(w, b), nn.Linear(100, 1, device=device), nn.BCEWithLogitsLoss())

    def train(model: nn.Module, cost: Callable[[], Tensor]) -> Work:
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
        return lambda: (optimiser.zero_grad(), cost().backward(), optimiser.step())

    def theirs() -> Tensor:
        return loss(layer(X).squeeze(1), y)

    times = race(train(unit, lambda: unit.cost(X, y)), train(layer, theirs), train(layer, compiled(theirs)))
    row(f"SGD step with `unit.cost`, {rows:,} × 100", *map(duration, times), ratio(min(times[1:]), times[0]))
