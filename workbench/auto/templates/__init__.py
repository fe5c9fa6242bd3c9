"""Schedule templates: for each kind of computation, a function that takes schedule steps and asks for knobs.

A new template is a file in this folder and a branch in `apply_template`. elementwise.py is the simplest.
"""

from workbench import ir
from workbench.auto.analysis import FusionGroup, volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.templates.all_pairs import AllPairs, schedule_all_pairs
from workbench.auto.templates.attention import Attention
from workbench.auto.templates.attention_tiles import schedule_attention
from workbench.auto.templates.contractions import Contraction
from workbench.auto.templates.convolutions import Convolution
from workbench.auto.templates.direct_convolutions import schedule_convolution, schedule_inside
from workbench.auto.templates.elementwise import schedule_elementwise
from workbench.auto.templates.long_rows import schedule_long_rows
from workbench.auto.templates.nested_reductions import NestedReductions, schedule_nested_reductions
from workbench.auto.templates.ragged import is_ragged, schedule_ragged
from workbench.auto.templates.reductions import schedule_reductions
from workbench.auto.templates.register_tiles import schedule_register_tiles
from workbench.auto.templates.row_sweeps import suits_one_thread
from workbench.auto.templates.scans import schedule_scan
from workbench.auto.templates.scatters import schedule_scatter
from workbench.auto.templates.stencil_tiles import Stencil
from workbench.auto.templates.stencils import schedule_stencil
from workbench.auto.templates.tensor_cores import schedule_tensor_cores
from workbench.auto.templates.tournaments import schedule_tournament
from workbench.auto.templates.transposes import crossing_reads, schedule_transpose
from workbench.auto.templates.warpgroup_tiles import chooses_wgmma, schedule_warpgroups
from workbench.auto.templates.wide_windows import schedule_wide_windows, wide_window


def apply_template(build: ScheduleBuilder, group: FusionGroup) -> None:
    """Schedule one launch with the first template that suits it."""
    root, is_alone = group.root, not (group.members or group.windowed)
    if group.positions:
        schedule_tournament(build, root, group.positions)
    elif isinstance(root.body, ir.Update):
        schedule_scatter(build, root, root.body)
    elif not ir.is_pointwise(root.body):
        schedule_scan(build, root)
    elif is_ragged(root):
        schedule_ragged(build, root)
    elif group.factored:
        schedule_long_rows(build, group)
    elif ir.nodes_of_kind(root.body, ir.Iterate) and is_alone and root.spatial and not root.reducing:
        schedule_elementwise(build, root)
    elif group.producer and (attention := Attention.around(root, group.producer)):
        schedule_attention(build, attention, group.producer)
    elif group.producer and (convolution := Convolution.of(group.producer)):
        schedule_inside(build, convolution, root, group.keeps_producer)
    elif group.inner and (nested := NestedReductions.of(root, group.inner, build.target)):
        schedule_nested_reductions(build, nested)
    elif build.may_stage and (contraction := Contraction.on_boxes(root, group.boxed) or Contraction.of(root)):
        if not (mma := contraction.matrix_instruction(build.target.capability)):
            schedule_register_tiles(build, contraction)
        elif contraction.suits_wgmma and chooses_wgmma(
            build, mma, volume([contraction.row]), contraction.operands
        ):
            schedule_warpgroups(build, contraction, mma)
        else:
            schedule_tensor_cores(build, contraction, mma)
    elif build.may_stage and (convolution := Convolution.direct(root)):
        schedule_convolution(build, convolution)
    elif build.may_stage and is_alone and (pairs := AllPairs.of(root)):
        schedule_all_pairs(build, pairs)
    elif build.may_stage and is_alone and (crossing := crossing_reads(root)):
        schedule_transpose(build, root, crossing)
    elif is_alone and (window := wide_window(root)):
        schedule_wide_windows(build, window)
    elif build.may_stage and not group.members and (stencil := Stencil.of(root, group.windowed)):
        schedule_stencil(build, stencil)
    elif group.members or (root.reducing and not suits_one_thread(group)):
        schedule_reductions(build, group)
    elif root.spatial:
        schedule_elementwise(build, root)
