"""A job's files, and where their annotated copies go."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from weldnn.errors import InputError
from weldnn.files import check_targets
from weldnn.jobs import video

_WRITTEN_AS_IS = ".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"


_PHOTOS = *_WRITTEN_AS_IS, ".avif", ".gif", ".heic", ".jfif", ".jp2", ".pbm", ".pgm", ".pnm", ".ppm", ".tga"


class File(NamedTuple):
    path: Path
    target: Path | None = None
    """Where its annotated copy goes."""

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in video.SUFFIXES

    @property
    def mask(self) -> Path | None:
        return None if self.is_video or not self.target else self.target.with_name(f"{self.target.name}.mask.png")


def find(inputs: Iterable[str | os.PathLike[str]], output: Path | None = None) -> list[File]:
    """Files as they are named, and the photos and videos under folders. Annotated copies keep the subfolders."""
    files = []
    for given in map(Path, inputs):
        paths = _under(given) if given.is_dir() else [given]
        for path in paths:
            name, suffix = path.relative_to(given) if given.is_dir() else path.name, path.suffix.lower()
            extra = "" if suffix in (*_WRITTEN_AS_IS, ".mp4") else ".mp4" if suffix in video.SUFFIXES else ".png"
            files.append(File(path, output and output / f"{name}{extra}"))
    return list(dict.fromkeys(files))


def _under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    paths = []
    for root, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [Path(root, name) for name in sorted(names) if not name.startswith(".")]
    if not (paths := [path for path in paths if path.suffix.lower() in (*_PHOTOS, *video.SUFFIXES)]):
        raise InputError(f"{folder}: the folder holds no photos or videos")
    return paths


def protect(files: list[File], results: Path | None, protected: list[Path]) -> None:
    writes = [(target, file.path) for file in files for target in (file.target, file.mask) if target]
    if results or writes:
        inputs = [*protected, *(file.path for file in files)]
        check_targets({"--results": [(results, results)] if results else [], "--output": writes}, inputs)
