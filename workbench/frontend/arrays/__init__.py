"""NumPy's operations on whole arrays. Each defines an ordinary tensor, as `wb.compute` does.

`dispatch` routes NumPy's calls to the operations, which enter themselves in its table when imported.
`definition` makes their tensors, `operands` turns numbers and constant arrays into tensors, and `shapes`
checks axes and broadcasting. `element_functions` has the ufuncs, which `ufunc_calls` has `elementwise` apply.
`views` and `indexing` rearrange elements, and `assignment` follows writes through them. The rest hold what
they say.
"""

from workbench.frontend.arrays import (
    assignment,
    contractions,
    creation,
    dispatch,
    elementwise,
    indexing,
    joining,
    linear_algebra,
    numerical,
    rearranging,
    reductions,
    scatters,
    statistics,
    ufunc_calls,
    views,
)
from workbench.frontend.arrays.creation import arange, full, zeros
from workbench.frontend.arrays.definition import as_output, define, named
from workbench.frontend.arrays.ranking import top_k
from workbench.frontend.arrays.scans import scan
