"""Decides whether comparisons that found no wrong element covered enough to call a kernel right.

An element is "judged" if its tolerance is tight, or its result close, so that a match means something.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from workbench import ir
from workbench.errors import KernelError
from workbench.runtime.verify.comparison import Comparison
from workbench.runtime.verify.inputs import OWN_INPUTS, RANDOM_INPUTS
from workbench.runtime.verify.oracles import Oracle

ENOUGH = 0.9  # the share of each output that must be judged for one set of inputs to settle a check


def require_bounded(oracle: Oracle, own: Comparison) -> None:
    """Raise if too many elements have no finite error bound on the user's own inputs."""
    if max(own.shares("unbounded").values(), default=0) > 1 - ENOUGH:
        reason = (
            f"{own.least_judged}, since on your inputs rounding or overflow could give the others any value"
        )
        fix = (
            "look for a difference of nearly equal numbers, as in mean(x * x) - mean(x) ** 2, or for a value "
            "that overflows, and rewrite it; or compute in float64, or pass inputs of a milder scale"
        )
        raise KernelError("verify", oracle.signature.name, reason, fix)


def require_same_nans(oracle: Oracle, comparisons: Mapping[str, Comparison]) -> None:
    """Raise if the kernel and the user's function differ in their NaNs or infinities, and not just by chance.

    Two right formulas may differ on test inputs that overflow, or that lie outside the domain of both.
    """
    always = all(comparison.dispute for kind, comparison in comparisons.items() if kind != OWN_INPUTS)
    for kind, comparison in comparisons.items():
        is_lost = comparison.count("lost") > 0
        leaves_domain = kind == RANDOM_INPUTS and is_lost and not comparison.count("undefined")
        if is_lost if kind == OWN_INPUTS else leaves_domain or always:
            fix = "look for a mask, an overflow, or a log or root of a negative number in only one of them"
            if kind != OWN_INPUTS:
                fix += "; or pass arrays, if they are meant for some range only"
            raise KernelError("verify", oracle.signature.name, f"{comparison.dispute} (on {kind})", fix)


def require_enough_judged(oracle: Oracle, comparisons: Mapping[str, Comparison]) -> None:
    """Raise unless these comparisons, by kind of input, show that the kernel computes the right values."""
    if not comparisons:
        reason = "the program refuses every kind of test input, as it does an index that is out of range"
        raise KernelError("verify", oracle.signature.name, reason, "pass arrays in place of specs")
    own = comparisons.get(OWN_INPUTS)
    if own is not None:
        require_bounded(oracle, own)
        if own.judged_share >= ENOUGH:
            return
    seen: defaultdict[str, float] = defaultdict(float)  # by output, the judged shares, added over the kinds
    for comparison in comparisons.values():
        for name, share in comparison.shares("finite").items():
            seen[name] += share
    # An infinity or a NaN that every kind of input gives is intended, as in a mask, if the program has such
    # a constant. So are infinities beside finite values. Any other all-infinite output has overflowed.
    constants = [float(node.value) for node in oracle.nodes if isinstance(node, ir.Const)]
    for name in seen:
        meant = {"infinite": seen[name] or np.isinf(constants).any(), "nan": np.isnan(constants).any()}
        for category in filter(meant.get, meant):
            seen[name] += min(c.shares(category).get(name, 0) for c in comparisons.values())
    if unseen := [name for name, share in seen.items() if share < 0.5]:
        reason = (
            f"most of {unseen[0]} could not be judged: it is NaN, or lost in rounding, on every kind of input"
        )
        raise KernelError(
            "verify", oracle.signature.name, reason, "pass arrays on which the program has finite results"
        )
