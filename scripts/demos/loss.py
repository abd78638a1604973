"""Lesson 1: the loss of one example, and why it must be computed with care."""

import torch
import torch.nn.functional as F
from lesson import options
from matplotlib.figure import Figure

from torch_logcost import bce_cost, log_loss

device, picture = options(__doc__, "loss.png")
figure = Figure(figsize=(9.6, 4), dpi=100, layout="constrained")
curves, errors = figure.subfigures(1, 2)
curves = curves.subplots()

# A confident wrong prediction costs without bound; a confident right one costs almost nothing.
probability = torch.linspace(0.005, 0.995, 199)
curves.plot(probability, log_loss(probability, 1), label="y = 1:  −log ŷ")
curves.plot(probability, log_loss(probability, 0), label="y = 0:  −log(1 − ŷ)")
curves.set(title="The loss L(ŷ, y)", xlabel="prediction ŷ", ylabel="loss")
curves.legend()

# With y = 0 the loss is log(1 + eᶻ), which float64 gets right far beyond float32's digits.
z = torch.linspace(-30, 30, 1201, device=device)
y, truth = torch.zeros_like(z), z.double().exp().log1p()
ways = {
    "naive formula": -torch.log(1 - torch.sigmoid(z)),
    "torch's loss": F.binary_cross_entropy_with_logits(z, y, reduction="none"),
    "bce_cost": bce_cost(z, y, reduction="none"),
}
strips = errors.subplots(len(ways), sharex=True, sharey=True)
for (name, losses), colour, strip in zip(ways.items(), ("0.4", "tab:red", "tab:green"), strips, strict=True):
    error = ((losses - truth) / truth).abs()
    print(f"{name}: largest relative error {error.max():.1e}")
    strip.scatter(z.cpu(), error.clamp(1e-9, 10).cpu(), s=3, color=colour)
    strip.set(yscale="log", ylim=(1e-10, 100))
    strip.set_ylabel(name, color=colour)
    strip.set_yticks([1e-9, 1e-7, 1e-4, 1], ["≤ 1e-9", "1e-7", "1e-4", "100%"])
strips[0].set_title("Relative error in float32, y = 0")
strips[-1].set_xlabel("logit z")

figure.savefig(picture)
print(f"Only bce_cost keeps its digits in both tails. Saved {picture}.")
