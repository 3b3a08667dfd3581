"""What this backend can do. The parent reads this module, so it imports no HTTP client."""

from spanbench.agents.base import Backend, load_on_use
from spanbench.models.urls import TENSOR_API

BACKEND = Backend(
    load_on_use("spanbench.agents.kserve.agent:KServeAgent"),
    formats=(TENSOR_API,),
    requires=("aiohttp", "orjson", "uvloop"),
    options=("tensors",),
    start_up_s=1.0,
    describe_served=load_on_use("spanbench.agents.kserve.agent:describe"),
)
