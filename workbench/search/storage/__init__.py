"""Keeping trials: Optuna studies in a journal file, resuming from them, and CSV tables of times."""
