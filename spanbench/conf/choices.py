"""The settings that take one of a few names, and the spellings accepted for them."""

import re
from enum import StrEnum
from typing import Self

from spanbench.errors import InputError, unknown_name


def _bare(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


class Choice(StrEnum):
    """An enum that the user chooses from by name."""

    @classmethod
    def aliases(cls) -> dict[str, str]:
        """Return the other accepted spellings, each with the value that it stands for."""
        return {}

    @classmethod
    def parse(cls, name: str) -> Self:
        """Match `name` in any letter case, with or without hyphens."""
        spellings = {member.value: member.value for member in cls} | cls.aliases()
        for spelling, value in spellings.items():
            if _bare(spelling) == _bare(name):
                return cls(value)
        what = re.sub(r"(?<=.)([A-Z])", r" \1", cls.__name__).lower()
        raise InputError(unknown_name(what, name, [member.value for member in cls]))


class Scenario(Choice):
    SINGLE_STREAM = "SingleStream"
    MULTI_STREAM = "MultiStream"
    SERVER = "Server"
    OFFLINE = "Offline"
    CONCURRENT = "Concurrent"
    """This is not one of MLPerf's. It keeps a fixed number of requests in flight."""

    @property
    def in_loadgen(self) -> "Scenario":
        """Concurrent takes its requests from one Offline query."""
        return Scenario.OFFLINE if self is Scenario.CONCURRENT else self

    @property
    def is_queued(self) -> bool:
        """Whether queries of one sample wait in a queue, from which batches are filled."""
        return self in (Scenario.SERVER, Scenario.CONCURRENT)


class Mode(Choice):
    PERFORMANCE = "performance"
    ACCURACY = "accuracy"
    BOTH = "both"


class Rules(Choice):
    QUICK = "quick"
    MLPERF = "mlperf"


class Dtype(Choice):
    FLOAT32 = "float32"
    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT64 = "float64"

    @classmethod
    def aliases(cls) -> dict[str, str]:
        return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


class Quantize(Choice):
    NONE = "none"
    INT8_DYNAMIC = "int8-dynamic"
    INT8_STATIC = "int8-static"


def storage_dtype(dtype: str | None) -> str | None:
    """Return the type that values are stored in. TF32 is only a way to multiply float32 values."""
    return "float32" if dtype == "tf32" else dtype


class Delegate(Choice):
    """The set of kernels that runs an ExecuTorch program's operators."""

    XNNPACK = "xnnpack"
    PORTABLE = "portable"


class Protocol(Choice):
    OTLP_HTTP = "otlp-http"
    OTLP_GRPC = "otlp-grpc"
    ZIPKIN = "zipkin"

    @classmethod
    def aliases(cls) -> dict[str, str]:
        """Accept the values of `OTEL_EXPORTER_OTLP_PROTOCOL`."""
        return {"http/protobuf": "otlp-http", "grpc": "otlp-grpc"}


class TraceFormat(Choice):
    CHROME = "chrome"
    OTLP_JSON = "otlp-json"
    SDK_JSON = "sdk-json"


class TraceLevel(Choice):
    """How much is traced. Each level includes those before it."""

    NONE = "none"
    APPLICATION = "application"
    MODEL = "model"
    FRAMEWORK = "framework"
    LIBRARY = "library"
    SYSTEM = "system"
    HARDWARE = "hardware"
    FULL = "full"

    @classmethod
    def aliases(cls) -> dict[str, str]:
        """Accept MLHarness's names for the levels."""
        return {f"{level.value}_trace": level.value for level in cls} | {
            "no_trace": "none",
            "ml_library_trace": "library",
            "system_library_trace": "system",
        }

    def includes(self, other: "TraceLevel") -> bool:
        order = list(TraceLevel)
        return order.index(self) >= order.index(other)
