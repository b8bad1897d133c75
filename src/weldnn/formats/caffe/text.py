"""A .prototxt as a tree of fields that know their lines and whether anyone has read them.

Protobuf splits the text and reads its literals. A field's type comes from the code that asks for it, not from a schema:
Caffe's forks give one name different types, and protobuf's own parser keeps no line numbers.
"""

from __future__ import annotations

import difflib
import io
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.protobuf import text_format

from weldnn.errors import ModelError
from weldnn.formats.source import Source
from weldnn.graph.core import suggestion
from weldnn.graph.types import Unsupported

T = TypeVar("T")

_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 32
_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4028235e38


class Misread(Unsupported):
    """A reason that belongs to one line."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


@dataclass
class Field:
    name: str
    line: int
    value: str | Block
    quoted: bool = False
    read: bool = False

    def convert(self, parse: Callable[[str], T], expected: str, quoted: bool = False) -> T:
        try:
            if isinstance(self.value, str) and self.quoted == quoted:
                return parse(self.value)
        except (ValueError, KeyError):
            pass
        found = "a block" if isinstance(self.value, Block) else f'"{self.value}"' if self.quoted else self.value
        raise Misread(self.line, f"{self.name} must be {expected}, not {found}")


@dataclass
class Block:
    """A message. A getter without a default requires its field; a plural one gives every occurrence."""

    line: int
    fields: list[Field] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)

    def has(self, name: str) -> bool:
        self.asked.add(name)
        return any(f.name == name for f in self.fields)

    def take(self, name: str) -> list[Field]:
        self.asked.add(name)
        found = [f for f in self.fields if f.name == name]
        for f in found:
            f.read = True
        return found

    def ignore(self, *names: str) -> None:
        """Accepts fields that cannot change the result, whatever they hold."""
        self.ignored.update(names)

    def _one(self, name: str, values: list[T], default: T | None) -> T:
        if any(value != values[0] for value in values[1:]):
            raise Misread(self.take(name)[-1].line, f"{name} is given more than once")
        if values:
            return values[0]
        if default is None:
            raise Misread(self.line, f"{name} is missing")
        return default

    def blocks(self, name: str) -> list[Block]:
        blocks = []
        for f in self.take(name):
            if not isinstance(f.value, Block):
                raise Misread(f.line, f"{name} must be a block in braces, not {f.value}")
            blocks.append(f.value)
        return blocks

    def block(self, name: str) -> Block:
        """An absent block is an empty one."""
        return self._one(name, self.blocks(name), Block(self.line))

    def integers(self, name: str, least: int = -_INT32_MAX, most: int = _INT32_MAX) -> list[int]:
        def parse(text: str) -> int:
            number = text_format.ParseInteger(text, is_signed=True, is_long=True)
            if not least <= number <= most:
                raise ValueError(text)
            return number

        expected = "a whole number" + (f" from {least} to {most}" if least > -_INT32_MAX else "")
        return [f.convert(parse, expected) for f in self.take(name)]

    def integer(self, name: str, default: int | None = None, least: int = -_INT32_MAX, most: int = _INT32_MAX) -> int:
        return self._one(name, self.integers(name, least, most), default)

    def numbers(self, name: str, positive: bool = False) -> list[float]:
        def parse(text: str) -> float:
            number = text_format.ParseFloat(text)
            if math.isnan(number) or abs(number) > _FLOAT32_MAX or (positive and number <= 0):
                raise ValueError(text)
            return number

        return [f.convert(parse, "a positive number" if positive else "a finite number") for f in self.take(name)]

    def number(self, name: str, default: float | None = None, positive: bool = False) -> float:
        return self._one(name, self.numbers(name, positive), default)

    def flag(self, name: str, default: bool) -> bool:
        return self._one(name, [f.convert(text_format.ParseBool, "true or false") for f in self.take(name)], default)

    def strings(self, name: str) -> list[str]:
        return [f.convert(str, "a string in quotes", quoted=True) for f in self.take(name)]

    def string(self, name: str, default: str | None = None) -> str:
        return self._one(name, self.strings(name), default)

    def choice(self, name: str, choices: Mapping[str, int], default: str | None = None) -> str:
        """An enumeration's name, which the file may give as its number."""
        spellings = {text: choice for choice, number in choices.items() for text in (choice, str(number))}
        expected = " or ".join(choices)
        return self._one(name, [f.convert(spellings.__getitem__, expected) for f in self.take(name)], default)

    def unread(self) -> Iterator[tuple[Field, Collection[str]]]:
        """Each field that nobody has read or ignored, with the names that were looked for in its place."""
        for f in self.fields:
            if not f.read and f.name not in self.ignored:
                yield f, sorted(self.asked | self.ignored)
            elif f.read and isinstance(f.value, Block):
                yield from f.value.unread()

    def check_all_read(self) -> None:
        for f, known in self.unread():
            raise Misread(f.line, f"unknown or unsupported option {f.name!r}{suggestion(f.name, known)}")

    def check_spelling(self) -> None:
        """Reports a misspelt field, which is the likely cause of whatever else went wrong in its block."""
        for f, known in self.unread():
            # An option that was not reached yet shares all but its last word with its siblings, as `pad_h` does.
            others = [name for name in known if f.name.rpartition("_")[0] not in (name, name[:-2])]
            if f.name not in known and difflib.get_close_matches(f.name, others, cutoff=0.85):
                raise Misread(f.line, f"unknown option {f.name!r}{suggestion(f.name, known)}")


