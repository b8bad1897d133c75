"""What the commands print: results on standard output, and everything else on standard error."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from weldnn.errors import WeldnnError
from weldnn.urls import without_secrets

EXPECTED = (WeldnnError, OSError, MemoryError)
"""Faults that are not weldnn's own. They get a message; anything else is a bug, and keeps its traceback."""

_OPTIONS = {
    "`weights`": "--weights",
    'weights="random"': "--weights random",
    "`shapes=`": "--shape",
    "tune=True needs shapes=": "--tune needs --shape",
    "give a dict with an array": "give a .npz file with an array",
    "give a dict with a shape": "give --shape NAME=SHAPE",
    "shapes: ": "--shape: ",
    "Preprocessing(size=...)": "--size",
    "raise capacity=": "raise --capacity",
    "outputs= picks": "--tensor picks",
    "give calibration=": "give --calibrate FOLDER",
    "calibration= ": "--calibrate ",
    "keep_fp32: ": "--keep-fp32: ",
}
"""How the library's messages name its arguments, and what the command calls them."""


def note(message: str) -> None:
    print(f"weldnn: {without_secrets(message)}", file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename2 or error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    return re.sub("|".join(map(re.escape, _OPTIONS)), lambda match: _OPTIONS[match[0]], str(error))


def complain(error: BaseException) -> None:
    note(f"error: {describe(error)}")


def show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    note(f"warning: {describe(Warning(message))}")


def facts(rows: Iterable[tuple[str, str]]) -> None:
    """Labelled lines, which are never wrapped, so that a path can be copied."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"{label:<{width}}  {text}", flush=True)


def table(columns: Mapping[str, str], rows: Iterable[Sequence[str]]) -> None:
    """`columns` maps each heading to "<" for text or ">" for numbers. In a pipe, a row is always one line."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading, side in columns.items():
        grid.add_column(heading, justify="right" if side == ">" else "left", no_wrap=side == ">", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000).print(grid)


def layers(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} … {names[-1]} ({len(names)} layers)"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit, factor in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= factor:
            return f"{nbytes / factor:.1f} {unit}"
    return f"{nbytes:.0f} B"
