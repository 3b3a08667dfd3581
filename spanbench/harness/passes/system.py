"""The loading of a prepared model and its data into a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from spanbench.agents.base import Agent, Backend, ModelRequest
from spanbench.agents.served.exchange import Served
from spanbench.conf.inputs import InputSpec
from spanbench.conf.registry import load_plugin
from spanbench.datasets.base import Dataset, DatasetRequest
from spanbench.errors import DeviceUnavailableError, InputError
from spanbench.harness.instruments.tracing import Tracing
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.system import Serving, SystemSpec
from spanbench.harness.rules.drawing import Draw, with_whole_items
from spanbench.harness.sut.call_layout import batch_first
from spanbench.harness.sut.executor import Pipeline
from spanbench.harness.sut.lengths import PaddingPool
from spanbench.harness.sut.pool import Sample, SamplePool
from spanbench.harness.sut.responder import Respond
from spanbench.models.input_arrays import array_dtype
from spanbench.models.signature import sample_inputs


def open_dataset(name: str, request: DatasetRequest) -> Dataset:
    dataset: Dataset = load_plugin("dataset", name)(request)
    return dataset


def load_agent(backend_name: str, request: ModelRequest) -> Agent:
    """Load the model, and refuse it if it lacks the device or the type that was asked for."""
    backend: Backend = load_plugin("backend", backend_name)
    agent = backend.load(request)
    if request.device != "auto" and agent.device not in (request.device, f"{request.device}:0"):
        raise DeviceUnavailableError(
            request.device,
            f"{backend_name} put the model on {agent.device}; choose another --device or --backend",
        )
    if request.dtype not in (None, agent.dtype):
        raise InputError(
            f"--dtype {request.dtype}: {backend_name} runs this model in "
            f"{agent.dtype or 'a type that it does not report'}; drop --dtype, or convert the model"
        )
    return agent


def sample_loader(
    dataset: Dataset, inputs: tuple[InputSpec, ...], connection: SupervisorConnection
) -> Callable[[int], Sample]:
    dtypes = [array_dtype(spec.dtype) for spec in sample_inputs(inputs)]

    def load(index: int) -> Sample:
        sample = zip(dataset.load(index), dtypes, strict=True)
        connection.step()
        return [np.asarray(array, dtype=dtype) for array, dtype in sample]

    return load


def build_pipeline(
    agent: Agent,
    dataset: Dataset,
    load_sample: Callable[[int], Sample],
    serving: Serving,
    drawn: Sequence[int] = (),
) -> Pipeline:
    """Build the pipeline. With `drawn`, its sample N is the data set's sample `drawn[N]`."""
    load = loading_drawn(load_sample, drawn)
    return Pipeline(
        PaddingPool(load, serving) if serving.pad_values else SamplePool(load, serving.copy_inputs),
        batch_first(agent.predict, serving),
        _responding_to_drawn(dataset, drawn),
        serving,
        served=agent if isinstance(agent, Served) else None,
    )


def loading_drawn(
    load_sample: Callable[[int], Sample], drawn: Sequence[int]
) -> Callable[[int], Sample]:
    return (lambda index: load_sample(drawn[index])) if drawn else load_sample


def _responding_to_drawn(dataset: Dataset, drawn: Sequence[int]) -> Respond:
    respond = dataset.respond
    if not drawn or getattr(dataset, "ignores_indices", False):
        return respond
    return lambda outputs, indices: respond(outputs, [drawn[index] for index in indices])


@dataclass(frozen=True)
class LoadedSystem:
    agent: Agent
    dataset: Dataset
    pipeline: Pipeline
    load_sample: Callable[[int], Sample]
    """Loads a sample without recording a span, which the pipeline's pool may do."""
    load_s: float
    drawn: Draw


def load_system(
    system: SystemSpec,
    connection: SupervisorConnection,
    tracing: Tracing | None = None,
    needs_whole_items: bool = False,
) -> LoadedSystem:
    tracing = tracing or Tracing(None)
    connection.begin(Phase("loading the model"))
    start_s = perf_counter()
    with tracing.loading("load model"):
        agent = load_agent(system.backend, system.model)
    load_s = perf_counter() - start_s
    dataset = open_dataset(system.dataset, system.data)
    load_sample = sample_loader(dataset, system.model.model.inputs, connection)
    drawn, traced_load = system.drawn, tracing.preprocessing(load_sample)
    if needs_whole_items and (item_ends := getattr(dataset, "item_ends", None)):
        drawn = with_whole_items(drawn, item_ends)
    pipeline = build_pipeline(agent, dataset, traced_load, system.serving, drawn)
    return LoadedSystem(agent, dataset, pipeline, loading_drawn(load_sample, drawn), load_s, drawn)
