"""Lesson 4: a real network ends in logistic units, and a logistic unit can probe what it learnt.

The images are scikit-learn's copy of the UCI handwritten digits (E. Alpaydin, 1998).
"""

import torch
from lesson import options, panels
from sklearn.datasets import load_digits
from torch import nn

from torch_logcost import LogisticUnit, fit

device, picture = options(__doc__, "network.png")
torch.manual_seed(0)
pixels, digits = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
pixels = pixels.float() / 16
train, test = torch.randperm(len(digits)).split(1200)


def among(*chosen: int) -> torch.Tensor:
    return torch.isin(digits, digits.new_tensor(chosen))


def accuracy(unit: LogisticUnit, X: torch.Tensor, y: torch.Tensor) -> float:
    return (unit.predict(X[test]) == y[test]).float().mean().item()


# Each image has four labels at once, so the head is four logistic units on shared features.
labels = {
    "even": among(0, 2, 4, 6, 8),
    "over 4": among(5, 6, 7, 8, 9),
    "prime": among(2, 3, 5, 7),
    "loop": among(0, 6, 8, 9),
}
Y = torch.stack(list(labels.values()), 1)
body = nn.Sequential(
    nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 256), nn.ReLU()
).to(device)
head = LogisticUnit(256, len(labels)).to(device)
optimiser, history = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=5e-3), []
for _ in range(25):
    for batch in train[torch.randperm(len(train))].split(64):
        optimiser.zero_grad()
        J = head.cost(body(pixels[batch]), Y[batch])
        J.backward()
        optimiser.step()
        history.append(J.item())
features = body(pixels).detach()
print(f"network: accuracy {accuracy(head, features, Y):.3f} on held-out labels")

figure, (examples, descent, probes) = panels(3)
tiles = nn.functional.pad(pixels[test[:20]].reshape(4, 5, 8, 8), (1, 1, 1, 1))
examples.imshow(tiles.transpose(1, 2).reshape(40, 50).cpu(), cmap="gray_r")
examples.set(title=f"Labels: {', '.join(labels)}", xticks=[], yticks=[])
descent.semilogy(history)
descent.set(title="Training the network", xlabel="step", ylabel="J on the batch")

# Freeze the body, and ask ten questions that it was never taught, in one fit.
# Cross-validation picks the penalty on the training rows, so the held-out rows judge it fairly.
each_digit = digits[:, None] == torch.arange(10, device=device)
for name, X, offset in (("pixels", pixels, -0.2), ("frozen features", features, 0.2)):
    probe = fit(X[train], each_digit[train], l2="cv")
    mistakes = (probe.unit.predict(X[test]) != each_digit[test]).sum(0)
    print(
        f"probe on {name}: accuracy {accuracy(probe.unit, X, each_digit):.4f} on held-out labels, l2 = {probe.l2:.1e}"
    )
    probes.bar(torch.arange(10) + offset, mistakes.cpu(), 0.4, label=f"{name}: {mistakes.sum()} in all")
probes.set(title="Ten probes: is it this digit?", xlabel="digit", xticks=range(10))
probes.set_ylabel(f"mistakes on {len(test)} held-out images")
probes.legend()

figure.savefig(picture)
print(f"Saved {picture}.")
