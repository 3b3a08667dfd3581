"""What a data set is told about the model, once that has been fetched."""

from dataclasses import replace

from spanbench.conf.inputs import with_lengths
from spanbench.conf.registry import load_plugin
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.preparation import PrepareJob
from spanbench.models.artifact import Artifact
from spanbench.models.signature import (
    sample_inputs,
)
from spanbench.models.tokenizer import find_model_config, find_tokenizer


def dataset_request(
    job: PrepareJob, artifact: Artifact, connection: SupervisorConnection
) -> DatasetRequest:
    inputs = sample_inputs(artifact.inputs)
    if job.data.dataset == SYNTHETIC:
        with_defaults = tuple(with_lengths(spec, artifact.default_lengths) for spec in inputs)
        if with_defaults != inputs:
            connection.note(
                f"samples are {', '.join(map(str, with_defaults))}; --input changes that"
            )
        inputs = with_defaults
    tokenizer, dataset_class = None, load_plugin("dataset", job.data.dataset)
    needs_config = getattr(dataset_class, "needs_model_config", False)
    if getattr(dataset_class, "needs_tokenizer", False):
        tokenizer = find_tokenizer(job.data.request.tokenizer, job.model.source)
    return replace(
        job.data.request,
        inputs=inputs,
        processor_dir=artifact.processor_dir,
        tokenizer=tokenizer,
        config_file=find_model_config(job.model.source) if needs_config else None,
    )
