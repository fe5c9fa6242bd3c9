"""Schedule templates: for each kind of computation, a function that takes schedule steps and asks for knobs.

A new template is a file in this folder and a branch in `apply_template`. elementwise.py is the simplest.
"""

from workbench.auto.analysis import FusionGroup
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.templates.contractions import Contraction
from workbench.auto.templates.convolutions import Convolution
from workbench.auto.templates.direct_convolutions import schedule_convolution
from workbench.auto.templates.elementwise import is_long, schedule_elementwise
from workbench.auto.templates.reductions import schedule_reductions, suits_one_thread
from workbench.auto.templates.register_tiles import schedule_register_tiles
from workbench.auto.templates.stencils import schedule_stencil, windowed_tensors
from workbench.auto.templates.tensor_cores import schedule_tensor_cores
from workbench.auto.templates.transposes import crossing_reads, schedule_transpose


def apply_template(build: ScheduleBuilder, group: FusionGroup) -> None:
    """Schedule one launch with the first template that suits it."""
    root = group.root
    reused = windowed_tensors(root) if build.may_stage else []
    is_long_filter = reused and is_long(root)
    if group.producer and (convolution := Convolution.of(group.producer)):
        schedule_convolution(build, convolution, root)
    elif build.may_stage and (contraction := Contraction.of(root)):
        if instruction := contraction.matrix_instruction(build.target.capability):
            schedule_tensor_cores(build, contraction, instruction)
        else:
            schedule_register_tiles(build, contraction)
    elif build.may_stage and (convolution := Convolution.direct(root)):
        schedule_convolution(build, convolution, root)
    elif group.members or (root.reducing and not suits_one_thread(group) and not is_long_filter):
        schedule_reductions(build, group)
    elif build.may_stage and (crossing := crossing_reads(root)):
        schedule_transpose(build, root, crossing)
    elif reused:
        schedule_stencil(build, root, reused)
    elif root.spatial:
        schedule_elementwise(build, root)
