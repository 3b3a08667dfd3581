"""Decides and checks all that can be known about a run before its folder or any child exists."""

import math
from dataclasses import dataclass
from pathlib import Path

from spanbench.agents.base import ModelRequest
from spanbench.agents.choice import choose_backend
from spanbench.agents.lookup import check_options, require_installed
from spanbench.conf.choices import Mode, Rules, Scenario
from spanbench.conf.manifest import Manifest
from spanbench.conf.registry import load_plugin, registered
from spanbench.conf.settings import SETTINGS, RunSettings, settings_of
from spanbench.conf.source import Source
from spanbench.conf.user_conf import read_user_conf
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.harness.protocol.preparation import (
    NOT_FETCHED,
    BatchChoice,
    CalibrationRequest,
    DataChoice,
    ModelChoice,
    PrepareJob,
    QuantizeChoice,
)
from spanbench.harness.protocol.system import Serving
from spanbench.harness.protocol.wire import filled_from
from spanbench.harness.rules.load_settings import LoadGenSettings, resolve_rules
from spanbench.harness.supervisor.interpreter import find_interpreter
from spanbench.harness.supervisor.process import Listener, Supervisor
from spanbench.models.fetch import require_reader, require_trust, require_weights
from spanbench.models.reference import HUB_PREFIX, resolve_reference, source_format, with_hub_files
from spanbench.models.urls import TEXT_API
from spanbench.store import layout
from spanbench.store.cache_space import limit_bytes
from spanbench.workflows.run.environment import usable_cores
from spanbench.workflows.run.quantizing import with_quantization
from spanbench.workflows.run.served import as_served, with_served_task
from spanbench.workflows.run.task import complete_task

SERVER_BATCH_SIZE = 8
OFFLINE_BATCH_SIZE = 32
_SERVED_TIMEOUTS = 10
_EQUAL_ISSUE = "sample_concatenate_permutation"
_LOADED_COUNT = "performance_sample_count_override"


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start."""

    settings: RunSettings
    """The user's settings, with the values that the manifest and the defaults supply."""
    manifest: Manifest
    source: Source
    loadgen: LoadGenSettings
    notes: list[str]
    sample_seed: int | None = None
    """The seed that draws a subset of the samples. With None, a subset is the first ones."""

    @property
    def backend(self) -> str | None:
        """The backend, or None if it depends on what the model's factory returns."""
        return self.settings.backend

    @property
    def dataset(self) -> str:
        return self.settings.dataset or SYNTHETIC

    @property
    def threads(self) -> int:
        return self.settings.threads or 1

    @property
    def python(self) -> str | None:
        return str(self.settings.python) if self.settings.python else None

    @property
    def serving(self) -> Serving:
        settings, generation = self.settings, self.manifest.generation
        return filled_from(
            Serving,
            settings,
            generates=generation is not None,
            token_dtype=(generation and generation.response_dtype) or Serving.token_dtype,
            splits_at_end_of_data=settings.scenario is Scenario.OFFLINE
            and (settings.rules is Rules.MLPERF or self.loadgen.values[_EQUAL_ISSUE]),
        )

    def supervisor(self, logs: Path, scratch: Path, listener: Listener) -> Supervisor:
        # The client ends a stalled request itself, and sends an untimed one a few times.
        timeout_s = self.settings.timeout * (_SERVED_TIMEOUTS if self.source.url else 1)
        timeouts_s = timeout_s, max(self.settings.load_timeout, timeout_s if self.source.url else 0)
        return Supervisor(logs, scratch, listener, self.threads, *timeouts_s, self.python)

    def prepare_job(self, folder: Path, scratch: Path) -> PrepareJob:
        """Return the first child's job. A field of a request gets the setting of the same name."""
        settings = self.settings
        request = filled_from(ModelRequest, settings, model=NOT_FETCHED, threads=self.threads)
        calibration_dir = settings.calibration_dir and str(settings.calibration_dir.absolute())
        return PrepareJob(
            model=filled_from(ModelChoice, settings, source=self.source, request=request),
            data=self._data_choice(),
            batches=self._batch_choice(),
            calibration=self._calibration_request(),
            outputs_path=str(folder.absolute() / layout.OUTPUTS),
            scratch=str(scratch),
            quantizing=filled_from(QuantizeChoice, settings, calibration_dir=calibration_dir),
        )

    def _data_choice(self) -> DataChoice:
        settings, manifest = self.settings, self.manifest
        request = filled_from(
            DatasetRequest,
            settings,
            data_dir=str(settings.data_dir.absolute()) if settings.data_dir else None,
            recipe=manifest.preprocess.recipe,
            label_offset=manifest.label_offset,
            tokenizer=manifest.preprocess.tokenizer,
            generation=manifest.generation,
            detection=manifest.detection,
            text=manifest.text,
            padding=manifest.preprocess.padding,
            served_text=bool(self.source.url) and source_format(self.source) == TEXT_API,
        )
        return DataChoice(
            self.dataset,
            request,
            loaded_count=self._loaded_count(),
            is_scored=settings.mode is not Mode.PERFORMANCE,
            sample_seed=self.sample_seed,
        )

    def _loaded_count(self) -> int | None:
        """Return how many samples to load, which is 0 for all, or None if nobody has said."""
        count: int = self.loadgen.values[_LOADED_COUNT]
        # LoadGen reports 0 both for a rule that asks for all and for a model that has no rule.
        has_rule = self.settings.rules is Rules.MLPERF and self.manifest.benchmark
        return count if count or has_rule or self.loadgen.from_user(_LOADED_COUNT) else None

    def _batch_choice(self) -> BatchChoice:
        is_default = not self.settings.is_chosen("max_batch_size")
        growing = [Scenario.OFFLINE]
        if not self.source.url:
            growing += [Scenario.SERVER, Scenario.CONCURRENT]
        return BatchChoice(
            self.serving,
            fixed_size=self.manifest.batch_size,
            may_grow=is_default and self.settings.scenario in growing,
            may_shrink=is_default,
        )

    def _calibration_request(self) -> CalibrationRequest:
        values, has_rate = self.loadgen.values, self.loadgen.from_user("server_target_qps")
        return CalibrationRequest(
            self.settings.scenario,
            samples_per_query=values.get("multi_stream_samples_per_query", 1),
            server_qps=values["server_target_qps"] if has_rate else None,
            server_bound_ns=values.get("server_target_latency_ns"),
            tries_server_rate=self.settings.mode is not Mode.ACCURACY,
        )


