"""The compiler passes: plain functions from an IR function to an IR function.

Each pass is in the file of its name, and pipeline.py has their order. The other files are their helpers.
Their design follows the passes of CINN, the compiler of PaddlePaddle.
"""

from workbench.passes.bind_axes import bind_axes
from workbench.passes.flatten_buffers import flatten_buffers
from workbench.passes.insert_async_fences import insert_async_fences
from workbench.passes.insert_barriers import insert_barriers
from workbench.passes.limits import TILE_ALIGNMENT, check_limits, shared_bytes
from workbench.passes.localize_buffers import localize_buffers
from workbench.passes.lower_all_reduce import lower_all_reduce
from workbench.passes.name_temporaries import name_temporaries
from workbench.passes.narrow_indices import for_sizes, index_overflow, may_overflow_up_to, narrow_indices
from workbench.passes.normalize_indices import normalize_indices
from workbench.passes.pipeline import PIPELINE, Pass, PassResult, lower
from workbench.passes.remove_gpu_loops import remove_gpu_loops
from workbench.passes.replace_calls import replace_calls
from workbench.passes.separate_tails import separate_tails
from workbench.passes.specialize_warps import specialize_warps
from workbench.passes.start_copies_early import start_copies_early
from workbench.passes.unguard_barriers import unguard_barriers
from workbench.passes.vectorize import vectorize
