"""onnxruntime's error classes. What is raised is also one of weldnn's, and the installed onnxruntime's namesake."""

from weldnn.errors import WeldnnError


class Fail(WeldnnError):
    pass


class InvalidArgument(WeldnnError):
    pass


class NoSuchFile(WeldnnError):
    pass


class InvalidProtobuf(WeldnnError):
    pass


class InvalidGraph(WeldnnError):
    pass


class NotImplemented(WeldnnError):
    pass


class RuntimeException(WeldnnError):
    pass


class EPFail(WeldnnError):
    pass


class NoModel(WeldnnError):
    pass


class EngineError(WeldnnError):
    pass


class ModelLoaded(WeldnnError):
    pass
