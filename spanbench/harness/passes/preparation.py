"""Preparation, which does all that is slow or can go wrong before any pass, then calibrates."""

import math
import platform
from dataclasses import replace
from functools import partial
from importlib.metadata import packages_distributions, version
from pathlib import Path
from time import perf_counter

from spanbench.accuracy.scoring import require_scorable
from spanbench.agents.base import Agent, Compiles, PlansMemory
from spanbench.agents.devices import identify_gpu
from spanbench.agents.lookup import (
    backend_for_object,
    check_options,
    get_backend,
    other_likely_backends,
    require_installed,
)
from spanbench.agents.served.exchange import Served
from spanbench.conf.choices import Dtype, Quantize
from spanbench.datasets.base import item_count
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.harness.passes.calibration import Calibrator, samples_to_probe
from spanbench.harness.passes.dataset_request import dataset_request
from spanbench.harness.passes.first_calls import (
    check_first_calls,
    computed_dtype,
    explaining_errors,
)
from spanbench.harness.passes.input_checks import InputProbe, require_numeric_answers
from spanbench.harness.passes.output_checks import CheckedModel, check_outputs
from spanbench.harness.passes.padding import check_padding, with_padding
from spanbench.harness.passes.quantizing import RunData, hold_out, quantized
from spanbench.harness.passes.samples import read_samples, sample_bytes, sample_counts
from spanbench.harness.passes.system import (
    build_pipeline,
    load_agent,
    loading_drawn,
    open_dataset,
    sample_loader,
)
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.preparation import BatchChoice, Calibration, Prepared, PrepareJob
from spanbench.harness.protocol.system import Serving, SystemSpec
from spanbench.harness.rules.drawing import draw_evenly, skipping
from spanbench.harness.sut.batching import bucket_sizes
from spanbench.harness.sut.pool import Sample
from spanbench.models.artifact import Artifact
from spanbench.models.conversion import Conversion, convert
from spanbench.models.factory import call_factory, is_own_class
from spanbench.models.fetch import fetch, with_generation
from spanbench.models.signature import (
    Inputs,
    Signature,
    as_converted,
    as_sampled,
    check_sample,
    inputs_like,
    resolve_signature,
    sample_inputs,
    with_sample_inputs,
)

MAX_DEFAULT_BATCH_BYTES = 64_000_000
"""The most input that a batch of default size holds. Activations can take a hundred times more."""


