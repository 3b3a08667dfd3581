"""ImageNet in MLPerf's layout: images beside a `val_map.txt` of file names and labels."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spanbench.conf.inputs import InputSpec
from spanbench.conf.registry import require
from spanbench.conf.text_files import read_text
from spanbench.datasets.base import Array, DatasetRequest
from spanbench.datasets.classification import Classification
from spanbench.datasets.image_recipes import (
    DEFAULT_RECIPE,
    PROCESSOR_FILE,
    RECIPES,
    OwnProcessor,
    Recipe,
)
from spanbench.datasets.sample_cache import cached_sample
from spanbench.errors import InputError, one_line, unknown_name
from spanbench.store.cache import fingerprint

CLASS_COUNT = 1000
DEFAULT_SIDE = 224
_CACHE_VERSION = 1
_ENTRY = re.compile(r"(.*\S)\s+([0-9]{1,9})")
_LAYOUT = (
    "a folder with the ILSVRC2012 validation images (from image-net.org) and a val_map.txt "
    "whose lines are 'FILE LABEL'"
)


class ImageNet(Classification):
    """ILSVRC2012 validation images with a val_map.txt; needs --data-dir"""

    needs_data_dir = True

    def __init__(self, request: DatasetRequest) -> None:
        if request.data_dir is None:
            raise InputError(f"imagenet needs --data-dir: {_LAYOUT}")
        self._folder = Path(request.data_dir)
        self._val_map = self._folder / "val_map.txt"
        if not self._val_map.is_file():
            raise InputError(f"{self._val_map} does not exist; --data-dir should be {_LAYOUT}")
        self._recipe = _choose_recipe(request)
        require(self._recipe.modules, extra="imagenet", needed_by="imagenet")
        self.notes = []
        if request.recipe is None and request.processor_dir is None:
            self.notes.append(
                f"images are prepared with the '{DEFAULT_RECIPE}' recipe; if the model was trained "
                "with another, set preprocess.recipe in a manifest, or its accuracy will be too low"
            )
        self._side, self._channels_last = _geometry(request.inputs)
        self._cache_key = (_CACHE_VERSION, self._recipe, _decoder_versions(self._recipe))
        self._names, labels = _read_val_map(self._val_map)
        super().__init__(np.array(labels), CLASS_COUNT, request.label_offset)

    def load(self, index: int) -> Sequence[Array]:
        path = self._folder / self._names[index]
        try:
            file_bytes = path.read_bytes()
        except OSError as error:
            raise InputError(
                f"cannot read {path}: {error.strerror}; restore it or remove it from val_map.txt"
            ) from None
        # The crop is cached as bytes, a quarter of the size of the model's input.
        crop = cached_sample(
            fingerprint(self._cache_key, self._side, file_bytes),
            lambda: self._crop(path, file_bytes),
        )
        image = self._recipe.normalise(crop)
        return [image if self._channels_last else image.transpose(2, 0, 1)]

    def _crop(self, path: Path, file_bytes: bytes) -> Array:
        try:
            return self._recipe.crop(file_bytes, self._side)
        except Exception as error:
            cause = re.sub(r" <_io\.BytesIO.*>", "", one_line(error))
            raise InputError(
                f"{path} is not a whole image ({cause}); replace it or remove it from val_map.txt"
            ) from None


def _choose_recipe(request: DatasetRequest) -> Recipe | OwnProcessor:
    if request.recipe is None and (folder := request.processor_dir):
        return OwnProcessor(folder, read_text(Path(folder) / PROCESSOR_FILE))
    if (name := request.recipe or DEFAULT_RECIPE) not in RECIPES:
        raise InputError(f"preprocess.recipe: {unknown_name('recipe', name, RECIPES)}")
    return RECIPES[name]


def _decoder_versions(recipe: Recipe | OwnProcessor) -> list[str]:
    """Decoders and filters can round differently from one release to the next."""
    return [__import__(module).__version__ for module in recipe.modules]


def _geometry(inputs: tuple[InputSpec, ...]) -> tuple[int, bool]:
    """The crop's side, and whether channels come last, from the shape that the model takes."""
    if not inputs or len(shape := inputs[0].shape) != 3:
        return DEFAULT_SIDE, False
    side = shape[1] if isinstance(shape[1], int) else DEFAULT_SIDE
    return side, shape[2] == 3 and shape[0] != 3


def _read_val_map(path: Path) -> tuple[list[str], list[int]]:
    names, labels = [], []
    for number, line in enumerate(read_text(path, limit_mb=100).split("\n"), start=1):
        if not line.strip():
            continue
        entry = _ENTRY.fullmatch(line.strip()) if len(line) < 5000 else None
        if not entry or int(entry[2]) >= CLASS_COUNT:
            raise InputError(
                f"{path}, line {number}: expected a file name, a space and a label from 0 to "
                f"{CLASS_COUNT - 1}, found '{line.strip()[:80]}'"
            )
        names.append(entry[1])
        labels.append(int(entry[2]))
    if not names:
        raise InputError(f"{path} lists no images")
    return names, labels
