"""The intermediate representation: expressions, statements, and functions made of them."""

from workbench.ir.building import (
    buffer,
    call,
    function_of,
    guarded,
    loop,
    size_variable,
    temporary,
    variable,
    when,
)
from workbench.ir.caching import cached, clear_caches
from workbench.ir.calls import expand_calls
from workbench.ir.conditions import all_of, conjuncts
from workbench.ir.dtypes import (
    BFLOAT16,
    BOOL,
    DATA_TYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
    as_dtype,
)
from workbench.ir.evaluation import convert, evaluate, evaluate_size
from workbench.ir.expressions import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Buffer,
    Call,
    Cast,
    Checked,
    Const,
    Element,
    Expr,
    Operand,
    Reduce,
    Role,
    Scope,
    Select,
    Shuffle,
    Var,
    apply,
    as_index,
    const,
    gpu_variable,
)
from workbench.ir.function import Definition, Function
from workbench.ir.operators import OPERATORS, Operator
from workbench.ir.printing import body_text
from workbench.ir.reducers import REDUCERS, Reducer
from workbench.ir.statements import (
    Allocate,
    AllReduce,
    Barrier,
    Body,
    CommitCopies,
    Cooperative,
    Copy,
    For,
    If,
    Invoke,
    Layout,
    Let,
    LoadMatrix,
    LoopKind,
    MatrixMultiply,
    Stmt,
    Store,
    WaitCopies,
    as_body,
)
from workbench.ir.traversal import (
    allocations,
    bodies,
    expressions,
    loads,
    map_elements,
    map_expressions,
    map_parts,
    map_statements,
    postorder,
    read,
    rewrite,
    substitute,
    transform,
    walk,
    written,
    written_buffers,
)
from workbench.ir.uses import Use, uses
from workbench.ir.verification import verify
