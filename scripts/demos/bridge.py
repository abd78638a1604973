"""Lesson 3: a logistic unit is a neural network with no hidden layer."""

import torch
from lesson import options, panels
from torch import nn

from torch_logcost import BCECost, LogisticUnit

device, picture = options(__doc__, "bridge.png")
torch.manual_seed(0)
X = (torch.rand(400, 2) * 2 - 1).to(device)


def train(model: nn.Module, cost, y: torch.Tensor, steps: int) -> torch.Tensor:
    """The textbook loop. Gives J at each step."""
    optimiser, history = torch.optim.SGD(model.parameters(), lr=1.0), []
    for _ in range(steps):
        optimiser.zero_grad()
        J = cost(model(X), y)
        J.backward()
        optimiser.step()
        history.append(J.detach())
    return torch.stack(history).cpu()


figure, (descent, *maps) = panels(3)

# From one start, the unit and torch's own layers take the same path.
y = (X[:, :1] - X[:, 1:] + 0.5 * torch.randn_like(X[:, :1]) > 0).float()
unit, layers = LogisticUnit(2, 1).to(device), nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()).to(device)
layers[0].load_state_dict(unit.state_dict())
ours, theirs = train(unit, BCECost.apply, y, 100), train(layers, nn.BCELoss(), y, 100)
print(f"same path: J differs by at most {(ours - theirs).abs().max():.1e}")
descent.plot(ours, label="LogisticUnit + BCECost")
descent.plot(theirs, "o", markevery=5, fillstyle="none", label="Linear + Sigmoid + BCELoss")
descent.set(title="The same descent", xlabel="step", ylabel="J")
descent.legend()

# No line splits XOR. A hidden layer bends the space until one does; the unit and the cost stay as they are.
y = ((X[:, 0] - 0.15) * (X[:, 1] - 0.15) > 0).float()
models = {"one unit": LogisticUnit(2), "one hidden layer": nn.Sequential(nn.Linear(2, 16), nn.Tanh(), LogisticUnit(16))}
axis = torch.linspace(-1, 1, 200)
for (name, model), plane in zip(models.items(), maps, strict=True):
    train(model.to(device), BCECost.apply, y, 2000)
    with torch.no_grad():
        accuracy = ((model(X) > 0) == y).float().mean()
        logits = model(torch.cartesian_prod(axis, axis).to(device)).reshape(200, 200).T.cpu()
    print(f"{name}: accuracy {accuracy:.3f} on XOR")
    plane.contourf(axis, axis, logits, [-1e9, 0, 1e9], colors=["tab:blue", "tab:red"], alpha=0.2)
    plane.contour(axis, axis, logits, [0], colors="black")
    for label, colour in enumerate(("tab:blue", "tab:red")):
        plane.scatter(*X[y == label].cpu().T, color=colour, s=12, label=f"y = {label}")
        plane.fill([], [], color=colour, alpha=0.2, label=f"predicts {label}")
    plane.set(title=f"XOR, {name}: {accuracy:.0%} right", xlabel="x₁", ylabel="x₂")
figure.legend(*plane.get_legend_handles_labels(), loc="outside lower right", ncols=4)

figure.savefig(picture)
print(f"Saved {picture}.")