def plan_run(asked: RunSettings, command: str = "run") -> Plan:
    """Resolve the settings that the user left out, or raise `InputError` if the run cannot work."""
    # A wrong cache limit is refused now, and not by the first child that stores something.
    limit_bytes()
    manifest = resolve_reference(asked.model)
    manifest = with_served_task(manifest, asked)
    settings = _with_manifest_values(asked, manifest, command)
    manifest, settings = complete_task(manifest, settings)
    if asked.model.startswith(HUB_PREFIX):
        manifest = with_hub_files(manifest)
    backend, source = choose_backend(manifest, settings.backend, settings.quantize)
    settings = settings.filled("model", backend=backend)
    require_weights(source)
    if settings.python:
        settings = settings.refined("default", python=Path(find_interpreter(settings.python)))
    _require_loadable(source, settings)

    user_conf = read_user_conf(settings.user_conf) if settings.user_conf else None
    generates = manifest.generation is not None
    settings = _without_unheeded(settings)
    loadgen, notes = resolve_rules(settings, manifest.name_in_rules, user_conf, generates)
    if settings.rules is Rules.MLPERF and (known := manifest.benchmark) and known.last_round:
        notes.append(f"MLPerf retired {known.name} on {known.dataset} after {known.last_round}")
    settings = with_quantization(_with_dataset(settings, notes))
    if settings.scenario is Scenario.CONCURRENT:
        settings = settings.filled("default", concurrency=1)
    if source.url:
        query_size = loadgen.values.get("multi_stream_samples_per_query", 1)
        settings = as_served(settings, generates, query_size, notes)
    else:
        settings = _with_threads(settings, notes)
    settings = settings.resolved("default", max_batch_size=_batch_size(settings, loadgen))
    notes = [*_notes_on_unheeded(asked, settings), *notes]
    # MLPerf's rules prescribe the first samples.
    sample_seed = loadgen.values["qsl_rng_seed"] if settings.rules is Rules.QUICK else None
    return Plan(settings, manifest, source, loadgen, notes, sample_seed)


