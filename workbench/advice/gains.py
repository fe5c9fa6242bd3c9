"""Whether a predicted gain is worth advising, and the words for it."""

from workbench.cost_model.diagnosis import LEAST_GAIN
from workbench.wording import duration


def is_gain(new_ms: float, old_ms: float) -> bool:
    return LEAST_GAIN * new_ms <= old_ms


def gain_words(new_ms: float, old_ms: float, hedge: str = "") -> str:
    return f"predicted time falls from {duration(old_ms)} to {hedge}{duration(new_ms)}"
