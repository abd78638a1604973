"""The largest error along the whole line, against NumPy in a wider dtype."""

import numpy as np
import torch
import torch.nn.functional as F

from torch_logcost import bce_cost

from .timing import header, row


def worst_errors(cost, z: torch.Tensor) -> np.ndarray:
    """Of loss, slope and curvature with y = 0 and y = 1, in ulp, where the true value is a normal number."""
    logits = z.cpu().numpy()
    wide, worst = logits.astype(np.float64 if z.dtype == torch.float32 else np.longdouble), np.zeros(3)
    for label, sign in ((0, 1), (1, -1)):
        odds = np.exp(sign * wide)
        z, y = z.detach().requires_grad_(), torch.full_like(z, label)
        (traced,) = torch.autograd.grad(cost(z, y, reduction="sum"), z, create_graph=True)
        slopes, curvatures = (torch.autograd.grad(x, z)[0] for x in (cost(z, y, reduction="sum"), traced.sum()))
        found = cost(z, y, reduction="none").detach(), slopes, curvatures
        truths = np.log1p(odds), sign * odds / (1 + odds), odds / (1 + odds) ** 2
        for index, (values, truth) in enumerate(zip(found, truths, strict=True)):
            normal = abs(truth) >= np.finfo(logits.dtype).tiny
            errors = abs(values.cpu().numpy() - truth)[normal] / np.spacing(abs(truth[normal]).astype(logits.dtype))
            worst[index] = np.maximum(worst[index], errors.max())
    return worst


def ulps(device: torch.device) -> None:
    """Largest error in ulp, over 2 × 10^7 logits from tail to tail"""
    header("Function", "Loss", "Slope", "Curvature")
    for dtype, edge in ((torch.float32, 88), (torch.float64, 709)):
        spans = [edge, 40, 10, 3, 1] * 4
        parts = [span * (2 * torch.rand(10**6, dtype=dtype, device=device) - 1) for span in spans]
        for name, cost in (("`bce_cost`", bce_cost), ("torch's loss", F.binary_cross_entropy_with_logits)):
            worst = np.max([worst_errors(cost, z) for z in parts], axis=0)
            row(f"{name}, {str(dtype)[6:]}", *(f"{error:.2g}" for error in worst))
