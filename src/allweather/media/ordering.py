"""Putting files in the order that their names tell."""

import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

# As Python prints them: 7, 0.125, -0.5 or 5e-05. In 12.30.15.25 only the last part is a fraction.
_NUMBER = re.compile(r"((?:(?<![^_=])-)?\d+(?:[.,]\d+(?![.,]?\d))?(?:e-0\d(?!\d))?)")


def natural_key(path: Path) -> tuple[list[str | int], str]:
    """Sorts paths as people do, by the whole numbers in them.

    >>> [path.name for path in sorted(map(Path, ["f10.mp4", "F2.mp4"]), key=natural_key)]
    ['F2.mp4', 'f10.mp4']
    """
    parts = re.split(r"(\d+)", path.as_posix().casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.as_posix()


def in_order(frames: Iterable[Path]) -> list[Path]:
    """Sorts the frames of one folder, whose names may hold counts or times.

    >>> [path.stem for path in in_order(map(Path, ["0.5.png", "0.125.png", "0.25.png"]))]
    ['0.125', '0.25', '0.5']
    >>> [path.stem for path in in_order(map(Path, ["3.10.png", "3.9.png", "3.11.png"]))]
    ['3.9', '3.10', '3.11']
    """
    parts = {path: _NUMBER.split(path.stem.casefold().replace(",", ".")) for path in frames}
    places = range(1, max(map(len, parts.values()), default=0), 2)
    counts = {i for i in places if _are_counts([p[i] for p in parts.values() if i < len(p)])}

    def key(path: Path) -> list[object]:
        return [_value(part, i in counts) if i % 2 else part for i, part in enumerate(parts[path])]

    return sorted(sorted(parts), key=key)


def _are_counts(numbers: list[str]) -> bool:
    """Says whether the numbers at one place in the names are counts, not times."""
    if all(number.startswith("-") and number[1:].isdecimal() for number in numbers):
        return True  # the hyphen is no sign
    tails = [tail for number in numbers if (tail := number.partition(".")[2])]
    if len(set(map(len, tails))) < 2:
        return False
    # Unpadded, a count may end in a zero, as in 3.10, and only a fraction may start with one.
    longer = [tail for tail in tails if len(tail) > 1]
    return any(tail.endswith("0") for tail in longer) and not any(t[0] == "0" for t in longer)


def _value(number: str, is_count: bool) -> list[Decimal]:
    parts = re.findall(r"\d+", number) if is_count else [number]
    return [Decimal(part) for part in parts]
