"""The loss of one example, with its slope and curvature in the logit z.

These functions run as they stand on torch tensors. The numba and Triton kernels compile the same
code with their own `where`, `exp`, `log1p` and `divide`, so it keeps to what all three accept.

An example is a logit and two label masses, which absorb the target, the smoothing and the weights:

    L = positive · logsumexp(0, −z) + negative · logsumexp(0, z)

Branches use `where`, never `abs` or `clamp`. Each side of a branch is the whole analytic function,
so torch's autodiff of this code is right to every order, at z = 0 too.
"""

from torch import Tensor, divide, exp, log1p, where

MaybeTensor = Tensor | None
MaybeFloat = float | None
INFINITY = float("inf")


def example(
    z: Tensor,
    target: Tensor,
    weight: MaybeTensor,
    pos_weight: MaybeTensor,
    mask: MaybeTensor,
    smoothing: MaybeFloat,
    slack: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `loss` and `slope`."""
    positive, negative = label_masses(unless_masked(target, mask), slack)
    if smoothing is not None:
        positive = positive * (1.0 - smoothing) + 0.5 * smoothing
        negative = negative * (1.0 - smoothing) + 0.5 * smoothing
    if pos_weight is not None:
        positive = positive * unless_masked(pos_weight, mask)
    if weight is not None:
        positive = positive * unless_masked(weight, mask)
        negative = negative * unless_masked(weight, mask)
    logit = unless_masked(z, mask)
    return logit, smaller_odds(logit), unless_masked(positive, mask), unless_masked(negative, mask)


def label_masses(y: Tensor, slack: float) -> tuple[Tensor, Tensor]:
    """(y, 1 − y). A target within `slack` of [0, 1] counts as 0 or 1, and one farther out as NaN."""
    nearest = where(y < 0.0, 0.0, where(y > 1.0, 1.0, y))
    # Not a named NaN: Triton checks that its globals still equal themselves.
    positive = where((y < -slack) | (y - 1.0 > slack), INFINITY * 0.0, nearest)
    return positive, 1.0 - positive


def unless_masked(value: Tensor, mask: MaybeTensor) -> Tensor:
    """Zero where masked, by selection: a product would let a masked NaN through."""
    if mask is not None:
        value = where(mask != 0, value, 0.0)
    return value


def smaller_odds(z: Tensor) -> Tensor:
    """exp(−|z|): the one exponential that the loss, the slope and the curvature share."""
    return exp(where(z >= 0.0, -z, z))


def loss(z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Log-sum-exp with the larger exponent factored out: two terms of one sign, so nothing cancels."""
    distance = where(z >= 0.0, z, -z)
    wrong_side = where(z >= 0.0, negative, positive)
    certain_and_right = (wrong_side == 0.0) & (distance == INFINITY)
    return wrong_side * where(certain_and_right, 0.0, distance) + (positive + negative) * log1p(odds)


def slope(z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """dL/dz = negative · σ(z) − positive · σ(−z). The textbook σ(z) − y cancels at y = 1."""
    return divide(where(z >= 0.0, negative - positive * odds, negative * odds - positive), 1.0 + odds)


def curvature(odds: Tensor) -> Tensor:
    """d²L/dz² for each unit of mass: σ(z) · σ(−z)."""
    return divide(odds, 1.0 + odds * (2.0 + odds))
