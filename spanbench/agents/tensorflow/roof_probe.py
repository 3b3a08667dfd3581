"""The work that shows a device's peak FLOP/s and bandwidth through TensorFlow."""

from collections.abc import Callable, Sequence

from spanbench.agents.base import Workload, queued
from spanbench.agents.tensorflow.framework import tf


class TensorFlowProbe:
    def __init__(self, device: str, threads: int) -> None:
        self._device = "/CPU:0" if device == "cpu" else f"/GPU:{device.partition(':')[2] or 0}"
        tf.config.threading.set_intra_op_parallelism_threads(threads)

    def product(self, side: int, dtype: str) -> Workload:
        with tf.device(self._device):
            matrix = tf.ones((side, side), "float32" if dtype == "tf32" else dtype)

        def multiply() -> object:
            tf.config.experimental.enable_tensor_float_32_execution(dtype == "tf32")
            return tf.matmul(matrix, matrix)

        return self._waited_for(multiply, 2 * side**3)

    def streams(self, size_bytes: int) -> Sequence[Workload]:
        with tf.device(self._device):
            values = tf.ones(size_bytes // 8)
        return [self._waited_for(lambda: tf.negative(values), size_bytes)]

    def _waited_for(self, work: Callable[[], object], amount: int) -> Workload:
        def placed() -> object:
            with tf.device(self._device):
                return work()

        if "CPU" in self._device:
            return placed, amount
        return queued(placed, amount, lambda _: tf.test.experimental.sync_devices())
