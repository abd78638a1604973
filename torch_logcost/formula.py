"""The loss of one example, with its slope and curvature in the logit z; the focal loss; the loss from a probability.

These functions run as they stand on torch tensors. The numba and Triton kernels compile the same code
with their own `where`, `exp`, `log`, `log1p` and `divide`, so it keeps to what all three accept.

An example is a logit and two label masses, which absorb the target, the smoothing and the weights:

    L = positive · logsumexp(0, −z) + negative · logsumexp(0, z)

Branches use `where`, never `abs` or `clamp`. Each side of a branch is the whole analytic function,
so torch's autodiff of this code is right to every order, at z = 0 too.
"""

from torch import Tensor, divide, exp, log, log1p, where

MaybeTensor = Tensor | None
MaybeFloat = float | None
Number = float  # Triton would cut an argument that is annotated `float` to 32 bits
INFINITY = float("inf")
divide_near_one = divide  # by 1/2 to 4, where a GPU needs no care for overflow


def distance(z: Tensor) -> Tensor:
    return where(z >= 0.0, z, -z)


def clipped(y: Tensor) -> Tensor:
    return where(y >= 0.0, where(y > 1.0, 1.0, y), 0.0)


def label(y: Tensor, weight: MaybeTensor, slack: float) -> Tensor:
    """A target within `slack` of [0, 1] counts as 0 or 1, and one farther out as NaN, unless it has no weight."""
    is_valid = distance(y - clipped(y)) <= slack
    if weight is not None:
        is_valid = is_valid | (weight == 0.0)
    # Not a named NaN: Triton checks that its globals still equal themselves.
    return where(is_valid, clipped(y), INFINITY * 0.0)


def example(
    z: Tensor, y: Tensor, weight: MaybeTensor, pos_weight: MaybeTensor, mask: MaybeTensor, smoothing: MaybeFloat
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `loss` and `slope`, for a y that `label` gave."""
    positive = unless_masked(y, mask)
    negative = 1.0 - positive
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


def unless_masked(value: Tensor, mask: MaybeTensor) -> Tensor:
    """Zero where masked, by selection: a product would let a masked NaN through."""
    if mask is not None:
        value = where(mask != 0, value, 0.0)
    return value


def smaller_odds(z: Tensor) -> Tensor:
    """exp(−|z|): the one exponential that the loss, the slope and the curvature share."""
    return exp(distance(z) * -1.0)  # Triton's minus sign would cost a subtraction


def hinge(z: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """The part of the loss that grows with the distance on the wrong side."""
    wrong_side = where(z >= 0.0, negative, positive)
    certain_and_right = (wrong_side == 0.0) & (distance(z) == INFINITY)
    return wrong_side * where(certain_and_right, 0.0, distance(z))


def loss(z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Log-sum-exp with the larger exponent factored out: two terms of one sign, so nothing cancels."""
    return hinge(z, positive, negative) + (positive + negative) * log1p(odds)


def slope(z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """dL/dz = negative · σ(z) − positive · σ(−z). The textbook σ(z) − y cancels at y = 1."""
    return divide_near_one(where(z >= 0.0, negative - positive * odds, negative * odds - positive), 1.0 + odds)


def curvature(odds: Tensor) -> Tensor:
    """d²L/dz² for each unit of mass: σ(z) · σ(−z)."""
    return divide(odds, 1.0 + odds * (2.0 + odds))


def miss(z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """(1 + odds) · (1 − p_t), where 1 − p_t = positive · σ(−z) + negative · σ(z)."""
    return where(z >= 0.0, negative + positive * odds, negative * odds + positive)


def focused(
    z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor, alpha: MaybeFloat, gamma: MaybeFloat
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The example with its masses times α_t · (1 − p_t)^γ, so that `loss` gives the focal loss (Lin et al., 2017)."""
    factor = positive + negative
    if alpha is not None:
        factor = positive * alpha + negative * (1.0 - alpha)
    if gamma is not None:
        live_odds = where(odds == 0.0, 0.0, odds)  # or autodiff would multiply an overflowed loss by that 0
        factor = factor * focus(miss(z, live_odds, positive, negative), live_odds, gamma)
    if alpha is not None or gamma is not None:
        positive, negative = positive * factor, negative * factor
    return z, odds, positive, negative


def focus(missed: Tensor, odds: Tensor, gamma: Number) -> Tensor:
    """(1 − p_t)^γ for γ > 0."""
    if gamma == 2.0:
        share = divide_near_one(missed, 1.0 + odds)
        power = share * share
    else:
        power = where(missed == 0.0, 0.0, exp((log(where(missed == 0.0, 1.0, missed)) - log1p(odds)) * gamma))
    return power


def focus_slope(z: Tensor, odds: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """L · d log(1 − p_t) / dz. The focal factor adds γ times this to the slope."""
    missed = miss(z, odds, positive, negative)
    rate = divide((negative - positive) * odds, missed * (1.0 + odds))
    return where((missed == 0.0) | (odds == 0.0), 0.0, loss(z, odds, positive, negative) * rate)


def log_loss(p: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """The loss from a probability. Where 0 meets log 0 it takes the log of 1, so that the gradient is the limit too."""
    rare = where(p >= 0.5, 1.0 - p, p)
    wrong_side, right_side = where(p >= 0.5, negative, positive), where(p >= 0.5, positive, negative)
    return 0.0 - wrong_side * log(where((wrong_side == 0.0) & (rare == 0.0), 1.0, rare)) - right_side * log1p(-rare)


def log_loss_slope(p: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    against = divide(negative, where((negative == 0.0) & (p == 1.0), 1.0, 1.0 - p))
    return against - divide(positive, where((positive == 0.0) & (p == 0.0), 1.0, p + 0.0))  # −0 + 0 is 0


def chosen_loss(x: Tensor, odds: Tensor, positive: Tensor, negative: Tensor, of_probability: MaybeFloat) -> Tensor:
    """For what `focused` gave."""
    if of_probability is None:  # noqa: SIM108  (numba drops the dead side of a statement only)
        value = loss(x, odds, positive, negative)
    else:
        value = log_loss(x, positive, negative)
    return value


def chosen_slope(
    x: Tensor, odds: Tensor, positive: Tensor, negative: Tensor, gamma: MaybeFloat, of_probability: MaybeFloat
) -> Tensor:
    if of_probability is None:  # noqa: SIM108
        value = slope(x, odds, positive, negative)
    else:
        value = log_loss_slope(x, positive, negative)
    if gamma is not None:
        value = value + focus_slope(x, odds, positive, negative) * gamma
    return value
