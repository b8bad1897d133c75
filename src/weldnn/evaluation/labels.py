"""Finding the labels of a folder of pictures."""

from pathlib import Path

from weldnn.errors import InputError
from weldnn.evaluation.coco import read_coco
from weldnn.evaluation.folders import read_classes
from weldnn.evaluation.truth import Truth
from weldnn.evaluation.yolo import read_yolo, usual_folder


def read_labels(task: str, folder: Path, paths: list[str], annotations: Path | None, keypoints: int) -> Truth | None:
    """Those that are named, or else those that lie where tools put them. None if there are none."""
    if task != "detect":
        if annotations:
            raise InputError(f"--annotations is for detectors, and the task is {task}")
        return read_classes(folder, paths) if task == "classify" else None
    roboflows = folder / "_annotations.coco.json"
    annotations = annotations or usual_folder(folder, paths) or (roboflows if roboflows.is_file() else None)
    if not annotations:
        return None
    if annotations.is_dir():
        truth = read_yolo(folder, annotations, paths, keypoints)
    elif annotations.suffix.lower() == ".json" or not annotations.exists():
        truth = read_coco(annotations, paths)
    else:
        raise InputError(f"--annotations {annotations} is neither COCO's .json nor a folder of YOLO's .txt files")
    if not any(truth.pictures.values()):
        raise InputError(f"{truth.source}: no object is labelled in the pictures")
    for path, some in truth.pictures.items():
        for one in some:
            if keypoints and (count := len(one.get("keypoints", ()))) not in (0, 3 * keypoints):
                raise InputError(f"{truth.source}: {path} has {count / 3:g} keypoints, and the model gives {keypoints}")
    return truth
