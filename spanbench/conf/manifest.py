"""The TOML description of a model. The built-in models are manifests in `manifests/`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, ValidationError

from spanbench.conf.benchmarks import BENCHMARKS, Benchmark
from spanbench.conf.choices import Scenario
from spanbench.conf.declaration import Role
from spanbench.conf.inputs import ARRAY_SUFFIX, InputSpec
from spanbench.conf.paths import built_in_manifests, user_path
from spanbench.conf.settings import SETTINGS, names_with
from spanbench.conf.source import Source
from spanbench.conf.tasks import Detection, Generation, TextOptions
from spanbench.conf.text_files import read_toml
from spanbench.conf.validation import Checked, first_problem
from spanbench.errors import InputError, unknown_name

ANY_BACKEND = "default"


class Preprocess(Checked):
    recipe: str | None = None
    tokenizer: str | None = None
    padding: StrictBool | None = None


class AccuracyTarget(Checked):
    """MLPerf's accuracy target: a fraction of the reference score on the whole data set."""

    metric: str
    reference: Annotated[float, Field(gt=0)]
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.99
    samples: Annotated[StrictInt, Field(gt=0)] | None = None


def _listed(tables: Any) -> Any:
    return [tables] if isinstance(tables, dict) else tables


class Manifest(Checked):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    sources: Annotated[dict[str, Source], Field(min_length=1)]
    batch_size: Annotated[StrictInt, Field(gt=0)] | None = None
    preprocess: Preprocess = Preprocess()
    label_offset: StrictInt = 0
    conf_name: str | None = None
    generation: Generation | None = None
    detection: Detection | None = None
    text: TextOptions | None = None
    accuracy_target: Annotated[tuple[AccuracyTarget, ...], BeforeValidator(_listed)] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    """The checked values of the settings with `Role.IN_MANIFEST`. The file has them at the top."""

    @property
    def dataset(self) -> str | None:
        return self.settings.get("dataset")

    @property
    def inputs(self) -> tuple[InputSpec, ...]:
        return tuple(self.settings.get("inputs", ()))

    @property
    def name_in_rules(self) -> str:
        """The model's name in LoadGen's rules and in user.conf."""
        if known := BENCHMARKS.get(self.conf_name or ""):
            return known.conf_name
        return self.conf_name or self.name

    @property
    def benchmark(self) -> Benchmark | None:
        """The MLPerf benchmark whose rules apply. `conf_name` may give either of its names."""
        known = BENCHMARKS.get(self.conf_name or self.name)
        return known if known and known.conf_name == self.name_in_rules else None

    def source_for(self, backend: str) -> Source | None:
        return self.sources.get(backend) or self.sources.get(ANY_BACKEND)

    @property
    def main_source(self) -> Source:
        """The source whose tokenizer and configuration apply when no backend has been chosen."""
        return self.sources.get(ANY_BACKEND) or next(iter(self.sources.values()))


_TOP_LEVEL_FIELDS = [
    *(name for name in Manifest.model_fields if name != "settings"),
    *names_with(Role.IN_MANIFEST),
]
_FIELD_NAMES = [
    "base",
    *_TOP_LEVEL_FIELDS,
    *(name for part in (Preprocess, AccuracyTarget) for name in part.model_fields),
    *(
        field.name
        for part in (Source, Generation, Detection, TextOptions)
        for field in dataclasses.fields(part)
    ),
]


def read_manifest(path: Path) -> Manifest:
    fields = {"name": path.stem} | read_toml(path)
    if (base := fields.pop("base", None)) is not None:
        built_in = built_in_manifests()
        if not isinstance(base, str) or base not in built_in:
            raise InputError(f"{path}: base: {unknown_name('model', str(base), built_in)}")
        fields = read_toml(built_in[base]) | fields
    settings = _pop_settings(path, fields)
    try:
        manifest = Manifest.model_validate(fields | {"settings": settings})
    except ValidationError as error:
        field, problem = first_problem(error, _FIELD_NAMES)
        *table, key = field.split(".")
        if table and key in _TOP_LEVEL_FIELDS:
            problem = f"move {key} above the first [table]; TOML puts it in the table before it"
        raise InputError(f"{path}: {field}: {problem}") from None
    sources = {name: _beside(path, source) for name, source in manifest.sources.items()}
    preprocess = _with_local_tokenizer(path, manifest.preprocess)
    return manifest.model_copy(update={"sources": sources, "preprocess": preprocess})


def _pop_settings(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Take the fields that are settings out of `fields`, and check them as flags are checked."""
    if "settings" in fields:
        raise InputError(f"{path}: {unknown_name('field', 'settings', _FIELD_NAMES)}")
    settings = {}
    for name in filter(fields.__contains__, names_with(Role.IN_MANIFEST)):
        try:
            settings[name] = SETTINGS[name].check(fields.pop(name))
        except InputError as problem:
            raise InputError(f"{path}: {name}: {problem}") from None
    for name in settings.keys() & names_with(Role.INPUT_PATH):
        settings[name] = path.absolute().parent / settings[name]
    if weights := settings.get("options", {}).get("weights"):
        settings["options"]["weights"] = str(path.absolute().parent / user_path(weights))
    if "concurrency" in settings:
        settings.setdefault("scenario", Scenario.CONCURRENT)
    for name, value in settings.get("constants", {}).items():
        if value.endswith(ARRAY_SUFFIX):
            settings["constants"][name] = str(path.absolute().parent / user_path(value))
    return settings


def _with_local_tokenizer(manifest_path: Path, preprocess: Preprocess) -> Preprocess:
    """Resolve a tokenizer that is beside the manifest. Any other name is a hub repository."""
    path = manifest_path.absolute().parent / user_path(preprocess.tokenizer or "")
    if preprocess.tokenizer and path.exists():
        return preprocess.model_copy(update={"tokenizer": str(path)})
    return preprocess


def _beside(manifest_path: Path, source: Source) -> Source:
    """Make local paths relative to the manifest's folder, so that it works from anywhere."""
    if source.hub:
        return source
    folder = manifest_path.absolute().parent
    file, factory = (
        path and str(folder / user_path(path)) for path in (source.file, source.factory)
    )
    return dataclasses.replace(source, file=file, factory=factory)
