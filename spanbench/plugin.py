"""What a package needs in order to add a backend, a data set or a scorer."""

from spanbench.accuracy.base import Score, Scorer
from spanbench.agents.base import Agent, Backend, ModelRequest
from spanbench.agents.steps import GenerationSteps
from spanbench.datasets.base import Dataset, DatasetRequest

__all__ = [
    "Agent",
    "Backend",
    "Dataset",
    "DatasetRequest",
    "GenerationSteps",
    "ModelRequest",
    "Score",
    "Scorer",
]
