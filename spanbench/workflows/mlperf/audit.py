"""`audit`: runs MLPerf's compliance tests on a stored run, into its `audit/` folder."""

import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from spanbench.accuracy.log import read_responses
from spanbench.conf.option_values import switch
from spanbench.errors import InputError, RunError, one_line, unknown_name
from spanbench.harness.protocol.events import Phase
from spanbench.harness.protocol.jobs import AccuracyJob, AnswersJob, RepeatJob, TimedJob
from spanbench.harness.protocol.loadgen_test import LoadGenTest
from spanbench.harness.supervisor.other_load import competing_in_pass
from spanbench.store import layout
from spanbench.store.atomic import remove, replacing
from spanbench.store.audit import TESTS, AuditCheck, AuditVerdict, verdict_from
from spanbench.store.detail_log import DetailLog, read_detail_log
from spanbench.store.result import Performance
from spanbench.store.run_folder import Run, result_json
from spanbench.workflows.mlperf import compliance
from spanbench.workflows.mlperf.replay import plan_again, require_same_system, where_it_ran
from spanbench.workflows.run.listeners import RunListener

# The seed, the upper number of responses and the repeated sample are MLCommons' values.
_SAMPLING = {"accuracy_log_rng_seed": 720381539243781796}
_LOGGED_RESPONSES = (64, 4096)
_REPEATED_SAMPLE = 3
_LOGGED_GENERATIONS = 100
_LOGGED_BYTES = 256_000_000
_PERFORMANCE_ONLY = 2
_TOKEN_LINES = {
    compliance.FIRST_TOKEN: "First token",
    compliance.END_TOKEN: "EOS",
    compliance.LENGTH: "Sample length",
}


def audit_run(run: Run, asked: Collection[str], listener: RunListener) -> list[AuditVerdict]:
    """Run the tests in `asked`, or else all. A test's earlier folder is kept until it finishes."""
    names = [name.upper() for name in asked] or list(TESTS)
    for name in set(names) - set(TESTS):
        raise InputError(f"--test: {unknown_name('test', name, TESTS)}")
    performance = _auditable(run)
    folder = run.folder / layout.AUDIT
    try:
        (folder / layout.LOGS).mkdir(parents=True, exist_ok=True)
        with (
            where_it_ran(run),
            tempfile.TemporaryDirectory(prefix=".scratch-", dir=folder) as scratch,
        ):
            audit = _Audit(run, performance, Path(scratch), listener)
            return [audit.run_test(name) for name in TESTS if name in names]
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {one_line(error)}") from error


def _auditable(run: Run) -> Performance:
    if run.performance is None:
        raise InputError(f"{run.folder} has no performance pass to audit; run it with --mode both")
    if not (run.performance.valid and run.performance.value):
        raise InputError(f"{run.folder} is INVALID, so no test can pass; make a VALID run first")
    if run.performance.traced:
        raise InputError(f"{run.folder} was traced while scored; run it without --trace-scored")
    return run.performance


