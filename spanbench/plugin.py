"""What a package needs in order to add a backend, a data set or a scorer.

See docs/architecture.md. The dataclasses may gain fields, so make them with keywords.
"""

from spanbench.accuracy.base import Responses, Score, Scorer, first_answers
from spanbench.agents.base import (
    Agent,
    Backend,
    Compiles,
    LevelUnavailableError,
    ModelRequest,
    OperatorProfiler,
    TracesOperators,
)
from spanbench.agents.steps import GenerationSteps
from spanbench.conf.inputs import InputSpec
from spanbench.conf.tasks import Detection, Generation
from spanbench.datasets.base import Dataset, DatasetRequest
from spanbench.models.artifact import Artifact
from spanbench.tracer.operators import Capture, Operator

__all__ = [
    "Agent",
    "Artifact",
    "Backend",
    "Capture",
    "Compiles",
    "Dataset",
    "DatasetRequest",
    "Detection",
    "Generation",
    "GenerationSteps",
    "InputSpec",
    "LevelUnavailableError",
    "ModelRequest",
    "Operator",
    "OperatorProfiler",
    "Responses",
    "Score",
    "Scorer",
    "TracesOperators",
    "first_answers",
]
