"""Define the schema of `roof` in `result.json`: the fastest that the machine was seen to work."""

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt


class Roof(BaseModel):
    flops_per_s: dict[str, PositiveFloat] = Field(min_length=1)
    """This is the peak rate of matrix products for each type, such as `float32`."""
    bytes_per_s: dict[PositiveInt, PositiveFloat] = Field(min_length=1)
    """This is the bandwidth for each size of data, in bytes. The largest fits in no cache."""
    busy: bool = False
    """Other work was running during every measurement, so the real limits may be higher."""
