"""A job's files, and where their annotated copies go."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from weldnn.errors import InputError
from weldnn.files import check_targets
from weldnn.jobs import video
from weldnn.pictures.pixels import PHOTOS
from weldnn.urls import is_url, without_secrets

_VIDEOS = tuple(video.SUFFIXES)
_WRITTEN_AS_IS = ".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".mp4"
_LISTED = *PHOTOS, *_VIDEOS


class File(NamedTuple):
    """It holds strings: a `Path` for each of many files takes several times the memory and the time."""

    path: str
    copy: str | None = None
    """Where its annotated copy goes."""

    @property
    def is_video(self) -> bool:
        return self.path.lower().endswith(_VIDEOS)

    @property
    def target(self) -> Path | None:
        return Path(self.copy) if self.copy else None

    @property
    def written(self) -> tuple[str, ...]:
        """The copy and, for a photo, what may go beside it: a segmenter's mask, a map, or raw outputs."""
        if not self.copy:
            return ()
        return tuple(self.copy + ending for ending in (("",) if self.is_video else ("", ".mask.png", ".npy", ".npz")))


def find(inputs: Iterable[str | os.PathLike[str]], output: Path | None = None) -> list[File]:
    """Files as they are named, and the photos and videos under folders. Annotated copies keep the subfolders."""
    given = [_path(one) for one in inputs]
    under = _under([one for one in given if os.path.isdir(one)])
    files: list[File] = []
    for one in dict.fromkeys(given):
        paths, start = (under[one], len(_prefix(one))) if one in under else ([one], one.rfind("/") + 1)
        if output:
            into = _prefix(str(output))
            files += (File(path, _copy_name(into + path[start:])) for path in paths)
        else:
            files += map(File, paths)
    if len(under) == len(given):
        return files
    here, once = _prefix(os.getcwd()), dict[str, File]()  # A file may be named twice, or be in a folder too.
    for file in files:
        once.setdefault(file.path.removeprefix(here), file)
    return list(once.values())


def _path(name: str | os.PathLike[str]) -> str:
    if is_url(str(name)):
        raise InputError(f"{without_secrets(str(name))} is a URL, and not a file or a folder")
    return str(Path(name))


def of_feeds(names: list[str], output: Path | None) -> list[File]:
    """A live input's annotated video is named after its address."""
    stems = (re.sub(r"[^\w.]+", "-", re.sub(r"^\w+://|^/dev/", "", name)).strip("-.")[:120] for name in names)
    return list(map(File, names, (str(output / f"{stem}.mp4") if output else None for stem in stems)))


def _prefix(folder: str) -> str:
    return "" if folder == "." else os.path.join(folder, "")


def _copy_name(name: str) -> str:
    lower = name.lower()
    return name if lower.endswith(_WRITTEN_AS_IS) else name + (".mp4" if lower.endswith(_VIDEOS) else ".png")


def _under(tops: list[str]) -> dict[str, list[str]]:
    """Each folder is listed once. Links come last, so that a folder has its own name wherever it can."""
    found: dict[str, list[str]] = {top: [] for top in tops}
    starts, seen, overlapping = [(top, top) for top in found], set(), set()
    for top, start in starts:  # It grows by the links that are met.
        waiting = [start]
        while waiting:
            folder = waiting.pop()
            try:
                status = os.stat(folder)
                if (status.st_dev, status.st_ino) in seen:
                    overlapping.add(top)
                    continue
                seen.add((status.st_dev, status.st_ino))
                paths, folders, links = _listed(folder)
            except OSError as error:
                raise InputError(f"{folder}: {error.strerror}") from None
            found[top] += paths
            waiting += reversed(folders)
            starts += ((top, link) for link in links)
    for top, paths in found.items():
        if not paths and not (top in overlapping and any(found.values())):
            raise InputError(f"{top}: the folder holds no photos or videos")
    return found


def _listed(folder: str) -> tuple[list[str], list[str], list[str]]:
    """Its photos and videos, its subfolders and its links to folders."""
    prefix, paths, folders, links = _prefix(folder), [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if (name := entry.name)[0] == ".":
                continue
            path, linked = prefix + name, entry.is_symlink()
            if entry.is_dir(follow_symlinks=False):
                folders.append(path)
            elif linked and os.access(f"{path}/", os.F_OK):  # As `isdir`, in half the time.
                links.append(path)
            elif name.lower().endswith(_LISTED):
                paths.append(path)
            elif linked and not os.path.exists(path):
                warnings.warn(f"{path}: the link leads nowhere, and is skipped", RuntimeWarning, stacklevel=1)
    return sorted(paths), sorted(folders), sorted(links)


def without_copies(files: list[File]) -> list[File]:
    """An interrupted job may have written its annotated copies into a folder that it reads."""
    copies = {os.path.abspath(target) for file in files for target in file.written}
    return [file for file in files if os.path.abspath(file.path) not in copies] if copies else files


def protect(files: list[File], results: Path | None, protected: list[Path]) -> None:
    def inputs() -> Iterator[str | Path]:
        yield from protected
        yield from (file.path for file in files)

    copies = ((target, file.path) for file in files if file.copy for target in file.written)
    check_targets({"--results": [(results, results)] if results else [], "--output": copies}, inputs())
