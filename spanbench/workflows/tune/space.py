"""Lists the settings that are worth trying, the likeliest first.

A build is a backend with a precision and options. Each build can run with other threads, workers
and batch sizes, and those are varied only around the candidates that lead.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from spanbench.agents.base import Backend
from spanbench.agents.choice import can_run
from spanbench.agents.lookup import backend_names, get_backend
from spanbench.conf.choices import Quantize, Scenario
from spanbench.conf.manifest import ANY_BACKEND
from spanbench.conf.registry import missing_modules
from spanbench.conf.settings import SETTINGS
from spanbench.conf.vary import OPTION
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.harness.protocol.preparation import Prepared
from spanbench.models.conversion import find_converter
from spanbench.models.reference import source_format
from spanbench.store.tuning import BATCH_KEY, MAX_BATCH_SIZE, Tried
from spanbench.workflows.run.environment import usable_cores
from spanbench.workflows.run.plan import Plan

Values = dict[str, str]
"""A candidate's searched settings, as `--vary` takes them."""

_MAX_BATCH_NS = 2e9
"""A batch that takes longer has long since filled the processor."""
_MAX_GPU_WORKERS = 2
_QUICK_START_S = 2
_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
_SHORT_NAMES = {BATCH_KEY: "batch"}


def may_calibrate(plan: Plan, backends: tuple[str, ...]) -> bool:
    """Return whether a candidate may need calibration data, before the model has been opened."""
    settings = plan.settings
    if plan.dataset == SYNTHETIC or plan.manifest.generation or settings.is_chosen("quantize"):
        return False
    if settings.dtype not in (None, "float32") or settings.device not in ("auto", "cpu"):
        return False
    names = backends or [name for name in _installed() if can_run(name, plan.manifest)]
    return any(Quantize.INT8_STATIC in get_backend(name).quantizes for name in names)


def _installed() -> list[str]:
    return [name for name in backend_names() if not missing_modules(get_backend(name).requires)]


