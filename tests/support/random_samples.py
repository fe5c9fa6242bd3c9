"""A random program with its data, and the checks of a kernel against it."""

from dataclasses import dataclass, replace

import numpy as np

import workbench as wb
from workbench.ir.dtypes import DATA_TYPES
from workbench.runtime import reference


@dataclass
class Sample:
    """A program with its arguments. `specs` are what it is built for, and may be symbolic."""

    text: str
    specs: list
    arrays: list
    depth: int = 0  # of a tensor-core instruction, if it is a product C that can be scheduled for one
    is_attention: bool = False
    is_tiled: bool = False  # whether most of its rows suit bulk copies
    is_long: bool = False  # too long to simulate under a careless schedule
    indices: tuple = ()  # the places of the arguments that hold indices or bounds

    def __post_init__(self):
        scope = {}
        exec(self.text, {"wb": wb, "np": np}, scope)
        self.program = wb.program(scope["program"])

    def check(self, kernel, as_ptx=False):
        """Check the kernel's IR, or with `as_ptx` what NVRTC makes of its CUDA."""
        # The simulator takes host arrays to be aligned, so ask for the variant for those that are not.
        inputs = zip(kernel.graph.params, self.arrays)
        names = [p.name for p, each in inputs if isinstance(each, np.ndarray) and each.ctypes.data % 16]
        variant = kernel.variant_for_misaligned(frozenset(names))
        if as_ptx:
            assert "serializ" not in (log := variant.compile().log), log  # as ptxas may do to wgmma
        try:
            return (variant.with_source(variant.source) if as_ptx else variant).check(*self.arrays)
        except wb.KernelError as error:
            if "could be judged" not in error.reason:
                raise
            return None  # the program overflows on its data, which is no fault of the schedule

    def check_with_bad_index(self, kernel, random):
        """With one wild index or bound, a kernel may raise or be right, but must stay inside its arrays."""
        places = [place for place in self.indices if self.arrays[place].size]
        if not places:
            return
        arrays, place = list(self.arrays), random.choice(places)
        arrays[place], limits = arrays[place].copy(), np.iinfo(arrays[place].dtype)
        wild = [-100, -1, 50, 100, *([limits.min, limits.max] if limits.bits != 16 else [])]
        arrays[place].flat[random.randrange(arrays[place].size)] = max(random.choice(wild), limits.min)
        if _meets_bad_index(lambda: reference(kernel.graph, arrays)):
            _meets_bad_index(lambda: kernel.simulate(*arrays))  # it need not compute what nothing reads
        else:
            replace(self, arrays=arrays).check(kernel)

    def __str__(self):
        return f"{self.text}\n# built for {self.specs}, run on {[np.shape(each) for each in self.arrays]}"


def _meets_bad_index(run):
    try:
        run()
    except wb.KernelError as error:
        if getattr(error, "kind", "") != "index" and not error.reason.startswith("an index into"):
            raise
        return True
    return False


def random_data(generator, shape, dtype, has_specials=False):
    """Small whole numbers: sums are exact, so one lost term shows, and there are ties for argmax."""
    kind = DATA_TYPES[dtype]
    values = generator.integers(-3 if kind.kind in "if" else 0, 2 if dtype == "bool" else 5, shape)
    array = np.array(values, kind.numpy)
    if has_specials and kind.is_float and array.size:
        array.flat[generator.integers(0, array.size, 3)] = [np.nan, np.inf, np.nan]
    if generator.random() < 0.05:  # a view that starts one element past an aligned address
        array = np.concatenate([np.zeros(1, array.dtype), array.ravel()])[1:].reshape(array.shape)
    return array
