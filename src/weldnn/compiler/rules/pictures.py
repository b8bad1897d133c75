"""Reading pictures into a network's input, and pasting its maps back into them."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.rules.pooling import pixel_epilogue
from weldnn.graph.core import Value
from weldnn.graph.elements import FP32
from weldnn.graph.ops.heads import Paste
from weldnn.graph.ops.preprocessing import ReadPictures
from weldnn.kernels.detection.paste import Pasting
from weldnn.kernels.indexing.pictures import PictureReading


@lowers(ReadPictures)
def read_pictures(low: Lowering, op: ReadPictures, table: Value) -> None:
    low.emit(PictureReading(op, low.arranged(table, range(2)), pixel_epilogue(low)))


@lowers(Paste, epilogue=False)
def paste(low: Lowering, op: Paste, maps: Value, places: Value, frames: Value) -> None:
    dense = low.arranged(maps, range(3), FP32), low.arranged(places, range(2)), low.arranged(frames, range(2), FP32)
    low.emit(Pasting(op, *dense, low.output(low.node.outputs[0])))
