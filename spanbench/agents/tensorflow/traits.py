"""What this backend can do. The parent reads this module, so it imports no framework."""

from functools import partial

from spanbench.agents.base import Backend, load_on_use
from spanbench.models.formats import FileFormat
from spanbench.tracer.operators import TraceTraits

_READER = "spanbench.agents.tensorflow.reader"
_file_format = partial(FileFormat, requires=("tensorflow",), extra="tensorflow")
_FILE_FORMATS = (
    _file_format(
        "savedmodel",
        load_on_use("spanbench.agents.tensorflow.saved_model:read_saved_model"),
        has_signatures=True,
    ),
    _file_format("keras", load_on_use(f"{_READER}:read_keras")),
    _file_format("graphdef", load_on_use(f"{_READER}:read_frozen_graph")),
)

BACKEND = Backend(
    load_on_use("spanbench.agents.tensorflow.agent:TensorFlowAgent"),
    formats=("definition", "factory", *(each.name for each in _FILE_FORMATS)),
    requires=("tensorflow", "keras"),
    extra="tensorflow",
    options=("xla", "outputs", "signature"),
    default_rank=3,
    gives_gradients=True,
    trace_traits=TraceTraits(fuses_into_products=True, blocks_from_operators=True),
    file_formats=_FILE_FORMATS,
    seed=lambda tf, seed: tf.random.set_seed(seed),
    model_class="keras.Layer",
    watch=load_on_use("spanbench.agents.tensorflow.live:LiveKeras"),
    read_inputs=load_on_use(f"{_READER}:with_keras_inputs"),
    picklable=load_on_use("spanbench.agents.tensorflow.keras_files:WithOwnClasses"),
    faster_dtypes=("tf32", "float16", "bfloat16"),
    faster_options=({"xla": "true"},),
    roof_probe=load_on_use("spanbench.agents.tensorflow.roof_probe:TensorFlowProbe"),
    why_random="In TensorFlow, look for a layer that is called with training=True, or tf.random.",
)
