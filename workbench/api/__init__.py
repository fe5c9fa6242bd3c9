"""The Program and Schedule that users hold."""

from workbench.api.program import Program, program
from workbench.api.schedule import Schedule
