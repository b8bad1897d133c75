"""The formats of a job's file of records."""

import functools
import importlib.util
from pathlib import Path

import orjson

from weldnn.errors import InputError
from weldnn.jobs.records import FIELDS, table

json_line = functools.partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)

_ROW_GROUP_BYTES = 1 << 23
"""Of JSON. One row group is in memory at a time."""


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def check_results(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".parquet"):
        raise InputError(f"--results {path} is neither a .jsonl nor a .parquet file")
    if path.exists() and not path.is_file():
        raise InputError(f"--results {path} is not an ordinary file; for a pipe, use --json")
    if is_parquet(path) and not importlib.util.find_spec("pyarrow"):
        raise InputError(f"{path}: Parquet needs PyArrow: pip install pyarrow")


def to_parquet(lines: Path, path: Path) -> None:
    from pyarrow import BufferReader, json, parquet

    with lines.open("rb") as source:  # All records are of one model, so the first that found anything shows its keys.
        first = next((line for line in source if b'"detections":[]' not in line and b'"error":' not in line), b"")
    schema = table([], [name for name in FIELDS if f'"{name}":'.encode() in first]).schema
    with lines.open("rb") as source, path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := source.readlines(_ROW_GROUP_BYTES):
            blocks = json.ReadOptions(block_size=max(_ROW_GROUP_BYTES // 16, *map(len, group)))  # For its threads.
            writer.write_table(json.read_json(BufferReader(b"".join(group)), blocks, json.ParseOptions(schema)))
