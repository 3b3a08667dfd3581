"""Numbers as people read them."""


def significant(value: float) -> str:
    """At least three significant digits, and no exponent."""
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
    return f"{value / 1e9:.2f} GB" if value >= 1e9 else f"{value / 1e6:.0f} MB"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
