"""The table of operators behind `wb.from_torch`.

`OPERATORS` maps an ATen operator to a function that takes the arguments of its schema, with traced tensors
for tensors, and `decompositions()` rewrites the other operators into those. An entry converts its operands to
the type that PyTorch computes in, and leaves it to the caller to convert the result. Each file enters one
family; `elements`, `promotion` and `windows` hold what they share.
"""

from workbench.pytorch.operators import (
    activations,
    arithmetic,
    convolution,
    creation,
    grid_sampling,
    indexing,
    losses,
    normalization,
    pooling,
    products,
    ranking,
    reductions,
    resampling,
    scans,
    scatters,
    segments,
    special,
    views,
)
from workbench.pytorch.operators.decomposed import decompositions, early_decompositions, fill_diagonal
from workbench.pytorch.operators.scatters import SCATTERS
from workbench.pytorch.operators.table import OPERATORS
