"""These are the names of the files and folders inside a run folder."""

RESULT = "result.json"
LOGS = "logs"
UNFINISHED = "logs/unfinished"
"""LoadGen's logs stay here until their pass has ended without an error."""
PERFORMANCE = "performance"
BATCHES = "performance/batches.parquet"
ARRIVALS = "performance/arrivals.parquet"
COUNTERS = "performance/counters.npz"
COUNTER_NAMES = (
    *("cpu_ns", "cpu_wait_ns", "voluntary_switches", "involuntary_switches", "minor_faults"),
    *("major_faults", "system_ns", "pool_cpu_ns", "pool_wait_ns", "throttled_ns"),
)
"""The running totals in that file. The pool is the framework's own threads."""
REQUESTS = "performance/requests.parquet"
SERVER_METRICS = "performance/server_metrics.parquet"
MEMORY = "performance/memory.parquet"
ENERGY = "performance/energy.parquet"
ACCURACY = "accuracy"
ACCURACY_TEXT = "accuracy/accuracy.txt"
OUTPUTS = "outputs.npz"
TRACE = "trace.parquet"
REPORT = "report.html"
GRADIENTS = "gradients.json"
GRADIENTS_CSV = "gradients.csv"
REPEATS = "repeats"
PROBES = "probes"
COMPARISON = "comparison.json"
AUDIT = "audit"
LIVE_OBJECT = "live-object"
"""A model that was passed as a Python object is in this folder, which is gone after the run."""

VERDICT = "verdict.json"
AUDIT_CONFIG = "audit.config"
VERIFY_ACCURACY = "verify_accuracy.txt"
VERIFY_PERFORMANCE = "verify_performance.txt"
ROUNDING_SCORES = ("baseline_accuracy.txt", "compliance_accuracy.txt")

SUMMARY_LOG = "mlperf_log_summary.txt"
DETAIL_LOG = "mlperf_log_detail.txt"
ACCURACY_LOG = "mlperf_log_accuracy.json"
