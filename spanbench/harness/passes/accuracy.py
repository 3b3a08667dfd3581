"""The accuracy pass, which answers every sample once and then scores LoadGen's log."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from spanbench.accuracy.base import Score
from spanbench.accuracy.scoring import score_log
from spanbench.accuracy.values import has_infinite_mask, non_finite
from spanbench.agents.base import Predict
from spanbench.datasets.base import Array
from spanbench.errors import RunError
from spanbench.harness.passes.output_checks import MASK_NOTE, watching_generated_scores
from spanbench.harness.passes.system import load_system
from spanbench.harness.protocol.connection import SupervisorConnection
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.jobs import AccuracyJob
from spanbench.harness.sut.loadgen import Hooks, log_dataset_indices, run_test
from spanbench.store import layout
from spanbench.store.detail_log import read_detail_log


def accuracy_pass(job: AccuracyJob, connection: SupervisorConnection) -> Score:
    system, test = job.system, job.test
    loaded = load_system(system, connection, needs_whole_items=job.is_scored)
    if loaded.drawn:
        settings = test.settings | {"accuracy_sample_count_override": 0}
        test = replace(test, settings=settings, sample_count=len(loaded.drawn))
    model = _WatchedModel(loaded.pipeline.predict, connection)
    pipeline = replace(loaded.pipeline, predict=model)
    if pipeline.served:
        respond = pipeline.respond
        pipeline = replace(pipeline, respond=lambda out, rows: respond(model.checked(out), rows))
    connection.begin(Phase("the accuracy pass", samples=test.sample_count))
    client = run_test(test, pipeline, connection, Hooks()).client
    if client and client.failures:
        raise RunError(f"requests failed, so there is no score: {client.describe_failures()}")
    log_dataset_indices(Path(test.log_dir), loaded.drawn)
    if not job.is_scored:
        return Score(test.sample_count, {}, "")
    # An arg-max or a threshold turns NaN into an ordinary answer, which could be counted as right.
    if model.fault_in_answer and not getattr(loaded.dataset, "counts_nan_as_wrong", False):
        raise RunError(
            f"the model's answers hold {model.fault_in_answer}, so they cannot be scored; "
            "check the inputs and --dtype"
        )

    connection.begin(Phase("scoring", steps=test.sample_count))
    logs = Path(test.log_dir)
    if errors := read_detail_log(logs / layout.DETAIL_LOG).errors:
        raise RunError(f"LoadGen logged an error: {errors[0]}")
    score, answered = score_log(
        logs / layout.ACCURACY_LOG,
        system.dataset,
        loaded.dataset,
        len(loaded.dataset),
        connection.step,
    )
    if answered != test.sample_count:
        raise RunError(f"the log has {answered} of {test.sample_count} samples")
    return score


class _WatchedModel:
    """Calls the model, and tells the user if an output holds NaN or infinity."""

    def __init__(self, predict: Predict, connection: SupervisorConnection) -> None:
        self._predict, self._note = predict, cache(connection.note)
        self.fault_in_answer: str | None = None
        """What was found in a first output, from which responses are made."""

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        with watching_generated_scores(self._found):
            return self.checked(self._predict(inputs))

    def checked(self, outputs: Sequence[Array]) -> Sequence[Array]:
        for number, output in enumerate(outputs):
            if fault := non_finite(output):
                self._found(fault, is_in_answer=number == 0)
            elif has_infinite_mask(output):
                self._note(MASK_NOTE)
        return outputs

    def _found(self, fault: str, is_in_answer: bool = True) -> None:
        self._note(f"some outputs in the accuracy pass hold {fault}; check the inputs and --dtype")
        if is_in_answer:
            self.fault_in_answer = fault
