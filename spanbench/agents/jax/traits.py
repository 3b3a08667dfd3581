"""What this backend can do. The parent reads this module, so it imports no framework."""

from spanbench.agents.base import Backend, load_on_use
from spanbench.models.formats import FileFormat
from spanbench.tracer.operators import TraceTraits

BACKEND = Backend(
    load_on_use("spanbench.agents.jax.agent:JaxAgent"),
    formats=("definition", "factory", "jax-export"),
    requires=("jax", "jaxlib"),
    extra="jax",
    options=("outputs",),
    default_rank=4,
    trace_traits=TraceTraits(blocks_from_operators=True),
    file_formats=(
        FileFormat(
            "jax-export",
            load_on_use("spanbench.agents.jax.reader:read_exported"),
            requires=("jax", "flatbuffers"),
            extra="jax",
        ),
    ),
    faster_dtypes=("tf32", "float16", "bfloat16"),
    roof_probe=load_on_use("spanbench.agents.jax.roof_probe:JaxProbe"),
    why_random="In JAX, look for a callback to Python, as a compiled function keeps no state.",
)