def _with_manifest_values(settings: RunSettings, manifest: Manifest, command: str) -> RunSettings:
    declared = {name: v for name, v in manifest.settings.items() if name in settings_of(command)}
    own_scenario = declared.get("scenario", settings.scenario)
    if settings.is_given("scenario") and settings.scenario is not own_scenario:
        # Server's arrival rate and Offline's expected rate share a name, and nothing else.
        declared.pop("qps", None)
    settings = settings.filled("manifest", **declared)
    constants = manifest.settings.get("constants", {}) | settings.constants
    options = manifest.settings.get("options", {}) | settings.options
    settings = settings.refined("default", constants=constants, options=options)
    # `--input` may change some of the manifest's inputs. If it names another, it replaces them all.
    inputs = {spec.name: spec for spec in (*manifest.inputs, *settings.inputs)}
    if len(inputs) == len(manifest.inputs):
        return settings.refined("default", inputs=tuple(inputs.values()))
    return settings


def _require_loadable(source: Source, settings: RunSettings) -> None:
    model_format, path = source_format(source), source.hub or source.file or ""
    if settings.backend:
        check_options(settings.backend, settings.options)
    # With `--python`, only the first child can tell what that environment has installed.
    if settings.python is None:
        if settings.backend:
            require_installed(settings.backend)
        require_reader(model_format, path)
    require_trust(model_format, path, settings.trust_code)


def _without_unheeded(settings: RunSettings) -> RunSettings:
    """Reset each setting that has no effect in the chosen scenario."""
    unheeded = {
        name: declared.default
        for name, declared in SETTINGS.items()
        if settings.scenario not in declared.scenarios
    }
    if settings.scenario is Scenario.SINGLE_STREAM:
        unheeded["max_batch_size"] = 1
    return settings.resolved("default", **unheeded)


def _notes_on_unheeded(asked: RunSettings, resolved: RunSettings) -> list[str]:
    """Name the flags that are ignored. One that asks for what happens anyway needs no note."""
    return [
        f"{each.flag} is ignored in {resolved.scenario}; it applies to {', '.join(each.scenarios)}"
        for name, each in SETTINGS.items()
        if resolved.scenario not in each.scenarios
        if asked.is_given(name) and not resolved.is_given(name)
    ]


def _with_dataset(settings: RunSettings, notes: list[str]) -> RunSettings:
    name = settings.dataset or SYNTHETIC
    needs_data_dir = getattr(load_plugin("dataset", name), "needs_data_dir", None)
    if settings.data_dir and needs_data_dir is False:
        raise InputError(f"--data-dir: {name} reads no files; name the data with --dataset")
    if settings.mode is not Mode.PERFORMANCE and name not in registered("scorer"):
        raise InputError(
            f"{name} has no labels or no scorer; use --mode performance, "
            f"or a --dataset with labels: {', '.join(sorted(registered('scorer')))}"
        )
    has_no_files = needs_data_dir and not settings.data_dir and not settings.is_given("dataset")
    if has_no_files and settings.mode is Mode.PERFORMANCE:
        notes.append(f"using synthetic samples; give --data-dir to use {name}")
        return settings.resolved("default", dataset=SYNTHETIC)
    return settings.refined("default", dataset=name)


def _batch_size(settings: RunSettings, loadgen: LoadGenSettings) -> int:
    if settings.scenario is Scenario.MULTI_STREAM:
        samples: int = loadgen.values["multi_stream_samples_per_query"]
        # By default a query is split evenly, so that every worker has a part of it.
        return min(samples, settings.max_batch_size or math.ceil(samples / settings.workers))
    default = SERVER_BATCH_SIZE if settings.scenario.is_queued else OFFLINE_BATCH_SIZE
    return settings.max_batch_size or min(default, settings.concurrency or default)


def _with_threads(settings: RunSettings, notes: list[str]) -> RunSettings:
    cores = usable_cores()
    threads = settings.threads or max(1, cores // settings.workers)
    if (total := threads * settings.workers) > cores:
        notes.append(
            f"{total} threads in all will share {cores} cores; "
            "lower --threads or --workers unless that is what you are measuring"
        )
    return settings.refined("default", threads=threads)
