"""COCO's mean average precision, by pycocotools."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from weldnn.evaluation.truth import Annotation

_COCO_KEYPOINTS = 17
_SHARE_OF_BOX = 0.53
"""What a person covers of their box. Trainers take it for the scale of keypoints where no area is labelled."""


def average_precision(
    kind: str,
    sizes: Mapping[str, tuple[int, int]],
    truth: Mapping[str, list[Annotation]],
    found: Mapping[str, list[Annotation]],
) -> tuple[float, float] | None:
    """Over overlaps from 0.5 to 0.95, and at 0.5, for the pictures in `sizes`. None if there is nothing to find.

    The kind is "bbox", "segm" or "keypoints".
    """
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        labelled = _indexed(kind, sizes, truth)
        evaluator = COCOeval(labelled, _indexed(kind, sizes, found), kind)
        # Only the figures for objects of all sizes are wanted, which takes a quarter of the time.
        settings = evaluator.params
        settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]
        if kind == "keypoints" and labelled.anns:
            count = len(labelled.anns[1]["keypoints"]) // 3
            if count != _COCO_KEYPOINTS:
                settings.kpt_oks_sigmas = np.full(count, 1 / count)
        evaluator.evaluate()
        evaluator.accumulate()
    precisions = evaluator.eval["precision"]
    if not (counted := precisions > -1).any():
        return None
    return float(precisions[counted].mean()), float(precisions[0][counted[0]].mean())


def compressed(mask: dict[str, Any]) -> dict[str, Any]:
    """Run lengths as a short string."""
    from pycocotools.mask import frPyObjects

    return frPyObjects(mask, *mask["size"])


def _indexed(kind: str, sizes: Mapping[str, tuple[int, int]], pictures: Mapping[str, list[Annotation]]) -> Any:
    """Everything gets a new id: pycocotools takes a match with the id 0 for none, and tools repeat ids."""
    from pycocotools.coco import COCO

    images, annotations = list[dict[str, int]](), list[Annotation]()
    for image, (path, (width, height)) in enumerate(sizes.items(), 1):
        images.append({"id": image, "width": width, "height": height})
        for one in pictures[path]:
            area = one.get("area") or one["bbox"][2] * one["bbox"][3] * _SHARE_OF_BOX
            annotations.append({"iscrowd": 0} | one | {"id": len(annotations) + 1, "image_id": image, "area": area})
            if kind == "keypoints":
                annotations[-1]["num_keypoints"] = sum(mark > 0 for mark in one["keypoints"][2::3])
    categories = [{"id": number} for number in sorted({one["category_id"] for one in annotations})]
    coco = COCO()
    coco.dataset = {"images": images, "annotations": annotations, "categories": categories}
    coco.createIndex()
    return coco
