"""The faults that the simulator finds, and the lines of source that they point to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.display import Displayed
from workbench.errors import KernelError
from workbench.sim.lanes import Thread
from workbench.wording import shortened

_WGMMA_WAIT = "wgmma.commit_group and then a wgmma.wait_group that covers it"
_STORE_WAIT = "cp.async.bulk.commit_group and then cp.async.bulk.wait_group.read, in the thread that stored"
# For Hopper's asynchronous instructions, which have the same names in CUDA and in PTX.
ASYNC_FIXES = {
    "copy in flight bulk": "wait for the copy's mbarrier first, with the parity of the phase that the copy "
    "reports to. That phase must expect the bytes of all its copies",
    "copy in flight at the end bulk": "wait for every copy's mbarrier before the block ends, or start no "
    "copy past the last tile",
    "copy in flight at the end by a store": f"before the block ends, put {_STORE_WAIT}",
    "copy in flight at the end by wgmma": f"before the block ends, put {_WGMMA_WAIT}",
    "tile in use by wgmma": f"before the tile is refilled, put {_WGMMA_WAIT}, and after those a barrier or "
    "an arrival at an mbarrier that the writer waits for",
    "tile in use by a store": f"before the tile is written again, put {_STORE_WAIT}, and then a barrier",
    "wgmma in flight": f"before the register is used, put {_WGMMA_WAIT}",
    "missing fence wgmma": "put wgmma.fence before the first wgmma, and after any other use of its registers",
    "missing fence proxy": "put fence.proxy.async between the writes and the barrier that follows them",
    "misaligned shared tile": "start the tile on a 1,024-byte boundary, as __align__(1024) does",
    "misaligned bulk": "make a bulk copy's size, its address, and the bytes before its box in a row "
    "multiples of 16",
    "divergent warp group": "give the block whole warpgroups of 128 threads, and let all of a warpgroup run "
    "each wgmma instruction, with the same descriptors",
    "uninitialized mbarrier": "let one thread run mbarrier.init, and put a barrier after that",
    "registers": "go up with setmaxnreg.inc and down with .dec, to a multiple of 8 from 24 to 256",
    "never finishes registers": "take no more registers than the block's other warps give back",
    "never finishes bytes": "make expect_tx give the bytes of all the phase's copies, with what lies beyond "
    "a tensor's edges",
    "never finishes arrivals": "initialize the mbarrier with the number of arrivals that each phase gets",
    "never finishes parity": "wait with parity 0 for an mbarrier's first phase, and flip it for each later "
    "one. Check that the threads which should arrive get there",
}
FIXES = ASYNC_FIXES | {
    "race": "put a barrier between the two (insert_barriers and unguard_barriers place them), "
    "or give each element to one thread",
    "out of bounds": "guard the access, so that threads past the end skip it",
    "misaligned": "use a narrower access, or pad the rows to a multiple of its width",
    "uninitialized": "write the element before it is read",
    "never written": "make the loops and the launch cover the whole output",
    "divergent barrier": "move the barrier out of the condition, as unguard_barriers does",
    "divergent warp": "move it out of the condition, so that all 32 threads of a warp take part",
    "overflow": "build with index_bits=64, or leave index_bits out",
    "index": "keep the indices within the tensor",
    "copy in flight": "wait for the copy's group, and pass a barrier before other threads use it",
}


class Fault(KernelError, Displayed):
    """A kernel bug that the simulator found. `kind` says which sort, and `line` is a line of its source."""

    kind: str = ""
    buffer: str | None = None
    scope: str | None = None  # the buffer's: "global", "shared", "local" and so on
    element: tuple[int, ...] | None = None
    threads: tuple[Thread, ...] = ()
    line: int | None = None
    other_line: int | None = None  # of the earlier access in a race
    source: str = ""  # the text that `line` counts in: the kernel's, or that of one of the user's headers
    other_source: str = ""


@dataclass(frozen=True)
class SourceMap:
    """Where a kernel's sites are in its source. A site is the number of a statement or an instruction."""

    kernel: str
    sites: int  # how many there are
    locate: Callable[[int], tuple[int, str]]  # a site's line number, and the code on that line
    fixes: Mapping[str, str] = field(default_factory=lambda: FIXES)  # by kind, or by kind and case
    language: str = "CUDA"
    text_of: Callable[[int], str] = lambda site: ""  # the whole file that a site is in

    def line(self, site: int) -> int:
        return self.locate(site)[0]

    def fault(self, kind: str, reason: str, site: int | None, case: str = "", /, **details: Any) -> Fault:
        """A fault at a site. `case` picks a more specific fix, and `details` are further attributes of it."""
        line, code = (None, "") if site is None else self.locate(site)
        where = "" if line is None else f"line {line} of the {self.language}: {shortened(code)}"
        fix = self.fixes.get(f"{kind} {case}") or self.fixes[kind]
        fault = Fault("run", repr(self.kernel), reason, fix, where)
        vars(fault).update(details, kind=kind, line=line, source="" if site is None else self.text_of(site))
        return fault
