"""Numbers and names as they stand in a sentence."""


def shortened(text: str, width: int = 140) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def scaled(amount: float, unit: str) -> str:
    power = next((power for power in (5, 4, 3, 2, 1) if amount >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"
