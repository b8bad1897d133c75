"""Progress on standard error: a bar on a terminal, and else a line for each stage."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each of `total` steps."""
    if not (sys.stderr and sys.stderr.isatty()):
        if sys.stderr and total:
            print(f"weldnn: {title}", file=sys.stderr, flush=True)
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(title, total=total)
        yield lambda: display.advance(task)
