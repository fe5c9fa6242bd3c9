"""Advice on a schedule: edits that its profile suggests, kept only if the cost model predicts a gain."""

from workbench.advice.adviser import Adviser
