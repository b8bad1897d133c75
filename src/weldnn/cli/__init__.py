"""The `weldnn` command. Each subcommand has its own module."""

import runpy
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from weldnn.cli import bench, build, cache, check, doctor, evaluate, inspect, run
from weldnn.cli.display import EXPECTED, complain, show_warning

app = typer.Typer(
    help="Runs ONNX, Darknet, Caffe and TensorFlow vision networks on NVIDIA GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in run.run, build.build, inspect.inspect, bench.bench, check.check, doctor.doctor, cache.cache:
    app.command()(_command)
app.command("eval")(evaluate.evaluate)


@app.callback()
def _define_layers(
    layers: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, dir_okay=False, help="Run this Python file, which registers layers."),
    ] = None,
) -> None:
    if layers:
        runpy.run_path(str(layers))


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 if a file, the model or the device is at fault, and 2 on wrong usage."""
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app(arguments, prog_name="weldnn")
        except EXPECTED as error:
            complain(error)
            sys.exit(1)
