"""Where `weldnn run` puts the records of pictures: a table, JSON Lines or a file; and its progress."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from weldnn.cli import display
from weldnn.errors import InputError
from weldnn.jobs.records import Record
from weldnn.jobs.results import Sink, results_file

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def reporting(files: int, as_json: bool, results: Path | None) -> Iterator[Callable[[Record], bool]]:
    """Gives the function that takes each record, and says whether it is a result and not a fault."""
    with contextlib.ExitStack() as stack:
        sinks: list[Sink] = [stack.enter_context(results_file(results))] if results else []
        progress, out = stack.enter_context(_progress(files)), sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints its notices there.
        if as_json or not results:
            sinks.append(
                lambda record: print(
                    json.dumps(record) + "\n" if as_json else _lines(record), end="", file=out, flush=True
                )
            )
        sinks.append(progress)

        def report(record: Record) -> bool:
            if "error" in record:
                display.complain(InputError(record["error"]))
            for sink in sinks:
                sink(record)
            return "error" not in record

        yield report


@contextlib.contextmanager
def _progress(files: int) -> Iterator[Sink]:
    """A bar on a terminal, and else a line now and then."""
    columns = BarColumn(), "{task.description}", TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    task, seen, pictures, shown = bar.add_task("", total=files), set(), 0, time.monotonic()

    def advance(record: Record) -> None:
        nonlocal pictures, shown
        seen.add(record["input"])
        pictures += "error" not in record
        text = f"file {len(seen)} of {files}, {pictures:,} pictures"
        bar.update(task, completed=len(seen) - ("frame" in record), description=text)
        if not sys.stderr.isatty() and time.monotonic() > shown + _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            display.note(text)

    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        yield advance


def _lines(record: Record) -> str:
    if "error" in record:
        return ""
    name = record["input"] + (f", frame {record['frame']}" if "frame" in record else "")
    saved = f", saved as {record['saved']}" if "saved" in record and not record.get("frame") else ""
    found = record.get("detections") or record.get("classes") or record.get("segments")
    lines = [f"{name} on {record['device']}{saved}{'' if found else ': nothing found'}"]
    width = max((len(entry["label"]) for entry in found or ()), default=0)
    for entry in found or ():
        if "pixels" in entry:
            figures = f"{entry['pixels'] / (record['width'] * record['height']):6.1%}"
        else:
            figures = "  nan" if entry["score"] is None else f"{entry['score']:.3f}"
        box = "".join(" nan" if side is None else f" {side:5.0f}" for side in entry.get("box", ()))
        lines.append(f"  {entry['label']:<{width}}  {figures} {box}".rstrip())
    return "\n".join(lines) + "\n"
