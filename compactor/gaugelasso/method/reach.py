"""Refuses, before any training, a target that no cut could reach."""

from gaugelasso.errors import BudgetError, SpeedError, require
from gaugelasso.method import depth
from gaugelasso.method.axes import declare
from gaugelasso.method.prices import Timer
from gaugelasso.method.rounding import Sizes
from gaugelasso.method.settings import SPEED_TOLERANCE, Target
from gaugelasso.model.spec import Spec


def check_reachable(spec: Spec, target: Target, sizes: Sizes, timer: Timer | None) -> None:
    axes, advice = ", ".join(target.axes), ""
    if target.uniform:
        tied, free = ({a.id.kind for a in declare(spec, uniform=u)} for u in (True, False))
        if (free - tied) & set(target.axes):
            advice = (
                f"a stock export of this model can cut only {', '.join(sorted(tied))}; "
                f"a native export can also cut {', '.join(sorted(free - tied))}"
            )
    require(sizes, advice or f"this model has none of the axes {axes} to cut")
    smallest = _smallest(spec, target, sizes)
    least = smallest.fma(target.context) / spec.fma(target.context)
    if timer and target.speedup:
        most = 1 / timer(smallest, False)
        if most < (1 - SPEED_TOLERANCE) * target.speedup:
            raise SpeedError(
                f"a speed-up of {target.speedup:g} is out of reach on this device: with every axis "
                f"that can be cut at its smallest, it is {most:.2f}{advice and ', since '}{advice}"
            )
    if target.fma is not None and least > target.fma:
        raise BudgetError(
            f"{target.fma:g} of the FMA is out of reach: with every axis that can be cut at its "
            f"smallest, {least:.3f} remains{advice and ', since '}{advice}"
        )


def _smallest(spec: Spec, target: Target, sizes: Sizes) -> Spec:
    removals = depth.candidates(spec, target.drop)
    floors = {axis: allowed[0] for axis, allowed in sizes.items()}
    floors |= {axis: 0 for axis in depth.emptied(removals) if axis.layer}
    return depth.shallower(spec.sized(floors), [index for index in depth.layers_of(removals) if index])
