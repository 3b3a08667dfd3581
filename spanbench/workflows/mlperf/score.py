"""`score`: scores any LoadGen accuracy log, without loading a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spanbench.accuracy.base import Score
from spanbench.accuracy.scoring import require_scorable, score_log
from spanbench.conf.inputs import FLOAT_DTYPES, INTEGER_LIMITS
from spanbench.conf.manifest import Manifest
from spanbench.conf.registry import load_plugin, registered
from spanbench.conf.tasks import Detection, Generation, TextOptions
from spanbench.datasets.base import Dataset, DatasetRequest, samples_in
from spanbench.datasets.language.prompting import TEXT_DTYPE
from spanbench.errors import InputError, RunError, SpanbenchError, describe_exception, unknown_name
from spanbench.harness.protocol.wire import decode
from spanbench.harness.supervisor.process import Listener
from spanbench.models.reference import resolve_reference
from spanbench.models.tokenizer import find_model_config, find_tokenizer, is_language_model
from spanbench.store import layout, run_folder
from spanbench.store.result import Accuracy
from spanbench.workflows.run.accuracy_targets import check_accuracy, write_accuracy_text

_RESPONSE_DTYPES = (*FLOAT_DTYPES, *INTEGER_LIMITS)
_PROGRESS_UPDATES = 100


@dataclass(frozen=True)
class ScoreRequest:
    log: Path
    dataset: str | None = None
    data_dir: Path | None = None
    model: str | None = None
    tokenizer: str | None = None
    count: int | None = None
    response_dtype: str | None = None
    use_inv_map: bool = False
    trust_code: bool = False
    out: Path | None = None


@dataclass(frozen=True)
class ScoredLog:
    accuracy: Accuracy
    text: str
    text_path: Path | None
    """The file in which `text` was saved, or None if it was not saved."""


def score_accuracy_log(request: ScoreRequest, listener: Listener) -> ScoredLog:
    log = _find_log(request.log)
    if request.response_dtype not in (None, *_RESPONSE_DTYPES):
        problem = unknown_name("type", request.response_dtype or "", _RESPONSE_DTYPES)
        raise InputError(f"--response-dtype: {problem}")
    if (out := request.out) and (
        out.is_dir() or not out.parent.is_dir() or _is_same_file(out, log)
    ):
        raise InputError(f"--out: cannot write {out}; name a new file in a folder that exists")
    manifest = resolve_reference(request.model) if request.model else None
    name = _dataset_name(request, manifest)
    with _as_run_error(name):
        dataset = _open_dataset(name, request, manifest, log)
    require_scorable(dataset)
    for note in getattr(dataset, "notes", ()):
        listener.note(note)
    wanted, read = samples_in(dataset, request.count), 0

    def step() -> None:
        nonlocal read
        if read <= wanted and read % (wanted // _PROGRESS_UPDATES + 1) == 0:
            listener.progress("scoring", read / wanted, "")
        read += 1

    with _as_run_error(name):
        score, answered = score_log(log, name, dataset, wanted, step, request.response_dtype)
    if answered < wanted:
        note = f"the log answers {answered:,} of {wanted:,} samples; only those are scored"
        if hasattr(dataset, "item_ends") and hasattr(dataset, "tokenizer"):
            note += ". If the run was complete, it used another tokenizer and this score is wrong"
        listener.note(note)
    accuracy = check_accuracy(score, answered < len(dataset), manifest, name, listener.note)
    return ScoredLog(accuracy, score.text, _save(score, log, request.out, listener))


@contextmanager
def _as_run_error(dataset: str) -> Iterator[None]:
    """Turn a plug-in's exception into a `RunError`, as a child process does in a run."""
    try:
        yield
    except SpanbenchError:
        raise
    except Exception as error:
        raise RunError(f"scoring {dataset} failed: {describe_exception(error)}") from error


def _find_log(path: Path) -> Path:
    """Return the accuracy log that `path` names, or the one inside it if it is a folder."""
    folders = (path, path / layout.ACCURACY, path / layout.UNFINISHED)
    for log in (path, *(folder / layout.ACCURACY_LOG for folder in folders)):
        if log.exists() and not log.is_dir():
            return log
    raise InputError(
        f"{path} has no {layout.ACCURACY_LOG}" if path.is_dir() else f"{path} does not exist"
    )


