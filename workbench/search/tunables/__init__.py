"""What the tuner and the widget work on: anything that builds a kernel from a configuration.

tunable.py has the interface, program.py and code.py implement it, and registry.py picks one for an object.
"""
