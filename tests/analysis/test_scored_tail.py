from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from spanbench.analysis.tail.recorded import read_recorded
from spanbench.analysis.trace.span_tree import ViewUnavailableError
from spanbench.analysis.views.registry import RunViews
from spanbench.errors import InputError
from spanbench.report.tables.formats import table_json
from spanbench.store import layout
from spanbench.store.tables import read_columns, write_table
from tests.analysis.scored import FAULTS, MS, RIVAL, computing, one_in_fifty, scored, stall
from tests.analysis.traces import served, span_table

ASLEEP, BUSY = FAULTS["blocked"], FAULTS["compute"]


def tail(run):
    return RunViews(run).table("tail")


def shares(found):
    """The share of each kind that has over 5%."""
    total = Counter()
    for row in found.rows:
        total[row["kind"]] += row["share"]
    assert sum(total.values()) == pytest.approx(1)
    return {kind: share for kind, share in total.items() if share > 0.05}


def only(kind):
    return {kind: pytest.approx(1, abs=0.05)}


def noted(found, words):
    return any(words in note for note in found.notes)


def poisson(qps, count=3000):
    arrivals = np.cumsum(np.random.default_rng(1).exponential(1e9 / qps, count)).astype(int)
    return arrivals - arrivals[0]


@pytest.mark.parametrize("kind", FAULTS)
def test_each_cause_is_named_with_its_size(tmp_path, kind):
    found = tail(scored(tmp_path, one_in_fifty(FAULTS[kind])))
    assert shares(found) == only(kind)
    first = table_json(found)["rows"][0]
    assert first["cause"] == first["name"]
    assert first["extra_ns"] == pytest.approx(20 * MS, rel=0.01)
    assert found.figure("slow_latency_ns") == pytest.approx(21 * MS, rel=0.01)
    assert found.figure("median_latency_ns") == pytest.approx(1.01 * MS, rel=0.01)
    assert found.figure("when") == "periodically, every 50 queries"


@pytest.mark.parametrize("kind", FAULTS)
def test_a_quick_model_whose_batches_share_readings(tmp_path, kind):
    cost = one_in_fifty(FAULTS[kind], computing(3000))
    found = tail(scored(tmp_path, cost, read_every=100))
    assert shares(found) == only(kind)
    assert noted(found, "read once in about")


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("setting", [{}, {"batch": 8}, {"workers": 2}], ids=str)
def test_the_queue_behind_a_stall_belongs_to_its_cause(tmp_path, kind, setting):
    longer = {name: 10 * rise for name, rise in FAULTS[kind].items()}

    def cost(number, _):
        return computing(MS) + (stall(longer, 200 * MS) if number in (900, 901) else Counter())

    found = tail(scored(tmp_path, cost, arrivals=poisson(500), **setting))
    assert found.rows[0]["kind"] == kind
    assert found.rows[0]["share"] > 0.85
    assert found.rows[0]["behind_ns"] > 100 * MS


def test_overload_is_queueing_and_grows(tmp_path):
    found = tail(scored(tmp_path, one_in_fifty(ASLEEP, time_ns=3 * MS), arrivals=poisson(3000)))
    assert (found.rows[0]["kind"], found.figure("pattern")) == ("queue", "growing")
    assert found.rows[0]["share"] > 0.85


def test_a_large_batch_is_blamed_on_its_size(tmp_path):
    arrivals = np.sort([*range(0, 2000 * 20 * MS, 20 * MS), *[500 * 20 * MS, 900 * 20 * MS] * 15])
    run = scored(tmp_path, lambda _, each: computing(MS * len(each)), arrivals=arrivals, batch=16)
    assert shares(tail(run)) == only("batch_size")


@pytest.mark.parametrize(
    "hiccups",
    [
        {},
        {700: stall(RIVAL | {"cpu_wait_ns": 5 * MS}, 5 * MS)},
        dict.fromkeys(range(500, 700), computing(800_000)),
    ],
    ids=["none", "one preemption", "a slower clock"],
)
def test_noise_names_no_cause(tmp_path, hiccups):
    found = tail(scored(tmp_path, lambda n, _: computing(MS) + hiccups.get(n, Counter())))
    assert [row["kind"] for row in found.rows] == ["unexplained"]
    assert (found.figure("stands_out"), found.figure("when")) == (False, None)


def test_two_causes_share_the_tail(tmp_path):
    planted = {0: stall(ASLEEP, 30 * MS), 100: computing(10 * MS)}
    found = tail(scored(tmp_path, lambda n, _: computing(MS) + planted.get(n % 200, Counter())))
    assert shares(found) == pytest.approx({"blocked": 0.75, "compute": 0.25}, abs=0.01)


def test_two_causes_share_one_batch(tmp_path):
    both = {"cpu_ns": 8 * MS, "gc_ns": 8 * MS, "cpu_wait_ns": 12 * MS, "voluntary_switches": 1}
    found = tail(scored(tmp_path, one_in_fifty(both)))
    assert shares(found) == pytest.approx({"cpu_wait": 0.6, "gc": 0.4}, abs=0.01)


