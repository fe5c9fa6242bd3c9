"""The intermediate representation: expressions, statements, and functions made of them."""

from workbench.ir.building import (
    all_of,
    assign,
    buffer,
    call,
    from_sympy,
    function_of,
    guarded,
    loop,
    loops,
    size_variable,
    temporary,
    variable,
    when,
)
from workbench.ir.calls import expand_calls
from workbench.ir.composites import (
    Iterate,
    Ranked,
    Scan,
    Scatter,
    Update,
    is_ahead,
    is_pointwise,
    nodes_of_kind,
    updated,
)
from workbench.ir.dag import postorder, transform
from workbench.ir.dependence import DataFlow, deciders, defined_by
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
from workbench.ir.effects import (
    Use,
    accesses,
    loads,
    uses,
    uses_by_buffer,
    waits_for,
    written,
    written_buffers,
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
    Role,
    Roundable,
    Scope,
    Select,
    Shuffle,
    Var,
    apply,
    as_index,
    conjuncts,
    const,
    gpu_variable,
)
from workbench.ir.function import Definition, Function
from workbench.ir.interning import cached, clear_caches
from workbench.ir.matrix_instructions import (
    MATRIX_INSTRUCTIONS,
    MATRIX_ROW,
    MatrixInstruction,
    matrix_instruction,
)
from workbench.ir.operators import OPERATORS, Operator
from workbench.ir.precision import is_exactly, narrowest_type, unrounded
from workbench.ir.reducers import (
    ExpSumReducer,
    RaggedReduce,
    Reduce,
    Reducer,
    SweepingReducer,
    builtin_reducer,
    make_reducer,
    traced_reducer,
    with_sweeps,
)
from workbench.ir.rewriting import (
    map_elements,
    map_expressions,
    map_parts,
    map_statements,
    replace_expressions,
    rewrite,
    substitute,
)
from workbench.ir.statements import (
    Access,
    Allocate,
    AllReduce,
    AllScan,
    Atomic,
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
    LookBack,
    LoopKind,
    MatrixMultiply,
    Stmt,
    Store,
    Sync,
    WaitCopies,
    as_body,
    body_text,
)
from workbench.ir.traversal import (
    Context,
    all_expressions,
    all_nodes,
    allocations,
    bodies,
    expressions,
    walk,
    walk_with_context,
)
from workbench.ir.verification import verify
