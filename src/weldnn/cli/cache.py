"""`weldnn cache`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from weldnn.cli import display
from weldnn.errors import WeldnnError
from weldnn.toolchain import cache as store

NO_FOLDER = "none, as there is no home folder: set WELDNN_CACHE_DIR"
_KINDS = {"Kernels": "kernel", "Tuning results": "tuning"}


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every compiled kernel and tuning result.")] = False,
) -> None:
    """Show where compiled kernels and tuning results are kept, and how large they are."""
    if not (folder := store.folder()):
        display.facts([("Folder", NO_FOLDER)])
        return
    rows = [("Folder", str(folder))]
    if clear:
        rows.append(("Removed", display.size(store.trim(0))))
    sizes = {label: _sizes(folder, kind) for label, kind in _KINDS.items()}
    rows += [(label, f"{len(found)} ({display.size(sum(found))})") for label, found in sizes.items()]
    total = sum(map(sum, sizes.values()))
    display.facts([*rows, ("Size", f"{display.size(total)} of at most {display.size(store.MOST_BYTES)}")])
    if clear and total:
        raise WeldnnError(f"{folder}: some entries could not be removed; is the folder read-only?")


def _sizes(folder: Path, kind: str) -> list[int]:
    sizes = []
    for path in folder.glob(f"*.{kind}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming.
            sizes.append(path.stat().st_size)
    return sizes
