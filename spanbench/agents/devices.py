"""Turning `--device` into one device, for the backends that can count theirs."""

from collections.abc import Callable

from spanbench.errors import InputError


def choose_device(asked: str, framework: str, count: Callable[[str], int]) -> tuple[str, int]:
    """The kind and the number. `count` gives how many devices of a kind the framework can use."""
    if asked == "auto":
        asked = "cuda" if count("cuda") else "cpu"
    kind, _, number = asked.partition(":")
    if kind != "cpu" and int(number or 0) >= (found := count(kind)):
        devices = f"{found or 'no'} {kind.upper()} device{'' if found == 1 else 's'}"
        fix = (
            f"{kind}:0"
            if found
            else f"cpu, or check its driver and that it is a {kind.upper()} build"
        )
        raise InputError(f"--device {asked}: {framework} finds {devices}; use --device {fix}")
    return kind, int(number or 0)


def device_name(kind: str, number: int) -> str:
    return "cpu" if kind == "cpu" else f"{kind}:{number}"


def require_cuda_for_tf32(dtype: str | None, kind: str) -> None:
    if dtype == "tf32" and kind != "cuda":
        raise InputError("tf32 exists only on CUDA devices; use --dtype float32")