def prepare(job: PrepareJob, connection: SupervisorConnection) -> Prepared:
    start_s = perf_counter()
    connection.begin(Phase("fetching the model"))
    artifact, backend = _fetch_model(job, connection)
    fetch_s = perf_counter() - start_s

    signature = _signature(job, artifact, connection)
    artifact = signature.artifact
    dataset_name, data = job.data.dataset, dataset_request(job, artifact, connection)
    dataset = open_dataset(dataset_name, data)
    if job.data.is_scored:
        require_scorable(dataset)
    held_out = hold_out(job, dataset, connection)
    sample_count, loaded_count = sample_counts(
        dataset, dataset_name, data.count, job.data.loaded_count, connection, held_out
    )
    inputs = data.inputs or inputs_like(dataset.load(0), job.model.unbatched)
    needed = sample_count if job.data.is_scored else loaded_count
    drawn = draw_evenly(loaded_count, sample_count, job.data.sample_seed)
    drawn = skipping(held_out.samples, drawn, loaded_count)
    kept = skipping(held_out.samples, (), sample_count)
    read = (kept or range(needed)) if job.data.is_scored or not drawn else drawn
    data_fingerprint, examples = read_samples(dataset, dataset_name, inputs, read, connection)
    inputs = with_sample_inputs(artifact.inputs, as_sampled(inputs, examples))
    artifact = replace(
        artifact,
        inputs=inputs,
        tokenizer=data.tokenizer,
        batch_size=_fixed_batch_size(job.batches, artifact),
    )
    if artifact.format not in get_backend(backend).formats:
        connection.begin(Phase(f"converting the model for {backend}"))
        artifact = _converted(artifact, backend, job, examples)
    request, calibration_fingerprint = job.model.request, None
    if job.quantizing.quantize is not Quantize.NONE:
        run_data = RunData(data, dataset, read, held_out)
        artifact, calibration_fingerprint = quantized(artifact, backend, job, run_data, connection)
        request = replace(request, dtype=None)

    connection.begin(Phase("loading the model"))
    start_s = perf_counter()
    request = replace(request, model=artifact)
    agent = load_agent(backend, request)
    load_s = perf_counter() - start_s + (fetch_s if artifact.format == "factory" else 0)
    for note in [*getattr(dataset, "notes", ()), *getattr(agent, "notes", ())]:
        connection.note(note)

    connection.begin(Phase("calling the model for the first time"))
    load_sample = sample_loader(dataset, artifact.inputs, connection)
    probe = InputProbe(
        agent.predict, inputs, loading_drawn(load_sample, kept), sample_count, connection
    )
    may_batch = artifact.batch_size or _largest_batch(job.batches, examples[0]) > 1
    is_tested = signature.is_batch_assumed and may_batch and artifact.max_batch_size != 1
    if is_tested and (why := probe.why_not_a_batch(artifact.batch_size)):
        connection.note(
            f"the axis that was assumed to be the batch is not one, as {why}; so a call counts as "
            "one sample. Use --unbatched to say so, or mark the batch with B in --input"
        )
        if artifact.batch_size:
            del agent, probe
            return prepare(replace(job, model=replace(job.model, unbatched=True)), connection)
        artifact = replace(artifact, batch_size=1)
    serving = _fit_batches(job.batches, artifact, agent, examples[0], connection)
    serving = probe.with_layout(serving, getattr(dataset, "needs_batch_first", False))
    if dataset_name != SYNTHETIC and not getattr(dataset, "unscorable", None):
        require_numeric_answers(serving)
    serving = with_padding(serving, dataset, data.padding, len(examples), agent, connection)
    build = partial(build_pipeline, agent, dataset, load_sample, drawn=kept)
    serving = check_first_calls(build(serving), connection)
    check_padding(build, serving, min(needed, loaded_count), connection)
    if not serving.generates:
        made_up = _made_up_inputs(job, inputs)
        for note in probe.notes_on_integers(made_up, serving.size_run(1), agent.device == "cpu"):
            connection.note(note)
    start_s = perf_counter()
    load_sample(0)
    sample_load_s = perf_counter() - start_s
    pipeline = build(serving)
    dtype = computed_dtype(agent, pipeline, request.dtype, connection)
    names = getattr(agent, "output_names", None) or ()
    model = CheckedModel(explaining_errors(pipeline), backend, dtype, names, len(examples) == 1)
    output_checks = check_outputs(
        model, job.calibration, min(needed, loaded_count), Path(job.outputs_path), connection
    )

    calibration = Calibration(math.nan, math.nan)
    if job.calibrates:
        connection.begin(Phase("calibrating"))
        probed = samples_to_probe(drawn or range(loaded_count), serving.max_batch_size)
        # The few samples of a probe stand for many, so its batches may run on past their end.
        unsplit = replace(serving, splits_at_end_of_data=False)
        calibrator = Calibrator(build(unsplit, drawn=probed), connection, len(probed), job.scratch)
        calibration = calibrator.calibrate(job.calibration)
    # The device is now the one found, so that no later pass can land on another.
    request = replace(request, device=agent.device)
    if isinstance(agent, Served):
        request = replace(request, options=request.options | agent.negotiated)
        for note in agent.notes:
            connection.note(note)
    return Prepared(
        SystemSpec(backend, request, dataset_name, data, serving, drawn),
        dtype,
        identify_gpu(agent),
        _versions(get_backend(backend).requires),
        len(dataset),
        min(data.count or len(dataset), item_count(dataset) - len(held_out.items)),
        sample_count,
        loaded_count,
        len(examples),
        data_fingerprint,
        load_s,
        sample_load_s,
        calibration,
        agent.planned_memory_bytes() if isinstance(agent, PlansMemory) else None,
        tuple(getattr(agent, "end_token_ids", ())),
        min_new_tokens=getattr(agent, "min_new_tokens", 0),
        output_checks=output_checks,
        held_out_items=held_out.items,
        held_out_samples=held_out.samples,
        calibration_fingerprint=calibration_fingerprint,
        has_labels=not getattr(dataset, "unscorable", None),
    )


