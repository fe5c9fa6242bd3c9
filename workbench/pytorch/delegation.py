"""What forward and backward programs share: `Program`'s methods, with the PyTorch code's own parameters."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.api import Program, Schedule
from workbench.api.choices import Choice
from workbench.errors import ArgumentError
from workbench.frontend.graph import Graph
from workbench.pytorch.calls import TorchCall
from workbench.pytorch.flat import FlatProgram, with_parameters
from workbench.runtime import ScheduledKernel
from workbench.targets import Target


class DelegatingProgram(Program):
    """A program that hands each kind of call to a `FlatProgram`, which it makes on demand."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        listed = [
            param
            for param in signature.parameters.values()
            if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD) and param.name != "out"
        ]
        super().__init__(with_parameters(name, self, listed))
        self.signature = signature
        self._choices: list[Any] = []  # what `use` was given, oldest first

    def __repr__(self) -> str:
        return f"<Program {self.name}{self.signature}, from PyTorch>"

    def flattened(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Sequence[Any], Any]:
        flat, call = self._resolve(args, named)
        return flat, flat.arguments(call.inputs.values()), {}

    def bind(self, /, *args: Any, **named: Any) -> tuple[Graph, tuple[Any, ...]]:
        flat, values, _ = self.flattened(args, named)
        return flat.bind(*values)

    def reference(self, /, *args: Any, **named: Any) -> Any:
        flat, values, _ = self.flattened(args, named)
        results = flat.reference(*values) if flat.result_count else ()
        return flat.structured((results,) if flat.returns_one else results)

    def auto_schedule(self, /, *args: Any, target: Target | str | None = None, **named: Any) -> Schedule:
        flat, values, _ = self.flattened(args, named)
        return flat.auto_schedule(*values, target=target)

    def kernel(self, /, *args: Any, target: Target | str | None = None, **named: Any) -> ScheduledKernel:
        flat, values, _ = self.flattened(args, named)
        return flat.kernel(*values, target=target)

    def use(self, choice: Any) -> Program:
        choice = choice.build() if isinstance(choice, Schedule) else choice
        kernel = getattr(choice, "best", choice)
        if not isinstance(kernel, Choice) or kernel.name != self.name:
            return super().use(choice)  # it says what is wrong
        self._used.add(kernel)  # so that a call that fits no kernel warns again
        self._choices = [*[old for old in self._choices if old is not choice], choice]
        for flat in self._flats():
            self._offer(flat, [choice])
        return self

    def _offer(self, flat: FlatProgram, choices: Sequence[Any]) -> FlatProgram:
        flat._used.speaker = self._used
        for choice in choices:
            if [param.name for param in getattr(choice, "best", choice).signature.params] == flat.names:
                flat.use(choice)
        return flat

    def _resolve(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[FlatProgram, TorchCall]:
        raise NotImplementedError

    def _flats(self) -> list[FlatProgram]:
        raise NotImplementedError

    def _call_of(self, args: Sequence[Any], named: Mapping[str, Any]) -> TorchCall:
        try:
            self.signature.bind(*args, **named)
        except TypeError as error:
            raise ArgumentError("call", self.name, str(error), f"call {self.name}{self.signature}") from None
        return TorchCall.of(self.name, self.signature, args, named)
