"""A model file's bytes, with the name that errors call it by."""

import os
from dataclasses import dataclass
from pathlib import Path

from weldnn.errors import ModelError

Location = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True)
class Source:
    name: str
    data: bytes
    path: Path | None = None

    @property
    def extension(self) -> str:
        return self.path.suffix.lower() if self.path else ""

    @classmethod
    def open(cls, location: Location, role: str = "model") -> "Source":
        """Reads a path or takes a buffer, and refuses what is commonly downloaded in a model's place."""
        if isinstance(location, bytes | bytearray | memoryview):
            source = cls(f"<{role} buffer>", bytes(location))
        elif isinstance(location, str | os.PathLike):
            try:
                source = cls(os.fspath(location), Path(location).read_bytes(), Path(location))
            except (OSError, ValueError) as error:
                raise ModelError(f"{location}: cannot read the {role}: {getattr(error, 'strerror', error)}") from None
        else:
            raise ModelError(f"the {role} must be a path or bytes, not {type(location).__name__}")
        start = source.data[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if not source.data:
            raise ModelError(f"{source.name}: the file is empty")
        if start.startswith(b"version https://git-lfs"):
            raise ModelError(f"{source.name}: this is a Git LFS pointer, not the {role}; fetch it with `git lfs pull`")
        if start.startswith((b"<!doctype html", b"<html")):
            raise ModelError(f"{source.name}: this is an HTML page, not the {role}; download the raw file")
        return source