def _fetch_model(job: PrepareJob, connection: SupervisorConnection) -> tuple[Artifact, str]:
    """Return the model on the local disk, and the name of the backend that will run it."""
    model = job.model
    if model.backend:
        require_installed(model.backend)
    if model.backend and (describe := get_backend(model.backend).describe_served):
        artifact = describe(model.source.url or "", model.request)
    else:
        artifact = fetch(model.source, model.trust_code, model.request.options.get("signature", ""))
    for note in artifact.notes:
        connection.note(note)
    if job.data.request.generation:
        artifact = with_generation(artifact, model.source, job.data.request.generation)
    backend = model.backend or backend_for_object(call_factory(artifact.path, artifact.entry))
    check_options(backend, model.request.options)
    if model.backend is None and (others := other_likely_backends(backend)):
        connection.note(
            f"the model is a plain function, so it gets NumPy arrays; if it takes tensors, "
            f"use --backend {' or '.join(others)}"
        )
    if artifact.format == "factory" and is_own_class(artifact.path, artifact.entry):
        connection.note(
            f"{artifact.entry} is a class, so its weights are random unless it loads them; "
            "to use your weights, give a function that loads them"
        )
    return artifact, backend


def _signature(job: PrepareJob, artifact: Artifact, connection: SupervisorConnection) -> Signature:
    model, has_data = job.model, job.data.dataset != SYNTHETIC
    signature = resolve_signature(
        artifact, job.data.request.inputs, model.constants, model.unbatched, has_data
    )
    for note in signature.notes:
        connection.note(note)
    return signature


def _made_up_inputs(job: PrepareJob, inputs: Inputs) -> list[str]:
    """Return the names of the inputs whose values come from neither real data nor `--constant`."""
    return [
        spec.name
        for spec in inputs
        if spec.name not in job.model.constants
        if job.data.dataset == SYNTHETIC or spec.constant is not None
    ]


def _converted(
    artifact: Artifact, backend: str, job: PrepareJob, examples: list[Sample]
) -> Artifact:
    request, largest_batch = job.model.request, _largest_batch(job.batches, examples[0])
    is_cast_later = get_backend(backend).casts_on_load or job.quantizing.quantize != Quantize.NONE
    dtype = Dtype.FLOAT32.value if is_cast_later else request.dtype
    conversion = Conversion(dtype, examples[0], largest_batch, request.options)
    converted = convert(artifact, get_backend(backend).formats, conversion)
    converted = as_converted(converted, artifact.inputs)
    # The exporter fixes any axis that the model's code depends on.
    for sample in examples:
        check_sample(sample_inputs(converted.inputs), sample, job.data.dataset)
    return converted


def _fixed_batch_size(batches: BatchChoice, artifact: Artifact) -> int | None:
    if artifact.batch_size and batches.fixed_size not in (None, artifact.batch_size):
        raise InputError(
            f"the model's file fixes the batch size at {artifact.batch_size}; "
            "remove batch_size from the manifest"
        )
    return artifact.batch_size or batches.fixed_size


def _largest_batch(batches: BatchChoice, largest_sample: Sample) -> int:
    fitting = max(1, MAX_DEFAULT_BATCH_BYTES // sample_bytes(largest_sample))
    asked = batches.serving.max_batch_size
    return min(asked, fitting) if batches.may_shrink else asked


def _fit_batches(
    batches: BatchChoice,
    artifact: Artifact,
    agent: Agent,
    largest_sample: Sample,
    connection: SupervisorConnection,
) -> Serving:
    serving, fixed_size = batches.serving, artifact.batch_size
    fitting = _largest_batch(batches, largest_sample)
    if fixed_size is None and fitting < serving.max_batch_size:
        connection.note(
            f"samples are large, so batches hold {fitting}; --max-batch-size changes that"
        )
        serving = replace(serving, max_batch_size=fitting)
    if artifact.max_batch_size and artifact.max_batch_size < serving.max_batch_size:
        connection.note(f"the model takes batches of at most {artifact.max_batch_size}")
        serving = replace(serving, max_batch_size=artifact.max_batch_size)
    if fixed_size is None:
        if isinstance(agent, Compiles) and agent.compiles_per_shape:
            return replace(serving, padded_sizes=bucket_sizes(serving.max_batch_size))
        return serving
    has_batch = any(spec.batch_axis is not None for spec in artifact.inputs)
    if has_batch and (serving.max_batch_size != 1 or fixed_size != 1):
        padded = "" if fixed_size == 1 else "; smaller ones are padded, and take as long"
        connection.note(f"the model takes only batches of {fixed_size}{padded}")
    largest = fixed_size if batches.may_grow else min(serving.max_batch_size, fixed_size)
    return replace(serving, max_batch_size=largest, padded_sizes=(fixed_size,))


def _versions(modules: tuple[str, ...]) -> dict[str, str]:
    """Return the versions of the packages here. Under `--python` they differ from the parent's."""
    distributions = packages_distributions() if modules else {}
    names = ["numpy", *(name for module in modules for name in distributions.get(module, ()))]
    return {"python": platform.python_version()} | {name: version(name) for name in names}
