"""Index algebra on linear forms: ranges, proofs, normal forms and regions."""

from workbench.arith.linear_forms import Linear, combine_forms, common_terms, factors, linear
from workbench.arith.normal_form import ceil_div, normalize, simple_form, simplify, var
from workbench.arith.proofs import (
    OPPOSITE,
    facts_of,
    facts_of_running,
    is_nonnegative,
    negated,
    never_negative,
    prove,
    slack,
)
from workbench.arith.properties import (
    count_divisions,
    depends_only_on_sizes,
    is_dynamic,
    is_index,
    known_factor,
    length,
)
from workbench.arith.ranges import Range, bounds, form_bounds, range_of
from workbench.arith.regions import (
    Digits,
    digits,
    greatest,
    is_bounded,
    least,
    may_overlap,
    span,
    tells_apart,
)
