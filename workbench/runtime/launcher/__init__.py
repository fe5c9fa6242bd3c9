"""The one launcher: it checks a call's arguments, puts its arrays on the GPU, and launches.

`Kernel` calls it, and `runtime/export.py` copies it into each exported module. So it knows a kernel only as
plain data. Its modules import from the package only by `from ... import name`, and only from each other,
except for the errors and `load_cupy`, which module.py.template defines again.
"""
