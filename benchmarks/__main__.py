"""`python -m benchmarks [NAME...]`. Exits with 1 if a target is missed."""

import sys

from rich.table import Table

from benchmarks.agent_overhead import agents
from benchmarks.harness_overhead import offline, single_stream
from benchmarks.layer_tracing import layer_tracing
from benchmarks.operator_tracing import operator_tracing
from benchmarks.span_volume import million_spans
from spanbench.errors import unknown_name
from spanbench.report.console import make_console
from spanbench.workflows.environment import describe_environment

BENCHMARKS = {
    each.__name__: each
    for each in (single_stream, offline, layer_tracing, operator_tracing, million_spans, agents)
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
            missed |= row.verdict.endswith("MISSED")
        console.print(table)
    return int(missed)


sys.exit(main(sys.argv[1:]))
