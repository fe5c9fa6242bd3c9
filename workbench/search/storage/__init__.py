"""Keeping trials: Optuna studies in a journal file, resuming from them, and tables of recorded times."""
