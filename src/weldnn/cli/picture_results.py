"""Where `weldnn run` puts the records of pictures: a table, JSON Lines or a file; and its progress."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from weldnn.cli import display
from weldnn.errors import InputError
from weldnn.jobs.journal import Journal
from weldnn.jobs.records import Record
from weldnn.jobs.results import json_line

_SECONDS_BETWEEN_FLUSHES = 0.1
_SECONDS_BETWEEN_LINES = 30


class Report:
    """Its clock starts when it is made, or else at the time that `began` is given. Live input has None for `files`."""

    def __init__(self, files: int | None, as_json: bool, journal: Journal | None) -> None:
        self._files, self._journal = files, journal
        self._printed = _json if as_json else None if journal else _lines
        self._start = time.monotonic()

    def began(self, start: float) -> None:
        self._start = start

    def take(self, records: Iterable[Record]) -> bool:
        """Writes them all, and says whether none was a fault."""
        journal, printed, name = self._journal, self._printed, None
        files = pictures = faults = 0
        dropped = dict[str, int]()
        with progress(self._files) as show:
            out, due = sys.stdout, 0.0
            with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices there.
                for record in records:
                    if journal:
                        journal.add(record)
                    if printed:
                        out.write(printed(record))
                    if "error" in record:
                        faults += 1
                        display.complain(InputError(record["error"]))
                    else:
                        pictures += 1
                    if record["input"] != name:
                        name, files = record["input"], files + 1
                    if "dropped" in record:
                        dropped[record["input"]] = record["dropped"]
                    if (now := time.monotonic()) > due:
                        due = now + _SECONDS_BETWEEN_FLUSHES if self._files else 0
                        if journal:
                            journal.flush()
                        out.flush()
                        where = f"file {files} of {self._files}" if self._files else "live"
                        show(files - ("frame" in record), f"{where}, {pictures:,} pictures{_dropped(dropped)}")
            out.flush()
        if journal:
            journal.finish()
        seconds = time.monotonic() - self._start
        earlier = f", after {journal.earlier:,} in the interrupted job" if journal and journal.resumed else ""
        counts = f"{display.count(pictures, 'picture')}{_dropped(dropped)}{earlier}, {display.count(faults, 'fault')}"
        display.note(f"{counts}, {seconds:.2f} s, {pictures / seconds:,.1f} pictures/s")
        return not faults


def _dropped(counts: dict[str, int]) -> str:
    return f", {sum(counts.values()):,} dropped" if counts else ""


@contextlib.contextmanager
def progress(files: int | None) -> Iterator[Callable[[int, str], None]]:
    """A bar on a terminal, and else a line now and then."""
    columns = BarColumn(), "{task.description}", TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    task, shown = bar.add_task("", total=files), time.monotonic()

    def show(done: int, text: str) -> None:
        nonlocal shown
        bar.update(task, completed=done, description=text)
        if not sys.stderr.isatty() and time.monotonic() > shown + _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            display.note(text)

    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        yield show


def _json(record: Record) -> str:
    """In ASCII, whatever the encoding of standard output."""
    return line.decode() if (line := json_line(record)).isascii() else json.dumps(record, separators=(",", ":")) + "\n"


def _lines(record: Record) -> str:
    if "error" in record:
        return ""
    name = record["input"] + (f", frame {record['frame']}" if "frame" in record else "")
    saved = f", saved as {record['saved']}" if "saved" in record and not record.get("frame") else ""
    found = record.get("detections") or record.get("classes") or record.get("segments")
    lines = _arrays(record)
    lines.insert(0, f"{name} on {record['device']}{saved}{'' if found or lines else ': nothing found'}")
    width = max((len(entry["label"]) for entry in found or ()), default=0)
    for entry in found or ():
        if "pixels" in entry:
            figures = f"{entry['pixels'] / (record['width'] * record['height']):6.1%}"
        else:
            figures = "  nan" if entry["score"] is None else f"{entry['score']:.3f}"
        box = "".join(" nan" if side is None else f" {side:5.0f}" for side in entry.get("box", ()))
        lines.append(f"  {entry['label']:<{width}}  {figures} {box}".rstrip())
    return "\n".join(lines) + "\n"


def _arrays(record: Record) -> list[str]:
    if "embedding" in record:
        return [f"  an embedding of {len(record['embedding'])} numbers, which --json or --results gives"]
    unsaved = "" if "saved" in record else ", which --output saves"
    if found := record.get("picture"):
        return [f"  a picture of {found['width']} by {found['height']} pixels{unsaved}"]
    if found := record.get("map"):
        return [f"  a map from {found['min']} to {found['max']}{unsaved}"]
    return [f"  {one['name']}  [{','.join(map(str, one['shape']))}]" for one in record.get("outputs", ())]
