"""Format numbers with their units, for people to read."""

import json

from spanbench.analysis.table import Cell, Unit

_UNITS_OF_NAMES = {"_bytes": Unit.BYTES, "_ns": Unit.NS, "_latency": Unit.NS}
"""LoadGen's bounds on tokens, such as `ttft_latency`, are in ns."""


def significant(value: float) -> str:
    """Format with at least three significant digits. Only a tiny value gets an exponent."""
    for decimals, from_value in enumerate((99.95, 9.995, 0.9995, 0.09995)):
        if value >= from_value:
            return f"{value:,.{decimals}f}"
    return f"{value:.3g}"


def duration_ns(value_ns: float) -> str:
    for unit, unit_ns in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if value_ns >= 0.9995 * unit_ns:
            return f"{significant(value_ns / unit_ns)} {unit}"
    return f"{value_ns:.0f} ns"


def rough_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def size_bytes(value: float) -> str:
    return scaled(value, "B")


def scaled(value: float, unit: str) -> str:
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:
            return f"{significant(value / size)} {prefix}{unit}"
    return f"{value:.0f} {unit}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def setting_text(name: str, value: object) -> str:
    """Format the value of a setting or a fact, in the unit that its name ends with, if any."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={setting_text(key, item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(setting_text(name, item) for item in value)
    for ending, unit in _UNITS_OF_NAMES.items():
        if name.endswith(ending) and isinstance(value, int | float):
            return format_cell(value, unit)
    return value if isinstance(value, str) else json.dumps(value)


def format_cell(value: Cell, unit: Unit) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return value
    if value < 0:
        size = format_cell(-value, unit)
        return size if size.startswith("<") else f"-{size}"
    match unit:
        case Unit.COUNT:
            return f"{value:,.0f}"
        case Unit.NUMBER:
            return significant(value)
        case Unit.RATIO:
            return f"{value:.3f}x"
        case Unit.SHARE:
            return percent(value)
        case Unit.NS:
            return duration_ns(value)
        case Unit.BYTES | Unit.BYTES_PER_S | Unit.FLOPS | Unit.FLOPS_PER_S:
            return scaled(value, unit.replace("bytes", "B").replace("flop", "FLOP"))
    return str(value)
