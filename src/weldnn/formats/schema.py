"""Protobuf classes from a table of the few fields that a reader needs."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Schema = Mapping[str, Mapping[str, tuple[int, str]]]
"""For each message, its fields' numbers and types. A star after the type marks a repeated field."""


def message_class(schema: Schema, root: str, enums: Mapping[str, Sequence[tuple[int, str]]] | None = None) -> Any:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="model.proto", package="model")
    for name, values in (enums or {}).items():
        file.enum_type.add(name=name, value=[{"number": number, "name": word} for number, word in values])
    for name, fields in schema.items():
        declared = file.message_type.add(name=name)
        for field_name, (number, spelling) in fields.items():
            kind = spelling.removesuffix("*")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = declared.field.add(name=field_name, number=number, label=label)
            if kind.islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type = kinds.TYPE_MESSAGE if kind in schema else kinds.TYPE_ENUM
                field.type_name = f".model.{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"model.{root}"))
