"""The front end: it traces a Python function into a graph of tensors.

`tracing` calls the function with stand-ins from `tensors` and `traced_values`, whose operators build IR.
`arrays/` turns NumPy's operations on whole arrays into tensors, which `folding` merges at the end.
`promotion/` gives each operation NumPy's type, and `range_checks/` rules out bad reads and integer overflow.
"""

from workbench.frontend.graph import Computed, Graph
from workbench.frontend.specs import Spec, spec
from workbench.frontend.tensors import Tensor, compute
from workbench.frontend.trace_state import CURRENT_TRACE
from workbench.frontend.traced_values import Value
from workbench.frontend.tracing import trace
