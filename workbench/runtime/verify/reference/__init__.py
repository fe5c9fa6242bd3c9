"""A program's result in NumPy, from its definition alone, and how far a right kernel may be from it."""

from workbench.runtime.verify.reference.tensors import ReferenceRun, reference
