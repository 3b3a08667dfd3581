"""The TOML description of a model. The built-in models are manifests in `manifests/`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
)

from spanbench.conf.paths import user_path
from spanbench.conf.settings import Input
from spanbench.conf.source import Source
from spanbench.conf.tasks import Detection, Generation
from spanbench.conf.text_files import read_toml
from spanbench.conf.validation import Checked, first_problem
from spanbench.errors import InputError, unknown_name

BUILT_IN_FOLDER = Path(__file__).parent / "manifests"
ANY_BACKEND = "default"


class Preprocess(Checked):
    recipe: str | None = None
    tokenizer: str | None = None


class AccuracyTarget(Checked):
    """MLPerf's pass mark: a share of the reference score, on the whole data set."""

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
    inputs: tuple[Input, ...] = ()
    batch_size: Annotated[StrictInt, Field(gt=0)] | None = None
    dataset: str | None = None
    preprocess: Preprocess = Preprocess()
    label_offset: StrictInt = 0
    conf_name: str | None = None
    generation: Generation | None = None
    detection: Detection | None = None
    accuracy_target: Annotated[tuple[AccuracyTarget, ...], BeforeValidator(_listed)] = ()

    @property
    def name_in_rules(self) -> str:
        """What LoadGen's rules and user.conf call it."""
        return self.conf_name or self.name

    def source_for(self, backend: str) -> Source | None:
        return self.sources.get(backend) or self.sources.get(ANY_BACKEND)


_FIELD_NAMES = [
    "base",
    *(name for part in (Manifest, Preprocess, AccuracyTarget) for name in part.model_fields),
    *(field.name for part in (Source, Generation, Detection) for field in dataclasses.fields(part)),
]


def built_in_manifests() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN_FOLDER.glob("*.toml"))}


def read_manifest(path: Path) -> Manifest:
    fields = {"name": path.stem} | read_toml(path)
    if (base := fields.pop("base", None)) is not None:
        built_in = built_in_manifests()
        if not isinstance(base, str) or base not in built_in:
            raise InputError(f"{path}: base: {unknown_name('model', str(base), built_in)}")
        fields = read_toml(built_in[base]) | fields
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        field, problem = first_problem(error, _FIELD_NAMES)
        *table, key = field.split(".")
        if problem.startswith("Unexpected keyword"):
            problem = unknown_name("field", key, _FIELD_NAMES)
        if table and key in Manifest.model_fields:
            problem = f"move {key} above the first [table]; TOML puts it in the table before it"
        raise InputError(f"{path}: {field}: {problem}") from None
    sources = {name: _beside(path, source) for name, source in manifest.sources.items()}
    preprocess = _with_local_tokenizer(path, manifest.preprocess)
    return manifest.model_copy(update={"sources": sources, "preprocess": preprocess})


def _with_local_tokenizer(manifest_path: Path, preprocess: Preprocess) -> Preprocess:
    """A name that is not beside the manifest is left to be a hub repository's."""
    path = manifest_path.absolute().parent / user_path(preprocess.tokenizer or "")
    if preprocess.tokenizer and path.exists():
        return preprocess.model_copy(update={"tokenizer": str(path)})
    return preprocess


def _beside(manifest_path: Path, source: Source) -> Source:
    """Local paths count from the manifest's folder, so that it runs from anywhere."""
    if source.hub:
        return source
    folder = manifest_path.absolute().parent
    file, factory = (
        path and str(folder / user_path(path)) for path in (source.file, source.factory)
    )
    return dataclasses.replace(source, file=file, factory=factory)
