"""What an accuracy child does: answer every sample once, then score LoadGen's log."""

from dataclasses import dataclass
from pathlib import Path

from spanbench.accuracy.base import Score, Scorer
from spanbench.accuracy.log import read_responses
from spanbench.conf.registry import load_plugin
from spanbench.errors import RunError
from spanbench.harness.link import Link, Phase
from spanbench.harness.loadgen import Hooks, LoadGenTest, run_test
from spanbench.harness.system import (
    SystemSpec,
    build_pipeline,
    load_agent,
    open_dataset,
    sample_loader,
)
from spanbench.store import layout
from spanbench.store.detail_log import read_detail_log


@dataclass(frozen=True)
class AccuracyJob:
    system: SystemSpec
    test: LoadGenTest


def accuracy_pass(job: AccuracyJob, link: Link) -> Score:
    system, test = job.system, job.test
    link.begin(Phase("loading the model"))
    agent = load_agent(system.backend, system.model)
    dataset = open_dataset(system.dataset, system.data)
    load_sample = sample_loader(dataset, system.model.model.inputs, link)
    link.begin(Phase("the accuracy pass", samples=test.sample_count))
    run_test(test, build_pipeline(agent, dataset, load_sample, system.serving), link, Hooks())

    link.begin(Phase("scoring"))
    logs = Path(test.log_dir)
    if errors := read_detail_log(logs / layout.DETAIL_LOG).errors:
        raise RunError(f"LoadGen logged an error: {errors[0]}")
    answered = {index for index, _ in read_responses(logs / layout.ACCURACY_LOG)}
    if len(answered) != test.sample_count:
        raise RunError(f"the log has {len(answered)} of {test.sample_count} samples")
    scorer: Scorer = load_plugin("scorer", system.dataset)
    return scorer(dataset, read_responses(logs / layout.ACCURACY_LOG))