def parse(source: Source) -> Block:
    if b"\0" in source.data:
        raise ModelError(
            f"{source.name}: this is not UTF-8 text, as a Caffe definition is; the .prototxt comes before the weights"
        )
    parser = _Parser(source.data)
    try:
        return parser.block(1, "", 0)
    except text_format.ParseError:
        raise ModelError(f"{source.name}:{parser.line}: a string is not closed or has a bad escape") from None
    except Misread as reason:
        raise ModelError(f"{source.name}:{reason.line}: {reason}") from None


class _Parser:
    def __init__(self, data: bytes) -> None:
        self.line = 1
        """The current token's line: the tokenizer takes a line only once it has finished the one before."""
        self.tokens: Any = text_format.Tokenizer(self._lines(data))

    def _lines(self, data: bytes) -> Iterator[str]:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace"), 1):
            self.line = number
            yield line.rstrip("\n")

    def _expected(self, what: str) -> Misread:
        found = "the end of the file" if self.tokens.AtEnd() else repr(self.tokens.token[:40])
        return Misread(self.line, f"expected {what}, found {found}")

    def block(self, line: int, closer: str, depth: int) -> Block:
        if depth > _MAX_DEPTH:
            raise Misread(line, "blocks are nested too deeply")
        block, tokens = Block(line), self.tokens
        while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
            name, name_line = tokens.token, self.line
            if tokens.AtEnd():
                raise Misread(line, f"the file ends before this block's {closer!r}")
            if not name.isidentifier():
                raise self._expected("a field's name")
            tokens.NextToken()
            if not tokens.TryConsume(":") and tokens.token not in (*_CLOSERS, "["):
                raise Misread(name_line, f"expected ':' or '{{' after {name!r}")
            if tokens.TryConsume("["):
                while not tokens.TryConsume("]"):
                    block.fields.append(self._field(name, self.line, depth))
                    if not tokens.TryConsume(",") and tokens.token != "]":
                        raise self._expected("',' or ']'")
            else:
                block.fields.append(self._field(name, name_line, depth))
            if tokens.token in (",", ";"):
                tokens.NextToken()
        return block

    def _field(self, name: str, line: int, depth: int) -> Field:
        token = self.tokens.token
        if token.startswith(("'", '"')):
            return Field(name, line, self.tokens.ConsumeString(), quoted=True)
        if not (token in _CLOSERS or token[-1:].isalnum() or token.endswith((".", "_"))):
            raise self._expected(f"a value for {name}")
        self.tokens.NextToken()
        return Field(name, line, self.block(line, _CLOSERS[token], depth + 1) if token in _CLOSERS else token)
