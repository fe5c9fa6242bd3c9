"""Counting and tracing the memory accesses of a launch, without computing its results."""
