"""What a data set is told about the model, once that has been fetched."""

from dataclasses import replace

from spanbench.conf.inputs import INTEGER_LIMITS, with_lengths
from spanbench.conf.registry import load_plugin
from spanbench.datasets.base import DatasetRequest
from spanbench.datasets.language.prompting import require_prompts
from spanbench.datasets.synthetic import SYNTHETIC
from spanbench.errors import InputError
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.preparation import PrepareJob
from spanbench.models.artifact import Artifact
from spanbench.models.signature import Inputs, sample_inputs
from spanbench.models.tokenizer import find_model_config, find_tokenizer, is_language_model


def dataset_request(
    job: PrepareJob, artifact: Artifact, connection: SupervisorConnection
) -> DatasetRequest:
    request, source, name = job.data.request, job.model.source, job.data.dataset
    if request.served_text:
        require_prompts(name)
        return replace(request, inputs=(), tokenizer=find_tokenizer(request.tokenizer, None))
    inputs, dataset_class = sample_inputs(artifact.inputs), load_plugin("dataset", name)
    tokenizer = None
    if request.input_tokens or getattr(dataset_class, "needs_tokenizer", False):
        tokenizer = find_tokenizer(request.tokenizer, source, request.generation is not None)
    if request.input_tokens:
        inputs = _for_prompts(inputs, None if tokenizer else request.input_tokens, connection)
    elif name == SYNTHETIC:
        with_defaults = tuple(with_lengths(spec, artifact.default_lengths) for spec in inputs)
        if with_defaults != inputs:
            connection.note(
                f"samples are {', '.join(map(str, with_defaults))}; --input changes that"
            )
        inputs = with_defaults
    if artifact.format == "huggingface" and not request.generation and is_language_model(source):
        connection.note(
            "each sample is one forward pass; to generate text, add --option max_new_tokens=N"
        )
    needs_config = getattr(dataset_class, "needs_model_config", False)
    return replace(
        request,
        inputs=inputs,
        processor_dir=artifact.processor_dir,
        tokenizer=tokenizer,
        config_file=find_model_config(source) if needs_config else None,
    )


def _for_prompts(inputs: Inputs, id_count: int | None, connection: SupervisorConnection) -> Inputs:
    """Return the inputs of synthetic prompts, which are `id_count` random ids, or else words."""
    if other := next((s for s in inputs if s.dtype not in INTEGER_LIMITS), None):
        raise InputError(f"--input-tokens: this model takes {other}, not a prompt; drop the flag")
    if id_count:
        connection.note("the model has no tokenizer, so prompts are random token ids")
    # A chat template and special tokens add to the length of a prompt of words.
    return tuple(replace(spec, shape=(id_count or "length",)) for spec in inputs)
