"""The problems of a KernelBench checkout, at full size or shrunk. Loading one runs its Python file."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

SMALL_WORK = 3_000_000  # FLOPs, with 16 for each element of the inputs, weights and results
SMALLEST_SIZE = 3  # so that strides, windows and paddings mostly stay as they are


@dataclass(frozen=True)
class Problem:
    """A file that defines `Model`, `get_init_inputs` and `get_inputs`."""

    id: str  # such as "L1_50"
    path: Path

    @property
    def name(self):
        return self.path.stem.partition("_")[2].strip("_")

    def instantiate(self, device, sizes=None):
        """The model and its inputs. `sizes` maps whole numbers outside the model's code to smaller ones."""
        tree = _Resizer(sizes or {}).visit(ast.parse(self.path.read_text("utf-8")))
        names = {"__name__": self.id}
        exec(compile(ast.fix_missing_locations(tree), str(self.path), "exec"), names)
        torch.manual_seed(0)
        with torch.device(device):
            return names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()

    def small_sizes(self):
        """Halve one size after another, while PyTorch still accepts the problem, until it is small."""
        resizer = _Resizer({})
        resizer.visit(ast.parse(self.path.read_text("utf-8")))
        sizes = {size: size for size in sorted(resizer.seen)}
        work = self._work(sizes)
        while work > SMALL_WORK:
            # The largest first, but so that those that began larger stay somewhat larger.
            order = [size for size in sizes if sizes[size] >= 2 * SMALLEST_SIZE]
            order.sort(key=lambda size: -sizes[size] / size**0.25)
            # Sizes that depend on each other, such as channels and groups, may only shrink together.
            groups = [*([size] for size in order), *(order[:n] for n in range(2, len(order) + 1))]
            steps = [sizes | {size: sizes[size] // 2 for size in group} for group in groups]
            # Sizes become equal only as a last resort: that hides a mix-up of axes, or leaves groups of one.
            for smaller in sorted(steps, key=lambda step: len(set(step.values())) < len(set(sizes.values()))):
                if (less := self._work(smaller)) < work:
                    sizes, work = smaller, less
                    break
            else:
                break
        return sizes

    def _work(self, sizes):
        try:
            model, inputs = self.instantiate("meta", sizes)
            flops, tensors = measure(model, inputs)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return float("inf")
        counts = [tensor.numel() for tensor in tensors]
        return flops + 16 * sum(counts) if all(counts) else float("inf")


class _Resizer(ast.NodeTransformer):
    """Replaces whole numbers, and formulas of them such as `2048 * 2`, everywhere but in classes."""

    def __init__(self, sizes):
        self.sizes, self.seen = sizes, set()

    def visit_ClassDef(self, node):
        return node

    def visit_BinOp(self, node):
        if not re.fullmatch(r"[\d\s+*()-]+", text := ast.unparse(node)):
            return self.generic_visit(node)
        return self.visit_Constant(ast.Constant(eval(text)))

    def visit_Constant(self, node):
        if type(node.value) is not int:
            return node
        self.seen.add(node.value)
        return ast.Constant(self.sizes.get(node.value, node.value))


def measure(model, inputs):
    """The FLOPs of the model's products and convolutions, and its inputs, weights and results."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        results = model(*inputs)
    leaves = pytree.tree_leaves([inputs, list(model.parameters()), list(model.buffers()), results])
    return counter.get_total_flops(), list(filter(torch.is_tensor, leaves))


def problems(checkout, ids=()):
    """Those of levels 1 and 2, in order. An id is one such as L1_50, or L1 for a whole level."""
    found = [
        Problem(f"L{level}_{path.stem.partition('_')[0]}", path)
        for level in (1, 2)
        for path in sorted(
            Path(checkout).glob(f"**/level{level}/[0-9]*.py"),
            key=lambda path: int(path.stem.partition("_")[0]),
        )
    ]
    if not found:
        raise SystemExit(f"{checkout} has no level1/ or level2/: pass a checkout of KernelBench")
    if unknown := set(ids) - {"L1", "L2", *(problem.id for problem in found)}:
        raise SystemExit(f"no problem has the id {min(unknown)}: ids look like L1_50")
    return [problem for problem in found if not ids or problem.id in ids or problem.id[:2] in ids]
