"""A program's result in NumPy, from its definition alone, with a bound on how far a right kernel may be off."""

from workbench.runtime.reference.tensors import evaluate_outputs, reference
