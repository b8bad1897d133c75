"""Reading pictures into a network's input."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.rules.pooling import pixel_epilogue
from weldnn.graph.core import Value
from weldnn.graph.ops.preprocessing import ReadPictures
from weldnn.kernels.indexing.pictures import PictureReading


@lowers(ReadPictures)
def read_pictures(low: Lowering, op: ReadPictures, table: Value) -> None:
    low.emit(PictureReading(op, low.arranged(table, range(2)), pixel_epilogue(low)))
