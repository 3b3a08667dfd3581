"""`python -m benchmarks [NAME...]` runs benchmarks, and exits with 1 if a target is missed.

A benchmark is a function that returns rows. Its docstring is the title of its table.
"""

import sys

from rich.table import Table

from benchmarks.agent_overhead import agents
from benchmarks.comparisons import compare_controls, compare_planted
from benchmarks.findings import findings
from benchmarks.flight_memory import flight_memory, flight_memory_short
from benchmarks.harness_overhead import offline, single_stream
from benchmarks.large_accuracy import large_accuracy
from benchmarks.layer_tracing import layer_tracing
from benchmarks.log_scoring import log_scoring
from benchmarks.operator_tracing import operator_tracing
from benchmarks.peak_rate import peak_rate
from benchmarks.served_peers import served_agreement, served_requests, served_tokens
from benchmarks.server_limits import server_memory, server_peak
from benchmarks.show_scaling import show_scaling
from benchmarks.span_volume import million_spans
from benchmarks.start_up import start_up
from benchmarks.tuning import tune_against_sweep, tune_controls
from spanbench.errors import unknown_name
from spanbench.report.terminal.console import make_console
from spanbench.workflows.run.environment import describe_environment

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(start_up, single_stream, offline, server_peak, agents),
        *(layer_tracing, operator_tracing, million_spans),
        *(log_scoring, show_scaling, large_accuracy, server_memory),
        *(flight_memory, flight_memory_short),
        *(compare_controls, compare_planted, peak_rate, findings),
        *(tune_controls, tune_against_sweep),
        *(served_agreement, served_requests, served_tokens),
    )
}


def main(names: list[str]) -> int:
    for name in set(names) - set(BENCHMARKS):
        sys.exit(unknown_name("benchmark", name, BENCHMARKS))
    console, machine = make_console(), describe_environment()
    console.print(f"{machine.cpu}, {machine.cpu_count} cores, Python {machine.versions['python']}")
    missed = False
    for name in names or BENCHMARKS:
        console.print(f"\n{BENCHMARKS[name].__doc__}", style="bold")
        table = Table("", "Measured", "Ratio", "95% interval", "Target", box=None)
        for row in BENCHMARKS[name]():
            ratio = row.ratio
            cells = (
                (f"{ratio.ratio:.3f}", f"{ratio.low:.3f} to {ratio.high:.3f}")
                if ratio
                else ("", "")
            )
            table.add_row(row.name, row.figure, *cells, row.verdict)
            missed |= row.missed
        console.print(table)
    return int(missed)


sys.exit(main(sys.argv[1:]))