@pytest.mark.parametrize(
    ("usual", "counters", "kind"),
    [
        # The framework's threads do the work while the caller sleeps, as in JAX.
        ({"pool_cpu_ns": 2 * MS}, {"pool_cpu_ns": 40 * MS}, "compute"),
        ({"pool_cpu_ns": 2 * MS}, {}, "blocked"),
        ({"pool_cpu_ns": 2 * MS}, {"pool_wait_ns": 20 * MS}, "cpu_wait"),
        # The caller works too, and the threads spin while they wait for each other, as in OpenMP.
        ({"cpu_ns": MS, "pool_cpu_ns": MS}, {"pool_cpu_ns": 20 * MS}, "blocked"),
        ({"cpu_ns": MS, "pool_cpu_ns": MS}, BUSY | {"pool_wait_ns": 20 * MS}, "cpu_wait"),
        # Huge pages are cleared; a file is paged in; a few faults come with other work.
        ({"cpu_ns": MS}, BUSY | {"system_ns": 20 * MS, "minor_faults": 80}, "page_faults"),
        ({"cpu_ns": MS}, {"major_faults": 4}, "page_faults"),
        ({"cpu_ns": MS}, BUSY | {"minor_faults": 80}, "compute"),
        # Another thread collects garbage, and holds the interpreter lock.
        ({"cpu_ns": MS}, {"gc_ns": 20 * MS}, "gc"),
    ],
)  # fmt: skip
def test_counters_that_could_mislead(tmp_path, usual, counters, kind):
    cost = one_in_fifty(counters, stall(usual | ASLEEP, MS))
    assert shares(tail(scored(tmp_path, cost))) == only(kind)


def test_time_that_a_hypervisor_stole_is_a_wait_for_a_cpu(tmp_path):
    assert shares(tail(scored(tmp_path, one_in_fifty({})))) == only("cpu_wait")


def test_throttling_is_named(tmp_path):
    first = tail(scored(tmp_path, one_in_fifty(RIVAL | {"throttled_ns": 40 * MS}))).rows[0]
    assert (first["kind"], first["cause"]) == ("cpu_wait", "throttled by a CPU quota")


@pytest.mark.parametrize(
    ("counters", "tick_ns", "kind"),
    [
        (ASLEEP, 1, "blocked"),
        (RIVAL | ASLEEP, 1, "unexplained"),
        (FAULTS["compute"], 4 * MS, "compute"),
        (FAULTS["compute"], 50 * MS, "unexplained"),
    ],
)
def test_a_kernel_with_fewer_counters_or_a_coarse_clock(tmp_path, counters, tick_ns, kind):
    run = scored(tmp_path, one_in_fifty(counters), without=["cpu_wait_ns"], tick_ns=tick_ns)
    found = tail(run)
    assert found.rows[0]["kind"] == kind
    assert found.rows[0]["share"] > 0.85
    assert noted(found, "does not time waits")


@pytest.mark.parametrize(
    ("planted", "kind"), [("compute", "unexplained"), ("blocked", "unexplained"), ("gc", "gc")]
)
def test_a_wait_for_a_gpu_is_not_called_computing(tmp_path, planted, kind):
    assert shares(tail(scored(tmp_path, one_in_fifty(FAULTS[planted]), device="cuda:0"))) == only(
        kind
    )


@pytest.mark.parametrize("setting", [{}, {"scenario": "MultiStream", "batch": 4, "count": 8000}])
def test_a_slow_sample_is_named_by_its_index_in_the_data(tmp_path, setting):
    found = tail(
        scored(tmp_path, lambda _, each: computing(MS + 20 * MS * each.count(7)), **setting)
    )
    assert found.rows[0]["cause"] == "slow samples"
    assert found.rows[0]["share"] > 0.85
    assert noted(found, "counted from 0: 107.")


def test_samples_that_are_seldom_seen_are_not_blamed_for_a_stall(tmp_path):
    assert shares(tail(scored(tmp_path, one_in_fifty(ASLEEP), sizes=[4] * 1500))) == only("blocked")


@pytest.mark.parametrize("setting", [{}, {"scenario": "Offline", "batch": 4}])
@pytest.mark.parametrize(
    ("stall_ns", "cause"), [(0, "long inputs or outputs"), (300 * MS, "blocked")]
)
def test_long_inputs_are_told_from_stalls(tmp_path, setting, stall_ns, cause):
    lengths = np.random.default_rng(2).lognormal(3, 0.7, 20_000).astype(int) + 1

    def cost(number, samples):
        padded = int(lengths[samples].max())
        spent = computing(len(samples) * (50_000 * padded + 100 * padded**2))
        return spent + stall(ASLEEP, stall_ns * (number % 50 == 49))

    first = tail(scored(tmp_path, cost, sizes=lengths, **setting)).rows[0]
    assert (first["cause"], first["share"]) == (cause, pytest.approx(1, abs=0.05))


