"""The container: a fixed preamble, pieces of bytes, and at the end a JSON table that says what they are.

Each piece has its own checksum, so they are checked side by side, and again if read later. Pieces are read, not mapped:
a mapping would kill the process if the file were overwritten while the network is open.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.files import replacing
from weldnn.graph.types import Array

MAGIC = b"\x89WELDNN\n"
FORMAT = 1
"""The version that is written. Every earlier one must stay readable."""

_PREAMBLE = struct.Struct("<8sIIQQ")
"""The magic, the format's version, and the table's checksum, offset and length."""
_CHUNK = 1 << 20
_READERS = 4

Piece = tuple[int, int, int]
"""Offset, length and CRC-32."""


def is_engine(model: Any) -> bool:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model[: len(MAGIC)]) == MAGIC
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(model):  # A pipe can be read only once.
        return False
    try:
        with open(model, "rb") as file:
            start = file.read(len(MAGIC))
    except OSError:
        return False
    return bool(start) and MAGIC.startswith(start)


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.table: dict[str, Any] = {}
        self.pieces: list[Piece] = []
        file.write(bytes(_PREAMBLE.size))

    def add(self, data: bytes | Array) -> Piece:
        raw = data if isinstance(data, bytes) else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        piece = self._file.tell(), len(raw), zlib.crc32(raw)
        self._file.write(raw)
        self.pieces.append(piece)
        return piece

    def add_json(self, data: Any) -> Piece:
        return self.add(json.dumps(data, separators=(",", ":")).encode())

    def finish(self) -> None:
        offset, length, checksum = self.add_json(self.table | {"pieces": self.pieces})
        self._file.seek(0)
        self._file.write(_PREAMBLE.pack(MAGIC, FORMAT, checksum, offset, length))


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Writer]:
    """Whatever happens, the path holds either what it held before or the whole new file."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"an engine is saved to a path, not to {type(path).__name__}")
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"{path}: cannot write the engine: this is not an ordinary file")
    try:
        with replacing(target) as partial, open(partial, "xb") as file:
            yield (writer := Writer(file))
            writer.finish()
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"{path}: cannot write the engine: {error.strerror}") from None


class Reader:
    """Keeps the file open, so it may be replaced or removed meanwhile."""

    def __init__(self, location: Any) -> None:
        self._data: bytes | None = None
        self.kept: dict[tuple[int, ...], Array] = {}
        """Pieces that were read ahead. Each is handed out once."""
        if isinstance(location, str | os.PathLike):
            self.name = os.fspath(location)
            with self.decoding():
                self._descriptor = os.open(location, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
                self._size = os.fstat(self._descriptor).st_size
        else:
            self.name, self._data = "<model buffer>", bytes(location)
            self._size = len(self._data)
        with self.decoding():
            _, version, checksum, offset, length = _PREAMBLE.unpack(self._bytes(0, _PREAMBLE.size).data)
            if version > FORMAT:
                raise ModelError(
                    f"{self.name}: the engine has format {version}, and this weldnn reads up to {FORMAT}: upgrade it"
                )
            self._require_whole(version > 0)
            self.table: dict[str, Any] = self.json((offset, length, checksum))

    def check(self, keep: int = 0) -> None:
        """Checks every piece, and keeps the first `keep` of them for `read`."""

        def check_share(first: int) -> None:
            for index in range(first, len(pieces), _READERS):
                offset, length, checksum = piece = tuple(pieces[index])
                if index < keep:
                    self.kept[piece] = block[offset : offset + length]
                found = 0
                for start in range(offset, offset + length, _CHUNK):
                    chunk = (block[start:] if index < keep else scratch[first])[: min(_CHUNK, offset + length - start)]
                    found = zlib.crc32(self._fill(chunk, start).data, found)
                self._require_whole(found == checksum)

        with self.decoding(), ThreadPoolExecutor(_READERS) as pool:
            pieces = self.table["pieces"]
            # The threads allocate nothing large, since the C library would keep it for them.
            block = np.empty(min(sum(pieces[keep - 1][:2]), self._size) if keep else 0, np.uint8)
            scratch = np.empty((_READERS, _CHUNK), np.uint8)
            list(pool.map(check_share, range(_READERS)))

    def read(self, piece: Piece) -> Array:
        offset, length, checksum = piece
        if (data := self.kept.pop(tuple(piece), None)) is None:
            data = self._bytes(offset, length)
            self._require_whole(zlib.crc32(data.data) == checksum)
        return data

    def json(self, piece: Piece) -> Any:
        return json.loads(self.read(piece).tobytes())

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Blames the file for what goes wrong inside."""
        try:
            yield
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read the engine: {error.strerror}") from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(f"{self.name}: the engine cannot be understood: {error}") from None

    def _require_whole(self, whole: bool) -> None:
        if not whole:
            raise ModelError(f"{self.name}: the engine is damaged: a checksum is wrong; copy or build it again")

    def _bytes(self, offset: int, length: int) -> Array:
        self._require_within(offset + length, self._size)
        return self._fill(np.empty(length, np.uint8), offset)

    def _fill(self, data: Array, offset: int) -> Array:
        if self._data is not None:
            data[:] = np.frombuffer(self._data, np.uint8, len(data), offset)
            return data
        done = 0
        while done < len(data) and (more := os.preadv(self._descriptor, [data[done:].data], offset + done)):
            done += more
        self._require_within(len(data), done)
        return data

    def _require_within(self, needed: int, present: int) -> None:
        if needed > present:
            raise ModelError(f"{self.name}: the engine is cut off; copy or build it again")
