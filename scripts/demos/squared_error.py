"""Lesson 2: why the cost is not squared error."""

import torch
from lesson import options, panels

from torch_logcost import logistic_cost

device, picture = options(__doc__, "squared_error.png")
torch.manual_seed(0)
X = 2 * torch.randn(200, 1, dtype=torch.float64)
X, y = X.to(device), (torch.rand(200) < torch.sigmoid(1.5 * X[:, 0] - 0.5)).double().to(device)


def squared_error(theta: torch.Tensor) -> torch.Tensor:
    return (torch.sigmoid(X @ theta[:1] + theta[1]) - y).square().mean()


def cross_entropy(theta: torch.Tensor) -> torch.Tensor:
    return logistic_cost(X, y, theta[:1], theta[1])


def descend(cost, start: tuple[float, float], steps: int = 300, rate: float = 1.0) -> torch.Tensor:
    path = [X.new_tensor(start)]
    for _ in range(steps):
        theta = path[-1].clone().requires_grad_()
        path.append(path[-1] - rate * torch.autograd.grad(cost(theta), theta)[0])
    return torch.stack(path)


axis = torch.linspace(-14, 14, 57, dtype=torch.float64, device=device)
grid = torch.cartesian_prod(axis, axis)
figure, surfaces = panels(2)
for cost, surface in zip((squared_error, cross_entropy), surfaces, strict=True):
    name = cost.__name__.replace("_", " ")
    # A convex function curves upward everywhere: no eigenvalue of its Hessian is negative.
    least = torch.linalg.eigvalsh(torch.vmap(torch.func.hessian(cost))(grid)).min()
    paths = [descend(cost, start) for start in ((-12, 2), (-11, -9), (-1, 12))]
    best = descend(cost, (0, 0), steps=1000)[-1]
    worst = max(cost(path[-1]) for path in paths) - cost(best)
    print(f"{name}: least Hessian eigenvalue {least:.1e}, worst descent ends {worst:.1e} above the minimum")

    heights = torch.vmap(cost)(grid).reshape(57, 57).T
    figure.colorbar(surface.contourf(axis.cpu(), axis.cpu(), heights.cpu(), 24, cmap="Blues"))
    surface.plot(*best.cpu(), "+", color="tab:red", markersize=22, markeredgewidth=2, label="the minimum")
    for path in paths:
        surface.plot(*path.cpu().T, color="tab:orange")
    starts, ends = torch.stack(paths)[:, [0, -1]].cpu().permute(1, 2, 0)
    # A ring, since a descent that stalls ends where it starts.
    surface.plot(*starts, "o", color="tab:orange", fillstyle="none", markersize=14, markeredgewidth=2, label="start")
    surface.plot(*ends, "o", color="black", markeredgecolor="white", label="after 300 steps")
    surface.set(title=name, xlabel="w", ylabel="b")
figure.legend(*surface.get_legend_handles_labels(), loc="outside lower center", ncols=3)

figure.savefig(picture)
print(f"Squared error is flat where the unit is confidently wrong, so descent stalls there. Saved {picture}.")