def with_requests(run, output_tokens):
    issued_ns, start_ns = read_columns(run.folder / layout.BATCHES, "issued_ns", "start_ns")
    count = len(start_ns)
    columns = {"issued_ns": issued_ns, "sent_ns": start_ns, "sample": np.arange(count) % 49}
    columns |= {"input_tokens": pa.nulls(count, pa.int64()), "output_tokens": output_tokens}
    write_table(run.folder / layout.REQUESTS, pa.table(columns | {"error": pa.nulls(count)}))
    return run


@pytest.mark.parametrize(
    ("stall_ns", "cause"), [(0, "long inputs or outputs"), (9000 * MS, "in the server")]
)
def test_a_served_models_tail_is_its_long_answers_or_else_in_the_server(tmp_path, stall_ns, cause):
    tokens = np.random.default_rng(3).geometric(0.05, 2000)
    run = scored(
        tmp_path,
        lambda n, _: computing(int(tokens[n]) * MS + stall_ns * (n % 50 == 49)),
        source={"url": "http://127.0.0.1/v1"},
    )
    (tmp_path / layout.COUNTERS).unlink()
    found = tail(with_requests(run, tokens))
    assert (found.rows[0]["cause"], found.rows[0]["share"]) == (cause, pytest.approx(1, abs=0.05))
    assert noted(found, "in the server")


def test_a_run_without_counters_is_unexplained(tmp_path):
    run = scored(tmp_path, one_in_fifty(ASLEEP))
    (tmp_path / layout.COUNTERS).unlink()
    assert shares(found := tail(run)) == only("unexplained")
    assert found.figure("stands_out")
    assert noted(found, "no counters")


@pytest.mark.parametrize("kept_bytes", [0, 20, 100_000])
def test_damaged_counters_are_named(tmp_path, kept_bytes):
    run, path = scored(tmp_path, one_in_fifty(ASLEEP)), tmp_path / layout.COUNTERS
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"counters\.npz is damaged"):
        read_recorded(run)


def test_a_few_queries_have_no_tail(tmp_path):
    with pytest.raises(ViewUnavailableError, match="has 9; raise --duration"):
        tail(scored(tmp_path, one_in_fifty(ASLEEP), count=9))


CHANCE = np.random.default_rng(4).random(2000)


@pytest.mark.parametrize(
    ("pattern", "stall_ms"),
    [
        ("start", lambda n: 20 * (n < 30)),
        ("once", lambda n: 200 * (n == 1000)),
        ("bursts", lambda n: 20 * (n // 10 in (30, 71, 150, 165))),
        ("periodic", lambda n: 20 * (n > 1500 and n % 25 == 0)),
        ("growing", lambda n: n / 100),
        ("growing", lambda n: n / 100 * (CHANCE[n] < 0.05)),
        ("late", lambda n: 20 * (n > 1200 and CHANCE[n] < 0.04)),
        ("throughout", lambda n: 20 * (CHANCE[n] < 0.02)),
    ],
)
def test_it_says_when(tmp_path, pattern, stall_ms):
    run = scored(tmp_path, lambda n, _: computing(MS) + stall(ASLEEP, int(stall_ms(n) * MS)))
    assert tail(run).figure("pattern") == pattern


def traced(folder, counters, layers, **trace):
    """A scored pass with stalls of 20 ms, and a trace whose call N spends `layers(N)`."""
    run = scored(folder, one_in_fifty(counters), trace=trace)
    roots = served(range(0, 500 * 100 * MS, 100 * MS), lambda number, _: layers(number))
    write_table(folder / layout.TRACE, span_table(roots))
    return tail(run)


def in_b(stall_ns, every=50):
    return lambda n: {"a": 900_000, "b": 100_000 + stall_ns * (n % every == every - 1)}


def test_a_stall_that_the_trace_reproduced_is_placed_in_its_layer(tmp_path):
    first = traced(tmp_path, ASLEEP, in_b(21 * MS)).rows[0]
    assert (first["cause"], first["kind"], first["why"]) == ("b", "layer", "blocked")
    assert first["extra_ns"] == pytest.approx(20 * MS, rel=0.01)
    assert {int(each[1:]) % 50 for each in first["trace_ids"].split()} == {49}


@pytest.mark.parametrize(
    "layers", [in_b(0), in_b(2 * MS), in_b(200 * MS), in_b(20 * MS, every=400)]
)
def test_no_layer_is_blamed_for_a_tail_that_the_trace_lacks(tmp_path, layers):
    found = traced(tmp_path, ASLEEP, layers)
    assert shares(found) == only("blocked")
    assert noted(found, "did not reproduce")
    assert noted(found, "--trace-scored")


def test_a_layer_that_lost_its_cpu_is_innocent(tmp_path):
    assert shares(traced(tmp_path, RIVAL, in_b(20 * MS))) == only("cpu_wait")


def test_a_delay_in_every_layer_is_placed_in_none(tmp_path):
    found = traced(tmp_path, ASLEEP, lambda n: dict.fromkeys("abcd", MS + 5 * MS * (n % 50 == 9)))
    assert shares(found) == only("blocked")
    assert noted(found, "no one layer")
