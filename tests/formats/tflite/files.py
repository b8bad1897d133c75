"""Writes small .tflite files, for what TensorFlow's converter does not make on request."""

import io
import zipfile

import flatbuffers
import numpy as np
import tflite


class Table:
    """A table of the schema, with its fields by their names there."""

    def __init__(self, kind, /, **fields):
        self.kind, self.fields = kind, {name: value for name, value in fields.items() if value is not None}


def _written(b, item):
    if isinstance(item, str):
        return b.CreateString(item)
    if isinstance(item, np.ndarray):
        return b.CreateNumpyVector(item)
    if isinstance(item, list):
        offsets = [_written(b, one) for one in item]
        b.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            b.PrependUOffsetTRelative(offset)
        return b.EndVector()
    if isinstance(item, dict):  # A table of the metadata, with its fields by number. An int is a byte.
        offsets = {slot: _written(b, value) for slot, value in item.items()}
        b.StartObject(8)
        for slot, value in offsets.items():
            (b.PrependUint8Slot if isinstance(item[slot], int) else b.PrependUOffsetTRelativeSlot)(slot, value, 0)
        return b.EndObject()
    if not isinstance(item, Table):
        return item
    values = {name: _written(b, value) for name, value in item.fields.items()}
    getattr(tflite, f"{item.kind}Start")(b)
    for name, value in values.items():
        getattr(tflite, f"{item.kind}Add{name.title().replace('_', '')}")(b, value)
    return getattr(tflite, f"{item.kind}End")(b)


def flat(root, identifier=b"TFL3"):
    b = flatbuffers.Builder()
    b.Finish(_written(b, root), identifier)
    return bytes(b.Output())


def ints(values):
    return np.array(values, np.int32)


class Draft:
    def __init__(self):
        self.tensors, self.buffers, self.codes, self.steps, self.inputs = [], [Table("Buffer")], [], [], []

    def tensor(self, shape, type="float32", name=None, data=None, scale=None, zero=0, axis=0, **more):
        if data is not None:
            self.buffers.append(Table("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
            more = {"buffer": len(self.buffers) - 1} | more
        if scale is not None:
            scales = np.float32(scale).reshape(-1)
            zeros = np.full(len(scales), zero, np.int64)
            more["quantization"] = Table(
                "QuantizationParameters", scale=scales, zero_point=zeros, quantized_dimension=axis
            )
        name = f"t{len(self.tensors)}" if name is None else name
        code = getattr(tflite.TensorType, type.upper())
        self.tensors.append(Table("Tensor", shape=ints(shape), type=code, name=name, **more))
        return len(self.tensors) - 1

    def input(self, shape, type="float32", name="x", **more):
        self.inputs.append(self.tensor(shape, type, name, **more))
        return self.inputs[-1]

    def constant(self, array, **more):
        return self.tensor(array.shape, array.dtype.name, data=array, **more)

    def step(self, type, inputs, outputs, options=None, custom=None):
        code = getattr(tflite.BuiltinOperator, type, tflite.BuiltinOperator.CUSTOM)
        name = type if code == tflite.BuiltinOperator.CUSTOM else None
        self.codes.append(
            Table("OperatorCode", deprecated_builtin_code=min(code, 127), builtin_code=code, custom_code=name)
        )
        fields = {"opcode_index": len(self.codes) - 1, "inputs": ints(inputs), "outputs": ints(outputs)}
        fields["custom_options"] = custom and np.frombuffer(custom, np.uint8)
        if options:
            fields |= {"builtin_options_type": getattr(tflite.BuiltinOptions, options.kind), "builtin_options": options}
        self.steps.append(Table("Operator", **fields))
        return outputs[0]

    def file(self, *outputs, metadata=None, packed=None):
        buffers, entries = list(self.buffers), None
        if metadata:
            entries = [Table("Metadata", name="TFLITE_METADATA", buffer=len(buffers))]
            buffers.append(Table("Buffer", data=np.frombuffer(flat(metadata, b"M001"), np.uint8)))
        graph = Table(
            "SubGraph", tensors=self.tensors, inputs=ints(self.inputs), outputs=ints(outputs), operators=self.steps
        )
        model = Table(
            "Model", version=3, operator_codes=self.codes, subgraphs=[graph], buffers=buffers, metadata=entries
        )
        file = io.BytesIO(flat(model))
        if packed:
            with zipfile.ZipFile(file, "a") as archive:
                for name, text in packed.items():
                    archive.writestr(name, text)
        return file.getvalue()


def described(mean, std, labels="labels.txt"):
    """Metadata with the first input's normalisation and a file of labels for the first output."""
    return {3: [{2: [{4: [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}]}], 3: [{6: [{0: labels, 2: 2}]}]}]}
