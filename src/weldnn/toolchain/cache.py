"""Compiled kernels and tuning results on disk. Whatever goes wrong here costs only time."""

import contextlib
import hashlib
import os
from pathlib import Path

from weldnn.files import replacing

MOST_BYTES = 1 << 30
_CHECKSUM = 32
_TRIMS = 32
"""A process trims the cache at its first write, and again each time it has written this share of the bound."""
_until_trim = 0


def folder() -> Path | None:
    if given := os.environ.get("WELDNN_CACHE_DIR"):
        return Path(given)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "weldnn") if os.path.isabs(base) else None


def read(kind: str, key: str) -> bytes | None:
    if root := folder():
        with contextlib.suppress(OSError):
            stored = (path := root / f"{key}.{kind}").read_bytes()
            if hashlib.sha256(stored[_CHECKSUM:]).digest() == stored[:_CHECKSUM]:
                with contextlib.suppress(OSError):  # Many file systems do not note reads, which `trim` goes by.
                    os.utime(path)
                return stored[_CHECKSUM:]
    return None


def write(kind: str, key: str, data: bytes) -> None:
    """Readers see the whole entry or none."""
    global _until_trim
    if not (root := folder()):
        return
    try:
        root.mkdir(parents=True, exist_ok=True)
        with replacing(root / f"{key}.{kind}") as partial:
            partial.write_bytes(hashlib.sha256(data).digest() + data)
    except OSError:
        return
    _until_trim -= _CHECKSUM + len(data)
    if _until_trim < 0:
        _until_trim = MOST_BYTES // _TRIMS
        trim(MOST_BYTES - _until_trim)


def trim(most: int) -> int:
    """Removes the entries that were used longest ago until the rest fit. Gives the bytes removed."""
    entries, removed = [], 0
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder() or ""):
            if entry.name.endswith((".kernel", ".tuning", ".partial")):
                with contextlib.suppress(OSError):  # Another process may be trimming.
                    status = entry.stat()
                    entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - most
    for _, size, path in sorted(entries):
        if removed < excess:
            with contextlib.suppress(OSError):
                os.unlink(path)
                removed += size
    return removed
