"""Advice: changes that a profile suggests, kept only if the cost model predicts a gain."""

from workbench.advice.adviser import Adviser
from workbench.advice.handwritten import CudaAdviser