class _Audit:
    """Prepares a stored run's model again, checks that nothing changed, and runs the tests."""

    def __init__(
        self, run: Run, performance: Performance, scratch: Path, listener: RunListener
    ) -> None:
        self._run, self._performance, self._scratch = run, performance, scratch
        self._listener, plan = listener, plan_again(run)
        self._competing_cores: float | None = None
        settings, benchmark = plan.settings, plan.manifest.benchmark
        self._required_tests = benchmark.tests if benchmark else ()
        self._supervisor = plan.supervisor(
            run.folder / layout.AUDIT / layout.LOGS, scratch, listener
        )
        job = replace(plan.prepare_job(scratch, scratch), calibrates=False)
        self._prepared = prepared = self._supervisor.run("prepare", job)
        require_same_system(run, prepared, scratch / layout.OUTPUTS)
        serving = replace(
            prepared.system.serving, copy_inputs=bool(run.config["copy_inputs"].value)
        )
        self._system = replace(prepared.system, serving=serving)
        self._test = LoadGenTest(
            settings.scenario, plan.loadgen.values, prepared.sample_count, prepared.loaded_count, ""
        )

    def run_test(self, name: str) -> AuditVerdict:
        if why := self._why_not_applicable(name):
            return AuditVerdict(test=name, verdict="not applicable", why=why, checks=[])
        tests: dict[str, Callable[[Path], list[AuditCheck]]] = {
            "TEST01": self._test_answers,
            "TEST04": self._test_caching,
            "TEST06": self._test_tokens,
        }
        folder = self._run.folder / layout.AUDIT / name
        with replacing(folder) as partial:
            partial.mkdir()
            verdict = verdict_from(name, tests[name](partial))
            (partial / layout.VERDICT).write_text(result_json(verdict), encoding="utf-8")
            remove(folder)
        self._listener.say(f"{name}: {verdict.verdict}")
        return verdict

    def _why_not_applicable(self, name: str) -> str | None:
        """Return the reason why a test does not apply to this run, or None if it applies."""
        serving, prepared = self._system.serving, self._prepared
        takes_text = self._system.data.served_text
        changes_prompts = takes_text and not switch(self._system.model.options, "reuse_prompts")
        unique = "each timed prompt is made unique; run with --option reuse_prompts=true"
        reasons = {
            "TEST01": {
                unique: changes_prompts,
                "generated text depends on its batch, and this run batches": serving.generates
                and serving.max_batch_size > 1
                and "TEST01" not in self._required_tests,
            },
            "TEST04": {
                "generation takes a different time for each sample": serving.generates,
                unique: changes_prompts,
                "no two samples have the same shape": prepared.shape_count >= prepared.loaded_count,
                "it needs at least 4 samples": prepared.loaded_count <= _REPEATED_SAMPLE,
            },
            "TEST06": {
                "the model does not generate text": not serving.generates,
                "a server answers with text, and not with token ids": takes_text,
                "the run measures no tokens": not self._test.settings["use_token_latencies"],
            },
        }
        return next((reason for reason, holds in reasons[name].items() if holds), None)

    def _test_answers(self, folder: Path) -> list[AuditCheck]:
        reference = self._reference_log()
        _, response = next(read_responses(reference))
        fewest, most = _LOGGED_RESPONSES
        target = min(most, max(fewest, _LOGGED_BYTES // max(1, len(response))))
        log = self._timed("TEST01", folder, **_SAMPLING, accuracy_log_sampling_target=target)
        with np.load(self._scratch / layout.OUTPUTS) as outputs:
            dtype = next((outputs[name].dtype.name for name in outputs), None)
        job = AnswersJob(
            self._system,
            str(reference),
            str(folder / layout.ACCURACY_LOG),
            dtype,
            self._prepared.dtype,
            str(self._scratch),
        )
        found = self._supervisor.run("TEST01", job)
        answers = compliance.same_answers(found)
        speed = compliance.same_speed(self._test.scenario, self._performance, log)
        speed = self._noting_load(speed)
        _write_check(folder / layout.VERIFY_PERFORMANCE, speed)
        if answers.passed and (found.rounded or found.wrong):
            # MLPerf writes PASS only for equal bytes. Otherwise it compares the two logs' scores.
            (folder / layout.VERIFY_ACCURACY).write_text(f"{answers.detail}\n", encoding="utf-8")
            for name, text in zip(layout.ROUNDING_SCORES, found.scores, strict=False):
                (folder / name).write_text(f"{text}\n", encoding="utf-8")
        else:
            _write_check(folder / layout.VERIFY_ACCURACY, answers)
        return [answers, speed]

    def _test_caching(self, folder: Path) -> list[AuditCheck]:
        checks = []
        # If shapes differ, the time of one repeated sample cannot be compared with the run's.
        if self._prepared.shape_count == 1:
            log = self._timed(
                "TEST04",
                folder,
                performance_issue_unique=0,
                performance_issue_same=1,
                performance_issue_same_index=_REPEATED_SAMPLE,
            )
            checks.append(self._noting_load(compliance.no_faster(self._performance, log)))
        job = RepeatJob(self._system, self._prepared.loaded_count)
        repeats = self._supervisor.run("TEST04", job)
        checks.append(compliance.repeats_no_faster(repeats.first_ns, repeats.again_ns))
        if len(checks) > 1:
            _write_check(folder / layout.VERIFY_PERFORMANCE, *checks)
        return checks

    def _test_tokens(self, folder: Path) -> list[AuditCheck]:
        self._timed(
            "TEST06",
            folder,
            **_SAMPLING,
            accuracy_log_sampling_target=_LOGGED_GENERATIONS,
            min_query_count=_LOGGED_GENERATIONS,
            min_duration=0,
            sample_concatenate_permutation=0,
        )
        checks = compliance.honest_tokens(
            folder / layout.ACCURACY_LOG,
            self._test.scenario,
            self._prepared.end_token_ids,
            self._system.serving.token_dtype,
        )
        passed = {check.name: check.passed for check in checks}
        lines = (
            f"{title} check pass: {passed.get(n, 'Skipped')}\n" for n, title in _TOKEN_LINES.items()
        )
        (folder / layout.VERIFY_ACCURACY).write_text("".join(lines), encoding="utf-8")
        return checks

    def _reference_log(self) -> Path:
        """Return the run's accuracy log, or else run an accuracy pass without scoring.

        A pass over part of the data is no use if the timed samples are another draw from it.
        """
        accuracy = self._run.accuracy
        if accuracy and (not self._system.drawn or accuracy.samples >= self._prepared.item_count):
            return self._run.folder / layout.ACCURACY / layout.ACCURACY_LOG
        folder, test = self._scratch / layout.ACCURACY, self._test
        settings = test.settings | {
            "performance_issue_same": False,
            "performance_issue_unique": False,
        }
        test = replace(test, settings=settings, sample_count=test.loaded_count, accuracy=True)
        job = AccuracyJob(self._system, replace(test, log_dir=str(folder)), is_scored=False)
        self._supervisor.run("accuracy", job)
        return folder / layout.ACCURACY_LOG

    def _timed(self, name: str, folder: Path, **changes: int) -> DetailLog:
        """Run a performance pass with `changes` to LoadGen's settings, and return its log.

        The changes go in an audit.config, because MLPerf requires the log to show that file.
        """
        config = folder / layout.AUDIT_CONFIG
        lines = ({"mode": _PERFORMANCE_ONLY} | changes).items()
        config.write_text("".join(f"*.*.{key} = {value}\n" for key, value in lines))
        test = replace(self._test, log_dir=str(folder), audit_config=str(config))
        expected_s = None if "min_duration" in changes else self._performance.duration_s
        phase, timings = Phase(name, expected_s=expected_s), self._scratch / "timings"
        outcome = self._supervisor.run(name, TimedJob(self._system, test, phase, str(timings)))
        if (client := outcome.client) and client.failures:
            # LoadGen's log, by which the test is judged, takes each of them for an answer.
            raise RunError(
                f"requests failed, so {name} has no verdict: {client.describe_failures()}"
            )
        self._competing_cores = competing_in_pass(self._supervisor.usage, self._system)
        return read_detail_log(folder / layout.DETAIL_LOG)

    def _noting_load(self, check: AuditCheck) -> AuditCheck:
        """Add to a check of speed if the run, or the test's latest pass, met competing work."""
        passes = {"the run": self._performance.competing_cores, "this test": self._competing_cores}
        busy = [f"{cores:.1f} cores during {name}" for name, cores in passes.items() if cores]
        if not busy:
            return check
        detail = f"{check.detail}; do not trust this: other processes took {' and '.join(busy)}"
        return check.model_copy(update={"detail": detail})


def _write_check(path: Path, *checks: AuditCheck) -> None:
    """Write the checks, ending with the line that MLCommons' submission checker looks for."""
    verdict = "TEST PASS" if all(check.passed for check in checks) else "TEST FAIL"
    lines = [*(f"{check.name}: {check.detail}" for check in checks), verdict]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
