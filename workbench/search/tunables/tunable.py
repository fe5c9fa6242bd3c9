"""`Tunable`: the interface between the tuner or the widget and the thing that is tuned."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from workbench import sim
from workbench.errors import ArgumentError, Error
from workbench.runtime import Kernel
from workbench.runtime.in_place_calls import Pair
from workbench.runtime.launcher.signature import Signature
from workbench.runtime.launcher.structs import put_together
from workbench.runtime.verify.oracles import Oracle
from workbench.search.space.knobs import Space
from workbench.search.trials import Trial
from workbench.targets import Target


class Tunable(ABC):
    """Something that builds a kernel from a configuration, with the arguments and the space of one search.

    A space turns `base(target)` into a "build", such as a schedule, which `kernel_of` turns into a kernel.
    The kernel predicts its own time.
    """

    signature: Signature  # which all its kernels have
    args: tuple[Any, ...]  # one for each parameter: arrays, specs and scalars
    own_space: Space | None  # the user's, with what it returns checked
    noun = "kernel"  # what reports call a build
    has_schedules = False  # whether builds are schedules, which the widget can edit and write out as Python
    has_costly_builds = False  # whether each build, and so each prediction, needs the compiler
    sanitizes = False  # whether kernels that could win on a GPU also run on the simulator, to find races
    in_place: frozenset[Pair] = frozenset()  # the (output, input) names that are one array when it is timed

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def title(self) -> str:
        """What reports call the search."""
        return self.name

    @property
    def call_args(self) -> list[Any]:
        """The arguments as a kernel takes them. In `args`, each field of a struct stands alone."""
        return put_together(self.signature, self.args)

    @property
    @abstractmethod
    def identity(self) -> tuple[str, str]:
        """A text and a hash that identify what is tuned. Only the text must stay the same across versions."""

    @abstractmethod
    def base(self, target: Target) -> Any:
        """The first argument of `space(base, knob)`."""

    @abstractmethod
    def kernel_of(self, build: Any, target: Target) -> Kernel:
        """The kernel for `target` of a build, or of a kernel made earlier. An illegal one raises wb.Error."""

    @abstractmethod
    def oracle(self, target: Target) -> Oracle:
        """The test inputs and the expected results. It is pickled for the workers."""

    @abstractmethod
    def default(self, target: Target) -> Any:
        """The build that candidates are compared with."""

    @abstractmethod
    def derived_space(self, target: Target) -> Space:
        """The space to search if the user gives none. Its default configuration gives `default`."""

    def use_out(self, out: Any) -> None:
        """Time the candidates as calls with this `out`, which holds some of the arguments themselves."""
        raise ArgumentError("tune", f"{self.name} with `out`", "it is not a program", "leave `out` out")

    def space(self, target: Target) -> Space:
        return self.own_space or self.derived_space(target)

    def check(self, kernel: Kernel) -> sim.Report:
        """One kernel's own `check`, with the arguments and the reference of the search."""
        return kernel.check(*self.call_args)

    def code_of(self, kernel: Any) -> tuple[Any, ...]:
        """Plain data that two kernels share only if they run the same code in the same way."""
        return kernel.source, kernel.launch_shapes

    def status_of(self, error: Error) -> str:
        """The status of a configuration that fails to build in this way, or "" if it is simply illegal."""
        return ""

    def unread_arguments(self, kernel: Any) -> frozenset[int]:
        """The positions of the arrays that neither this kernel nor the default one reads."""
        return frozenset()

    def at_other_sizes(self) -> list["Tunable"]:
        """The same computation at other symbolic sizes, where a kernel must be right too before it wins."""
        return []

    def caveats(self, trials: Sequence[Trial]) -> list[str]:
        """The reasons why the best of these trials could be wrong, although it passed."""
        return []

    # Saved steps rebuild a stored trial without its space. By default there are none.

    def steps_of(self, build: Any) -> str:
        """Text from which `restore` gives this build again."""
        return ""

    def is_restorable(self, kernel: Any) -> bool:
        """Whether its steps alone give the same kernel."""
        return False

    def cache_key(self, build: Any) -> str:
        """Text that two builds share only if their kernels are the same, or "" if only lowering can tell."""
        return ""

    def restore(self, steps: str) -> Any:
        raise ArgumentError(
            "rebuild", self.name, "it has no saved steps", "pass the `space` that it came from"
        )

    # Smaller problems stand in for one that is too large to simulate. By default there are none.

    def oracle_for(self, args: tuple[Any, ...]) -> Oracle | None:
        """The oracle of the same computation on arguments of other sizes, if it takes them."""
        return None

    def resized(self, kernel: Kernel, oracle: Oracle) -> Kernel:
        """The same configuration at the size of an oracle from `oracle_for`."""
        raise NotImplementedError

    def fault_at_full_size(self, kernel: Kernel) -> str:
        """A failure status for a fault that smaller sizes would hide, such as index overflow, or ""."""
        return ""
