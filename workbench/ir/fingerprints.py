"""A structural hash of IR. Hashing the printed text would confuse two variables that have one name."""

from __future__ import annotations

from hashlib import sha256
from typing import Any

from workbench.ir.dag import postorder
from workbench.ir.expressions import Checked, Expr
from workbench.ir.interning import Interned


def fingerprint(root: Any) -> str:
    """Hash expressions, buffers, plain values and tuples of these, names included, alike in every process."""
    numbers: dict[Interned, str] = {}
    digest = sha256()

    def text(part: Any) -> str:
        if isinstance(part, tuple):
            return f"({','.join(map(text, part))})"
        if not isinstance(part, Interned):
            return repr(part)
        if part not in numbers:
            # Operands come first, so that a long chain needs no deep recursion.
            nodes = postorder(part, lambda node: node not in numbers) if isinstance(part, Expr) else [part]
            for node in nodes:
                if node not in numbers:
                    # A check's last field only words its error, and stored studies have hashes without it.
                    fields = node.fields()[:-1] if isinstance(node, Checked) else node.fields()
                    digest.update(f"{type(node).__name__}{text(fields)};".encode())
                    numbers[node] = f"#{len(numbers)}"
        return numbers[part]

    digest.update(text(root).encode())
    return digest.hexdigest()[:32]
