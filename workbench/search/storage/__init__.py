"""Keeping trials, and reading them again: journals, studies and tables."""
