"""Default schedules and search spaces, derived from a program's structure."""

from workbench.auto.selection import default_schedule, derive, schedule_with