class Space:
    """The candidates for one baseline. A setting that the user chose is the same in them all."""

    def __init__(
        self, plan: Plan, prepared: Prepared, backends: tuple[str, ...], calibrates: bool
    ) -> None:
        self._plan, self._prepared, self._calibrates = plan, prepared, calibrates
        settings, system = plan.settings, prepared.system
        self._on_cpu = system.model.device == "cpu"
        self._cores = usable_cores()
        self._backends = list(backends) or self._usable_backends()
        load = {
            "threads": plan.threads,
            "workers": settings.workers,
            BATCH_KEY: system.serving.max_batch_size,
        }
        fixed = {key for key in load if settings.is_chosen(key)}
        fixed |= {key for key in load if settings.scenario not in SETTINGS[key].scenarios}
        if system.model.model.batch_size:
            fixed.add(BATCH_KEY)
        self._load = {key: str(value) for key, value in load.items() if key not in fixed}
        self.baseline: Values = {"backend": system.backend} | self._load

    def name(self, values: Values) -> str:
        """Name a candidate by its backend, and by the settings that are not the baseline's."""
        words = [values["backend"]]
        for key, value in values.items():
            if key in ("dtype", "quantize"):
                words.append(value)
            elif key != "backend" and value != self.baseline.get(key):
                short = _SHORT_NAMES.get(key, key.removeprefix(OPTION))
                words.append(short if value == "true" else f"{short}={value}")
        return " ".join(words)

    def builds(self) -> list[Values]:
        """Return each build with the baseline's threads and batches, in the order to try them."""
        ranked = []
        for name in self._backends:
            backend = get_backend(name)
            is_likely = bool(backend.quantizes) or backend.start_up_s < _QUICK_START_S
            is_likely |= name == self.baseline["backend"]
            for precision in ({}, *self._precisions(backend)):
                for place, options in enumerate(({}, *self._options(backend))):
                    changes = bool(precision) + bool(options)
                    # Later options compile the model, which can take minutes.
                    rank = (2 * (not is_likely) + bool(precision) + 2 * place, changes)
                    ranked.append((rank, {"backend": name} | precision | options | self._load))
        return [values for _, values in sorted(ranked, key=lambda pair: pair[0])]

    @property
    def has_static_builds(self) -> bool:
        return any(each.get("quantize") == Quantize.INT8_STATIC for each in self.builds())

    def neighbours(
        self, candidate: Tried, bound_ns: float | None, checked_samples: int
    ) -> Iterator[Values]:
        """Yield the same build with another split of the cores, or another batch size.

        No batch grows beyond `checked_samples`, because the accuracy pass could not fill it.
        """
        values = candidate.settings
        largest = max(checked_samples, int(values.get(BATCH_KEY, 1)))
        batches = [{BATCH_KEY: n} for n in self._other_batches(candidate, bound_ns) if n <= largest]
        for change in [*self._other_splits(values), *batches]:
            yield values | {key: str(value) for key, value in change.items() if key in self._load}

    def _usable_backends(self) -> list[str]:
        own, settings = self._prepared.system.backend, self._plan.settings
        if settings.is_chosen("backend") or settings.python:
            # Only a child can see what another environment has installed.
            return [own]
        return [own, *(name for name in _installed() if name != own and self._suits(name))]

    def _suits(self, name: str) -> bool:
        manifest, settings, backend = self._plan.manifest, self._plan.settings, get_backend(name)
        if not can_run(name, manifest) or settings.quantize not in ("none", *backend.quantizes):
            return False
        own = get_backend(self._prepared.system.backend)
        if (settings.options.keys() & set(own.options)) - set(backend.options):
            return False
        source = manifest.source_for(name)
        if source is not manifest.sources.get(ANY_BACKEND) or not source:
            return True
        if source_format(source) != "factory":
            return True
        # Every framework takes factories, but this one's model belongs to the baseline's.
        converter = find_converter("factory", backend.formats)
        return bool(converter and set(own.requires[:1]) & set(converter.requires))

    def _precisions(self, backend: Backend) -> Iterator[Values]:
        settings = self._plan.settings
        if self._prepared.dtype != "float32" or settings.quantize is not Quantize.NONE:
            return
        if self._on_cpu and not settings.is_chosen("quantize"):
            modes = sorted(backend.quantizes, key=lambda mode: mode != Quantize.INT8_STATIC)
            usable = (mode for mode in modes if self._calibrates or mode != Quantize.INT8_STATIC)
            yield from ({"quantize": str(mode)} for mode in usable)
        if not settings.is_chosen("dtype"):
            native = _native_cpu_dtypes() if self._on_cpu else backend.faster_dtypes
            yield from ({"dtype": dtype} for dtype in backend.faster_dtypes if dtype in native)

    def _options(self, backend: Backend) -> Iterator[Values]:
        has_images = any(len(spec.shape) == 3 for spec in self._prepared.system.model.model.inputs)
        for options in backend.faster_options:
            is_free = not options.keys() & self._plan.settings.options.keys()
            if is_free and (has_images or not options.keys() & set(backend.image_options)):
                yield {OPTION + key: value for key, value in options.items()}

    def _other_splits(self, values: Mapping[str, str]) -> Iterator[dict[str, int]]:
        settings = self._plan.settings
        workers = int(values.get("workers", settings.workers))
        threads = int(values.get("threads", self._plan.threads))
        for count in _doublings(self._cores if self._on_cpu else _MAX_GPU_WORKERS):
            change = {"workers": count, "threads": max(1, self._cores // count)}
            if settings.scenario is Scenario.MULTI_STREAM:
                change[BATCH_KEY] = -(-self._query_size // count)
            has_cores = "threads" in self._load or count * threads <= self._cores
            if "workers" in self._load and count != workers and has_cores:
                yield change
        if self._on_cpu:
            yield from ({"threads": n} for n in reversed(_doublings(self._cores // workers)))

    def _other_batches(self, candidate: Tried, bound_ns: float | None) -> Iterator[int]:
        if BATCH_KEY not in self._load:
            return
        size, settings = int(candidate.settings[BATCH_KEY]), self._plan.settings
        largest = self._prepared.system.model.model.max_batch_size or MAX_BATCH_SIZE
        if settings.scenario is Scenario.MULTI_STREAM:
            largest = min(largest, self._query_size)
        elif not self._plan.manifest.generation:
            fitting = int(min(_MAX_BATCH_NS, bound_ns or _MAX_BATCH_NS) / (candidate.time_ns or 1))
            largest = min(largest, settings.concurrency or largest, max(size, fitting))
        sizes = (size // 4, size * 4, 1, size // 2, size * 2)
        yield from (each for each in sizes if 1 <= each <= largest)

    @property
    def _query_size(self) -> int:
        size: int = self._plan.loadgen.values["multi_stream_samples_per_query"]
        return size


def with_single_samples(values: Values) -> Values | None:
    return values | {BATCH_KEY: "1"} if BATCH_KEY in values else None


def _doublings(limit: int) -> list[int]:
    """Return 1, 2, 4 and so on, and then the limit."""
    return sorted({1, max(1, limit), *(2**power for power in range(limit.bit_length()))})


def _native_cpu_dtypes() -> tuple[str, ...]:
    """Without instructions for it, a lower precision is converted and runs slower."""
    with suppress(OSError):
        if _BFLOAT16_CPU_FLAGS & set(Path("/proc/cpuinfo").read_text().split()):
            return ("bfloat16",)
    return ()
