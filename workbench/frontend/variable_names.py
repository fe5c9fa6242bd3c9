"""Finding out which of the user's Python variables hold which tensors."""

import inspect
import sys
from collections.abc import Callable
from itertools import compress
from operator import is_not
from types import FrameType
from typing import Any, NamedTuple

from workbench.ir import Buffer

_LIBRARIES = sys.stdlib_module_names | {"workbench", "numpy", "torch"}
_PROGRAMS = ("workbench.kernels", "workbench.course")  # our own programs count as a user's


class Holder(NamedTuple):
    """A variable that has held a tensor."""

    name: str
    depth: int  # 0 in the program's function, 1 in a helper that it calls, and -1 for a name given outright


class VariableNames:
    """Watches the local variables of the frames that run inside `root`.

    It looks before each operation, since a variable may be bound again afterwards. A frame that has returned
    keeps its variables while it is referred to, so it gets one last look.
    """

    def __init__(self, root: FrameType | None, buffer_of: Callable[[Any], Buffer | None]) -> None:
        self.holders: dict[Buffer, Holder] = {}
        self._root, self._buffer_of = root, buffer_of
        self._frames: dict[FrameType, dict[str, Any]] = {}  # outermost first, with their last seen variables

    def look(self) -> None:
        running = []
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._root:
            if _is_users(frame):
                running.append(frame)
            frame = frame.f_back
        running.reverse()
        returned = [(depth, frame) for depth, frame in enumerate(self._frames) if frame not in running]
        for depth, frame in returned:
            self._read(frame, depth)
        self._frames = {frame: self._read(frame, depth) for depth, frame in enumerate(running)}

    def close(self) -> None:
        """Let go of the frames, and with them of the user's objects."""
        self._root, self._frames = None, {}

    def offer(self, buffer: Buffer, holder: Holder) -> None:
        """The outermost frame wins, and in one frame the first variable."""
        if buffer not in self.holders or holder.depth < self.holders[buffer].depth:
            self.holders[buffer] = holder

    def withdraw(self, buffer: Buffer) -> None:
        """Forget who holds a buffer, since an assignment has given some tensors other contents."""
        self.holders.pop(buffer, None)
        self._frames = {frame: {} for frame in self._frames}

    def _read(self, frame: FrameType, depth: int) -> dict[str, Any]:
        """Note the variables that have changed since the last look, and return all of them."""
        code = frame.f_code
        ignored = {"_", *code.co_freevars}
        if depth:
            starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
            ignored.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred])
        now, before = dict(frame.f_locals), self._frames.get(frame, {})
        for name in compress(now, map(is_not, now.values(), map(before.get, now))):  # quick with thousands
            if (buffer := self._buffer_of(now[name])) and name not in ignored:
                self.offer(buffer, Holder(name, depth))
        return now


def _is_users(frame: FrameType) -> bool:
    """Whether the frame runs a user's function, other than a comprehension."""
    module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    is_library = module.partition(".")[0] in _LIBRARIES and not module.startswith(_PROGRAMS)
    return not is_library and (function == "<lambda>" or not function.startswith("<"))
