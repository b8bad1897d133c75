"""A .cfg file's text as sections, which remember the options that were read."""

import contextlib
import difflib
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from weldnn.errors import ModelError
from weldnn.formats.source import Source
from weldnn.graph.core import suggestion
from weldnn.graph.types import Unsupported

LARGEST = 1 << 20
"""No count or size may be larger, so that a damaged file cannot ask for all memory."""


@dataclass
class Section:
    kind: str
    file: str
    line: int
    options: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """Each option's values with their lines. There are several when it is repeated."""
    asked: set[str] = field(default_factory=set)

    @property
    def origin(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, reason: str, key: str = "") -> ModelError:
        """An error at the option's line, or else at the section's."""
        if key not in self.options:
            return ModelError(f"{self.origin}: [{self.kind}]: {reason}")
        value, line = self.options[key][0]
        return ModelError(f"{self.file}:{line}: [{self.kind}] {_shown(f'{key}={value}')}: {reason}")

    def text(self, key: str) -> str | None:
        self.asked.add(key)
        if key not in self.options:
            return None
        (value, _), *repeats = self.options[key]
        for other, line in repeats:
            if other != value:  # Darknet would take the first and OpenCV the last.
                raise self.error(f"line {line} gives it another value; keep one of the two", key)
        return value

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self.text(key)
        if value is not None and value not in choices:
            raise self.error(f"this is unknown{suggestion(value, choices) or '; use ' + ', '.join(choices)}", key)
        return value or default

    def numbers(self, key: str, default: Iterable[float] | None = None) -> list[float]:
        text = self.text(key)
        if text is None:
            if default is None:
                raise self.error(f"`{key}` is missing")
            return list(default)
        try:
            numbers = [float(part) for part in text.split(",")]
        except ValueError:
            raise self.error("expected a number, or numbers with commas between them", key) from None
        if not all(math.isfinite(n) and abs(n) < 1e30 for n in numbers):
            raise self.error("the value is out of range", key)
        return numbers

    def number(self, key: str, default: float | None) -> float:
        number, *more = self.numbers(key, None if default is None else [default])
        if more:
            raise self.error("expected one number", key)
        return number

    def integers(self, key: str, default: Iterable[int] | None = None, least: int = -LARGEST) -> list[int]:
        return [self._whole(key, number, least) for number in self.numbers(key, default)]

    def integer(self, key: str, default: int | None, least: int = 1) -> int:
        return self._whole(key, self.number(key, default), least)

    def flag(self, key: str) -> bool:
        return bool(self.integer(key, 0, least=0))

    def _whole(self, key: str, number: float, least: int) -> int:
        if number != int(number) or not least <= number <= LARGEST:
            raise self.error(f"expected a whole number from {least} to {LARGEST}", key)
        return int(number)

    def refuse(self, *keys: str) -> None:
        """These options would change the result, so they must be absent or 0."""
        for key in keys:
            if not re.fullmatch(r"0+\.?0*", self.text(key) or "0"):
                raise self.error("this option is not supported", key)

    @contextlib.contextmanager
    def reading(self, harmless: Collection[str]) -> Iterator[None]:
        """Gives errors their place, then refuses any option that nobody read and that is not known to be harmless."""
        try:
            yield
        except (ModelError, Unsupported) as error:
            # A misspelt option leaves a default in its place, which can fail before the option is found unread.
            for key in self._unread(harmless):
                if near := difflib.get_close_matches(key.lower(), self.asked - set(self.options), 1, 0.8):
                    raise self.error(f"this option is unknown; did you mean {near[0]!r}?", key) from None
            raise (self.error(str(error)) if isinstance(error, Unsupported) else error) from None
        for key in self._unread(harmless):
            advice = suggestion(key.lower(), [*self.asked, *harmless]) or "; remove it if it only affects training"
            raise self.error(f"this option is unknown{advice}", key)

    def _unread(self, harmless: Collection[str]) -> list[str]:
        return [key for key in self.options if key not in self.asked and key not in harmless]


def parse(source: Source) -> list[Section]:
    sections: list[Section] = []
    for number, raw in enumerate(io.StringIO(source.data.decode("utf-8-sig", "replace"), newline=None), 1):
        line = re.split("[#;]", raw, maxsplit=1)[0].strip()
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1].strip(), source.name, number))
        elif equals and key and sections:
            sections[-1].options.setdefault(key.strip(), []).append((value.strip().rstrip(", \t"), number))
        elif line:
            expected = "`[section]` or `option=value`" if sections else "`[net]`"
            encoding = "; save the file as UTF-8" if "\0" in line else ""
            raise ModelError(f"{source.name}:{number}: expected {expected}, not `{_shown(line)}`{encoding}")
    if not sections:
        raise ModelError(f"{source.name}: there is no [net] section")
    return sections


def _shown(text: str) -> str:
    return repr(text[:60])[1:-1] + "..." * (len(text) > 60)
