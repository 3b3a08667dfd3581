"""Load COCO's 2017 validation images. A response is MLPerf's seven floats for each detection."""

from collections.abc import Sequence

import numpy as np

from spanbench.conf.registry import require
from spanbench.conf.tasks import Detection
from spanbench.datasets.base import Array, DatasetRequest
from spanbench.datasets.files import data_file, json_contents, text_field
from spanbench.datasets.vision.detections import check_detections, find_detections
from spanbench.datasets.vision.image_recipes import (
    DETECTION_RECIPES,
    choose_recipe,
    image_geometry,
    read_image,
)

ANNOTATIONS = "annotations/instances_val2017.json"
_DEFAULT_RECIPE = "detr"
_LAYOUT = f"a folder with {ANNOTATIONS} and the images in val2017/ (from cocodataset.org)"


class Coco:
    """COCO 2017 validation images for object detection; needs --data-dir"""

    needs_data_dir = True
    response_dtype = np.dtype(np.float32)

    def __init__(self, request: DatasetRequest) -> None:
        self._checked_shapes: set[tuple[object, ...]] = set()
        self.annotations_path = data_file(request, "coco", ANNOTATIONS, _LAYOUT)
        self._folder = self.annotations_path.parents[1] / "val2017"
        self._recipe, self.notes = choose_recipe(request, DETECTION_RECIPES, _DEFAULT_RECIPE)
        require(["pycocotools", "PIL"], extra="coco", needed_by="coco")
        require(self._recipe.modules, extra="imagenet", needed_by="this image recipe")
        self._side, self._channels_last = image_geometry(request.inputs)
        self._takes_bytes = bool(request.inputs) and request.inputs[0].dtype == "uint8"
        self.detection = request.detection or Detection()
        # Only the scorer keeps the annotations, so that they take no memory in the timed process.
        with json_contents(self.annotations_path, _LAYOUT) as contents:
            images = contents["images"]
            self._names = [text_field(image, "file_name") for image in images]
            self.image_ids = [image["id"] for image in images]
            self.sizes = [(int(image["width"]), int(image["height"])) for image in images]
            self.category_ids = [int(category["id"]) for category in contents["categories"]]
            if not contents["annotations"] or not self.category_ids:
                raise ValueError("it lists no objects")
        highest = len(self.category_ids) if self.detection.use_inv_map else max(self.category_ids)
        self._label_count = highest + 1
        self._label_offset = request.label_offset

    def __len__(self) -> int:
        return len(self._names)

    def load(self, index: int) -> Sequence[Array]:
        image = read_image(
            self._folder / self._names[index],
            lambda file_bytes: self._recipe.crop(file_bytes, self._side),
            fix="fetch it again",
        )
        image = image.astype(np.uint8) if self._takes_bytes else self._recipe.normalise(image)
        return [image if self._channels_last else image.transpose(2, 0, 1)]

    def respond(self, outputs: Sequence[Array], indices: list[int]) -> Sequence[Array]:
        shapes = (len(indices), *[output.shape for output in outputs])
        if shapes not in self._checked_shapes:
            label_count = self._label_count - self._label_offset
            check_detections(outputs, self.detection, len(indices), label_count)
            self._checked_shapes.add(shapes)
        boxes, scores, labels, kept = find_detections(outputs, self.detection)
        rows = np.empty((*scores.shape, 7), dtype=self.response_dtype)
        rows[..., 0] = np.array(indices)[:, None]
        rows[..., 1:5] = boxes
        rows[..., 5] = scores
        rows[..., 6] = labels + self._label_offset
        return [image[chosen] for image, chosen in zip(rows, kept, strict=True)]
