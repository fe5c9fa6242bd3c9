"""Default schedules and search spaces, derived from a program's structure."""

from workbench.auto.spaces import default_schedule, derive
