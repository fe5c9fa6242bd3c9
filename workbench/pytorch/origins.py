"""Where each node of an FX graph came from: the user's line, and names for its result."""

import dis
import sys
import sysconfig
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from workbench.frontend.source_lines import describe

_LIBRARIES = tuple(
    str(folder)
    for folder in (Path(__file__).parents[1], Path(torch.__file__).parent, sysconfig.get_path("stdlib"))
)
SITE_PACKAGES = sysconfig.get_path("purelib")


class NodeOrigin(NamedTuple):
    """One call of a PyTorch function by the user's code. It may give several nodes."""

    line: str = ""  # as an error message quotes it
    function: str = ""  # such as "conv2d"
    module: str = ""  # the innermost of PyTorch's own modules that was running
    variables: tuple[str, ...] = ()  # those that the results are assigned to
    site: tuple[int, int] = (0, 0)  # the frame and the instruction that assign them
    is_backward: bool = False


def current_origin(function: Any, module_names: Mapping[int, str], outermost: CodeType) -> NodeOrigin:
    """The origin of a call that is being made now. Frames from `outermost` on are not part of the trace."""
    line, module, site = "", "", (0, 0)
    in_module = None  # PyTorch's own line, for a module that is traced with no code of the user's around it
    variables: tuple[str, ...] | None = None
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not outermost:
        code = frame.f_code
        if is_users(code.co_filename):
            line = line or describe((code.co_filename, frame.f_lineno))
            if variables is None:
                variables, site = _targets(code).get(frame.f_lasti, ()), (id(frame), frame.f_lasti)
        elif code.co_name == "forward" and not (module or line):
            module = module_names.get(id(frame.f_locals.get("self")), "")
            if not in_module and "self" in frame.f_locals:
                in_module = code.co_filename, frame.f_lineno
        frame = frame.f_back
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `.T`
        name = getattr(function.__self__, "__name__", "")
    line = line or describe(in_module)
    return NodeOrigin(line, name.strip("_").partition(".")[0], module, variables or (), site)


def node_names(nodes: Iterable[Node], taken: Collection[str]) -> dict[Node, str]:
    """Names for the nodes that the user's code held as tensors: a variable's, a module's or a function's.

    A variable that is assigned again and again, as `x` often is, says too little to be used.
    """
    held = {node: node.meta["held_as"] for node in nodes if "held_as" in node.meta}
    # In `y = self.block(x)`, only the last of the block's calls gives `y`.
    variables = {
        node: origin.variables[place]
        for (node, (origin, place)), (_, (following, _)) in pairwise(
            [*held.items(), (None, (NodeOrigin(), 0))]
        )
        if place < len(origin.variables) and (following is origin or following.site != origin.site)
    }
    uses = Counter(variables.values())
    unique = {node: name for node, name in variables.items() if uses[name] == 1 and name not in (*taken, "_")}
    return {node: unique.get(node) or origin.module or origin.function for node, (origin, _) in held.items()}


def is_users(filename: str) -> bool:
    """Whether a file is the user's, which includes a package of models that is built on PyTorch."""
    if filename.startswith(SITE_PACKAGES):
        return not filename.startswith(_LIBRARIES[:2])
    return not filename.startswith((*_LIBRARIES, "<frozen"))


@lru_cache(maxsize=1024)
def _targets(code: CodeType) -> dict[int, tuple[str, ...] | None]:
    """By an instruction's offset: the variables that its result is assigned to, or None if it is returned."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    targets: dict[int, tuple[str, ...] | None] = {}
    for place, (step, following) in enumerate(pairwise(steps)):
        count = following.argval if following.opname == "UNPACK_SEQUENCE" else 0
        stores = steps[place + 2 : place + 2 + count] if count else [following]
        names: list[str] = []
        for store in stores:
            if not store.opname.startswith(("STORE_FAST", "STORE_DEREF")):
                break
            pair = store.argval if isinstance(store.argval, tuple) else (store.argval,)
            names += pair[: store.opname.count("STORE")]
        for offset in range(step.offset, following.offset, 2):  # a frame may point into an inline cache
            targets[offset] = None if following.opname == "RETURN_VALUE" else tuple(names[: count or 1])
    return targets
