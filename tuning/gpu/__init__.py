"""`python -m tuning.gpu`: everything that needs a GPU, in parts.

parts.py lists the parts and their cases, plan.py orders them from the records, and runner.py runs them.
report.py prints the records. Each other file has the cases of one or more parts.
"""
