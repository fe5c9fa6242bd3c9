"""Range checks: proofs that reads stay inside their tensors, and that Python's integers do not wrap."""
