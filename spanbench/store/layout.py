"""The names inside a run folder."""

RESULT = "result.json"
LOGS = "logs"
PERFORMANCE = "performance"
BATCHES = "performance/batches.parquet"
MEMORY = "performance/memory.parquet"
ACCURACY = "accuracy"
ACCURACY_TEXT = "accuracy/accuracy.txt"
OUTPUTS = "outputs.npz"
TRACE = "trace.parquet"

DETAIL_LOG = "mlperf_log_detail.txt"
ACCURACY_LOG = "mlperf_log_accuracy.json"
