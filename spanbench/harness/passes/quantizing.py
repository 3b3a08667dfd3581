"""The choice of the samples that calibrate an int8 model, apart from those that are scored."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spanbench.agents.lookup import get_backend
from spanbench.conf.choices import Quantize
from spanbench.datasets.base import Array, Dataset, DatasetRequest, item_count
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError, TooFewItemsError
from spanbench.harness.passes.system import open_dataset, sample_loader
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.preparation import PrepareJob
from spanbench.harness.rules.drawing import Draw, draw_evenly, samples_of
from spanbench.models.artifact import Artifact
from spanbench.models.input_arrays import model_inputs
from spanbench.models.quantization import Quantization, quantize
from spanbench.store.cache import fingerprint

_SEED = 0
"""No setting changes it, so that every run of a data set holds out the same items."""
_DYNAMIC_NOTE = (
    "dynamic int8 takes its scales from the whole batch, so accuracy holds only for this batch size"
)


@dataclass(frozen=True)
class HeldOut:
    """The items that are kept for calibration, and their samples, by their indices."""

    items: Draw = ()
    samples: Draw = ()


NOTHING_HELD_OUT = HeldOut()


def hold_out(job: PrepareJob, dataset: Dataset, connection: SupervisorConnection) -> HeldOut:
    """Choose items evenly from the whole data set. `--count` then counts among the others."""
    name, count, total = job.data.dataset, job.quantizing.calibration_count, item_count(dataset)
    if not count or job.quantizing.calibration_dir or name == SYNTHETIC:
        return NOTHING_HELD_OUT
    if count >= total:
        raise TooFewItemsError(
            f"{name} has {total:,} items, so holding out {count:,} for calibration leaves none; "
            "lower --calibration-count, or give --calibration-dir"
        )
    connection.note(
        f"{count:,} of the {total:,} items of {name} are held out for calibration, "
        "and are neither timed nor scored"
    )
    items = draw_evenly(count, total, _SEED)
    return HeldOut(items, samples_of(items, getattr(dataset, "item_ends", None)))


@dataclass(frozen=True)
class RunData:
    request: DatasetRequest
    dataset: Dataset
    used: Sequence[int]
    """The indices of the samples that the run times or scores."""
    held_out: HeldOut


def quantized(
    artifact: Artifact,
    backend: str,
    job: PrepareJob,
    data: RunData,
    connection: SupervisorConnection,
) -> tuple[Artifact, str | None]:
    """Return the quantized model, and the fingerprint of the samples that calibrated it, if any."""
    mode, quantizer = job.quantizing.quantize, get_backend(backend).quantizer
    assert quantizer
    dataset, indices, digests = data.dataset, Draw(), list[str]()
    if mode is Quantize.INT8_STATIC:
        dataset, indices = _calibration_samples(job, data, connection)
        connection.begin(Phase("reading the calibration samples", steps=len(indices)))
        digests = _digests(dataset, indices, connection)
        if job.quantizing.calibration_dir:
            _check_overlap(digests, data, connection)
    elif job.batches.serving.max_batch_size > 1:
        connection.note(_DYNAMIC_NOTE)
    load = sample_loader(dataset, artifact.inputs, connection)
    size = artifact.batch_size or 1

    def feeds() -> Iterator[dict[str, Array]]:
        for start in range(0, len(indices), size):
            rows = itertools.islice(itertools.cycle(indices[start : start + size]), size)
            batch = [np.stack(arrays) for arrays in zip(*map(load, rows), strict=True)]
            arrays = model_inputs(artifact.inputs, batch)
            yield {spec.name: array for spec, array in zip(artifact.inputs, arrays, strict=True)}

    # The first call's inputs include the constants, which also decide the ranges.
    samples = fingerprint(digests, _digest(next(feeds()).values())) if indices else ""
    connection.begin(Phase(f"quantizing the model for {backend}"))
    quantization = Quantization(mode, feeds, -(-len(indices) // size), samples)
    artifact = quantize(artifact, quantizer, quantization)
    for note in quantizer.notes(artifact):
        connection.note(note)
    return artifact, samples or None


def _calibration_samples(
    job: PrepareJob, data: RunData, connection: SupervisorConnection
) -> tuple[Dataset, Draw]:
    count, folder = job.quantizing.calibration_count or 1, job.quantizing.calibration_dir
    if job.data.dataset == SYNTHETIC:
        connection.note(
            "the model is calibrated on SYNTHETIC samples, so its answers mean nothing and only "
            "its speed does; give --data-dir before you use the quantized model"
        )
        return data.dataset, tuple(range(min(count, len(data.dataset))))
    if not folder:
        return data.dataset, data.held_out.samples
    try:
        dataset = open_dataset(job.data.dataset, replace(data.request, data_dir=folder, count=None))
    except InputError as problem:
        raise InputError(f"--calibration-dir: {problem}") from None
    if not (total := item_count(dataset)):
        raise InputError(f"--calibration-dir: {folder} has no samples")
    items = draw_evenly(count, total, _SEED) or range(total)
    connection.note(f"calibration uses {len(items):,} of the {total:,} items in {folder}")
    return dataset, samples_of(items, getattr(dataset, "item_ends", None))


def _check_overlap(digests: list[str], data: RunData, connection: SupervisorConnection) -> None:
    """Refuse calibration data that is largely the run's own. A few samples can match by chance."""
    connection.begin(Phase("comparing the calibration samples", steps=len(data.used)))
    used = set(_digests(data.dataset, data.used, connection))
    if not (shared := sum(digest in used for digest in digests)):
        return
    fault = (
        f"{shared:,} of the {len(digests):,} calibration samples are also among the run's own, "
        "which flatters the score"
    )
    if shared > len(digests) / 10:
        raise InputError(f"--calibration-dir: {fault}; give other data, or drop the flag")
    connection.note(fault)


def _digests(
    dataset: Dataset, indices: Sequence[int], connection: SupervisorConnection
) -> list[str]:
    digests = []
    for index in indices:
        digests.append(_digest(dataset.load(index)))
        connection.step()
    return digests


def _digest(sample: Iterable[Array]) -> str:
    return fingerprint(
        *(
            part
            for array in map(np.asarray, sample)
            for part in (array.shape, array.tolist() if array.dtype == object else array.tobytes())
        )
    )
