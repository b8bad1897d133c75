"""A job's file of records."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from weldnn.errors import InputError
from weldnn.jobs.records import Record, table

Sink = Callable[[Record], object]


_ROW_GROUP = 4096


def check_results(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".parquet"):
        raise InputError(f"--results {path} is neither a .jsonl nor a .parquet file")
    if path.suffix.lower() == ".parquet" and not importlib.util.find_spec("pyarrow"):
        raise InputError(f"{path}: Parquet needs PyArrow: pip install pyarrow")


@contextlib.contextmanager
def results_file(path: Path) -> Iterator[Sink]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if path.suffix.lower() == ".jsonl":
            yield lambda record: file.write(json.dumps(record).encode() + b"\n")
            return
        from pyarrow import parquet

        held: list[Record] = []

        def add(record: Record) -> None:
            held.append(record)
            if len(held) == _ROW_GROUP:
                writer.write_table(table(held))
                held.clear()

        with parquet.ParquetWriter(file, table([]).schema) as writer:
            try:
                yield add
            finally:
                writer.write_table(table(held))
