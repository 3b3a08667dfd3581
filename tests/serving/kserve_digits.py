"""Serve digits-mlp's weights with KServe. This runs in KServe's own environment.

Usage: kserve_digits.py WEIGHTS PORT [ZIPKIN_ADDRESS]

The model `digits` lists its input in its metadata, and `unlisted` does not.
"""

import sys

import kserve
import numpy as np
import uvicorn
from opentelemetry import trace
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from safetensors.numpy import load_file


class Unlisted(kserve.Model):
    def __init__(self, name, weights):
        super().__init__(name)
        self.weights, self.ready = weights, True

    def predict(self, request, headers=None):
        x = request.inputs[0].as_numpy()
        for layer in ("fc1", "fc2", "fc3"):
            x = x @ self.weights[f"{layer}.weight"].T + self.weights[f"{layer}.bias"]
            x = x if layer == "fc3" else np.maximum(x, 0)
        output = kserve.InferOutput("logits", list(x.shape), "FP32", x)
        is_binary = request.use_binary_outputs
        return kserve.InferResponse("1", self.name, [output], use_binary_outputs=is_binary)


class Listed(Unlisted):
    def get_input_types(self):
        return [{"name": "pixels", "datatype": "FP32", "shape": [-1, 64]}]

    def get_output_types(self):
        return [{"name": "logits", "datatype": "FP32", "shape": [-1, 10]}]


def export_spans_to(zipkin_address):
    """FastAPI makes the spans. Only a request with a sampled `traceparent` gets any."""
    provider = TracerProvider(ParentBased(ALWAYS_OFF), Resource({"service.name": "kserve"}))
    exporter = ZipkinExporter(endpoint=f"{zipkin_address}/api/v2/spans")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=200))
    trace.set_tracer_provider(provider)


def main(weights_file, port, zipkin_address=None):
    if zipkin_address:
        export_spans_to(zipkin_address)
    # KServe has no option for its host, and its gRPC server always listens on every interface.
    config = uvicorn.Config
    uvicorn.Config = lambda *args, **options: config(*args, **options | {"host": "127.0.0.1"})
    weights = load_file(weights_file)
    server = kserve.ModelServer(int(port), enable_grpc=False, enable_latency_logging=False)
    server.start([Listed("digits", weights), Unlisted("unlisted", weights)])


if __name__ == "__main__":
    main(*sys.argv[1:])
