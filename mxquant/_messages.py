"""Wording that summaries and errors share."""

import re
from collections.abc import Iterable


def listing(names: Iterable[str]) -> str:
    """Up to three names in full, or the first two and how many more there are."""
    names = list(names)
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def lines_by_reason(prefix: str, reasons: dict[str, str]) -> list[str]:
    """A line for each distinct reason, with the names that it applies to."""
    return [
        f"{prefix} {listing(name for name in reasons if reasons[name] == reason)}: {reason}"
        for reason in dict.fromkeys(reasons.values())
    ]


def type_name(config: object) -> str:
    """What to call an argument that should have been a config. People often pass the class itself."""
    if isinstance(config, type):
        return f"the class {config.__name__}; call it"
    return type(config).__name__ + simulation_note(config)


def simulation_note(value: object) -> str:
    """A sentence to append to an error that refuses `value`, if it is a CustomFormat; otherwise ""."""
    note = ". A CustomFormat is for simulation only, and has no packed form; pass it to fake_quantize or simulate"
    return note if type(value).__name__ == "CustomFormat" else ""


def format_bytes(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def parse_bytes(text: str) -> int:
    """The number of bytes in a size such as "100MB" or "1.5 GiB"."""
    match = re.fullmatch(r"(\d{0,15}\.?\d{1,15}) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size, such as 100MB, 1.5GB or 900MiB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