def _is_same_file(path: Path, other: Path) -> bool:
    return path.exists() and path.samefile(other)


def _dataset_name(request: ScoreRequest, manifest: Manifest | None) -> str:
    scorable = sorted(registered("scorer"))
    name = (request.dataset or (manifest and manifest.dataset) or "").lower()
    if not name:
        raise InputError(f"name the log's data set with --dataset: {', '.join(scorable)}")
    if name not in scorable:
        raise InputError(f"--dataset: {unknown_name('scored data set', name, scorable)}")
    return name


def _open_dataset(
    name: str, request: ScoreRequest, manifest: Manifest | None, log: Path
) -> Dataset:
    dataset_class = load_plugin("dataset", name)
    data = DatasetRequest(
        data_dir=str(request.data_dir) if request.data_dir else None,
        count=request.count,
        trust_code=request.trust_code,
    )
    tokenizer, source = request.tokenizer, None
    if manifest:
        data = replace(
            data,
            inputs=manifest.inputs,
            label_offset=manifest.label_offset,
            detection=manifest.detection,
            text=manifest.text,
        )
        tokenizer = tokenizer or manifest.preprocess.tokenizer
        source = manifest.main_source
    if getattr(dataset_class, "serves_text", False):
        stored = _stored_config(log)
        data = _with_answer_format(data, request, manifest, stored)
        if not (tokenizer or manifest):
            tokenizer = stored.get("tokenizer")
    if request.use_inv_map:
        data = replace(data, detection=replace(data.detection or Detection(), use_inv_map=True))
    if getattr(dataset_class, "needs_tokenizer", False) and not data.served_text:
        data = replace(data, tokenizer=find_tokenizer(tokenizer, source))
    if source and getattr(dataset_class, "needs_model_config", False):
        data = replace(data, config_file=find_model_config(source))
    dataset: Dataset = dataset_class(data)
    if not len(dataset):
        raise InputError(f"{name} has no samples")
    return dataset


def _stored_config(log: Path) -> dict[str, Any]:
    """Return the settings of the run that made the log, if the log is in its folder."""
    if not ((folder := log.absolute().parent.parent) / layout.RESULT).is_file():
        return {}
    return {name: each.value for name, each in run_folder.load(folder).config.items()}


def _with_answer_format(
    data: DatasetRequest, request: ScoreRequest, manifest: Manifest | None, stored: dict[str, Any]
) -> DatasetRequest:
    """Tell the data set whether the log holds generated token ids, a server's texts, or neither."""
    generation = manifest.generation if manifest else None
    generation = decode(Generation, stored.get("generation")) or generation
    text = decode(TextOptions, stored.get("text")) or data.text
    is_served = bool((stored.get("source") or {}).get("url"))
    if not stored:
        source = manifest and manifest.main_source
        is_served = request.response_dtype == TEXT_DTYPE.name or bool(source and source.url)
        has_classes = text and (text.label_names or text.threshold is not None)
        if is_served or (source and not has_classes and is_language_model(source)):
            generation = generation or Generation()
    if generation:
        # Only the type of the responses matters here, since no prompt is made.
        generation = Generation(
            max_input_tokens=0, chat_template=False, response_dtype=generation.response_dtype
        )
    return replace(data, generation=generation, text=text, served_text=is_served)


def _save(score: Score, log: Path, out: Path | None, listener: Listener) -> Path | None:
    path = out or log.with_name(Path(layout.ACCURACY_TEXT).name)
    try:
        if out is None and path.is_file():
            kept = path.read_text(encoding="utf-8", errors="replace")
            if score.text in kept.splitlines():
                return path
            # A run's file must match its result.json, and a submission's holds the log's hash.
            if "hash=" in kept or (log.absolute().parent.parent / layout.RESULT).is_file():
                listener.note(f"{path} has another score and is kept; use --out to save this one")
                return None
        write_accuracy_text(path, score)
    except OSError as error:
        if out:
            raise InputError(
                f"cannot write {path}: {error.strerror}; it scored {score.text}"
            ) from None
        listener.note(f"cannot write {path}: {error.strerror}; choose another place with --out")
        return None
    return path
