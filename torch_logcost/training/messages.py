"""Why a fit stopped, and what to try."""

from .set_aside import Outcome
from .solver import Status

NAMES_SHOWN = 12
REMEDY = "use Firth's estimate (firth) or a cross-validated penalty (l2 = cv)"
ONE_CLASS = "The label has only one class, so its bias has no finite best value."


def reason_for_labels(endings: list[tuple[Status, str]]) -> str:
    """From each label's status and reason."""
    failed: dict[str, list[int]] = {}
    for label, (status, reason) in enumerate(endings):
        if status != Status.CONVERGED:
            failed.setdefault("only one class" if reason == ONE_CLASS else status, []).append(label)
    if not failed:
        return "Each label's cost is at its minimum."
    groups = "; ".join(
        f"{listed('label', list(map(str, labels[:NAMES_SHOWN])), len(labels))} ({what})"
        for what, labels in failed.items()
    )
    return f"Not at a minimum: {groups}. Any others are. result.by_label[j].message says more."


def listed(noun: str, names: list[str], count: int) -> str:
    return f"{noun}{'s' * (count > 1)} {', '.join(names)}{f' and {count - len(names):,} more' * (count > len(names))}"


def reason_for(outcome: Outcome, leaks: int, others: int) -> str:
    """With places for the separating columns' names: all of them, the leaks, and the rare levels."""
    if not outcome.separations:
        return _ending(outcome)
    if outcome.ending == Status.SEPARATED:
        reason = "The classes are completely separated by {columns}, so no coefficient has a finite best value."
        chance = f" There are too few rows for these columns: {REMEDY}."
    else:
        reason = "Some rows are perfectly predicted by {columns}, so those coefficients have no finite best value."
        chance = f" A rare level with one class, such as one with no events, is behind {{rare}}: merge it, or {REMEDY}."
    if leaks:
        reason += " The label may be given away by {leaks}: drop what is not known before the outcome"
        reason += "." if others else f"; otherwise {REMEDY}."
    reason += chance * bool(others)
    is_finished = outcome.ending in (Status.CONVERGED, Status.SEPARATED)
    return reason if is_finished else f"{reason} The other coefficients are not final. {_ending(outcome)}"


def _ending(outcome: Outcome) -> str:
    settings, gap = outcome.settings, outcome.gap
    match outcome.ending:
        case Status.SEPARATED:
            return ONE_CLASS
        case Status.DIVERGED:
            return (
                f"J rose instead of falling: the learning rate lr = {settings.lr:g} is too large. "
                "This is the lowest point seen. Lower lr, or leave it out."
            )
        case Status.MAX_ITER:
            advice = "leave lr out" if settings.lr else "use solver auto" if settings.solver == "gd" else "raise l2"
            advice = f", or {advice}" * (not outcome.is_firth)
            return f"J was still falling after max_iter = {settings.max_iter} steps. Raise max_iter{advice}."
        case Status.STALLED:
            doubt = f"may be {gap:.1g} above its minimum" if gap < outcome.point.cost else "may be far from its minimum"
            return (
                f"No step lowers J, which {doubt}. "
                "Look for fill values, huge offsets and nearly dependent columns, or raise l2."
            )
    penalty = (
        " with Firth's penalty" * outcome.is_firth + " with the penalty" * outcome.objective.penalty.biases_estimates
    )
    return f"J{penalty} is at its minimum."
