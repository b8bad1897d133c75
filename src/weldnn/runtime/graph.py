"""Launches as one CUDA graph."""

import ctypes
import functools
import statistics
import struct
from collections.abc import Mapping, Sequence

from cuda.bindings import driver as cu

from weldnn.graph.types import Shape
from weldnn.plan.kernel import Binary, Kernel
from weldnn.plan.plan import Descriptor, FaultFlag, Launch, Pointer, Scalar, Schedule
from weldnn.runtime.gpu import Gpu, check, driver_version
from weldnn.runtime.memory import Stream, owning

_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f", "pointer": "<Q"}
_PACK = {type: struct.Struct(format).pack for type, format in _FORMATS.items()}
_MAP_TYPES = {"fp16": ("FLOAT16", 2), "bf16": ("BFLOAT16", 2), "fp32": ("FLOAT32", 4)}
_MAP_TYPES |= dict.fromkeys(("i8", "fp8e4nv"), ("UINT8", 1))
_SWIZZLES = {32: 1, 64: 2, 128: 3}
"""The driver's modes, by the bytes in a row."""
_add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)  # CUDA 13 dropped the suffix.
_ElapsedTime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)


class Function:
    """A kernel loaded on a GPU."""

    def __init__(self, gpu: Gpu, name: str, binary: Binary) -> None:
        self.threads, self.shared, self.descriptors = binary.threads, binary.shared, binary.descriptors
        self.binary = binary
        self.tensor_map = functools.lru_cache(maxsize=64)(_tensor_map)
        """Those of the weights are the same in every plan."""
        module = check(cu.cuModuleLoadData(binary.cubin), f"loading the kernel {name}")
        owning(self, gpu, cu.cuModuleUnload, module)
        self.handle = check(cu.cuModuleGetFunction(module, name.encode()))
        self._allowed = 48 << 10

    def shared_for(self, launch: Launch) -> int:
        """Its bytes of shared memory, which the kernel is allowed from now on."""
        if (shared := launch.shared or self.shared) > self._allowed:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self.handle, limit, shared))
            self._allowed = shared
        return shared


def _tensor_map(
    element: str, address: int, shape: Shape, strides: Shape, steps: Shape, swizzle: int, *box: int
) -> bytes:
    (name, size), steps = _MAP_TYPES[element], (steps or (1,) * len(box))[::-1]
    encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, "CU_TENSOR_MAP_DATA_TYPE_" + name),
        len(box),
        address,
        [cu.cuuint64_t(n) for n in shape[::-1]],
        [cu.cuuint64_t(stride * size) for stride in strides[-2::-1]],
        [cu.cuuint32_t(n * step) for n, step in zip(box[::-1], steps, strict=True)],
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    packed = bytearray(ctypes.string_at(check(encoded, "describing a tensor to TMA").getPtr(), 128))
    last_byte = size * sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if last_byte < 128 << 10 and driver_version() <= 13010:
        packed[10] &= ~0x20  # These drivers may set this bit wrongly. Triton and CUTLASS clear it too.
    return bytes(packed)


def _parameters(launch: Launch, function: Function, addresses: Sequence[int], faults: int) -> list[bytes]:
    packed, expected = [], iter(function.descriptors)
    for argument in launch.arguments:
        if isinstance(argument, Scalar):
            packed.append(_PACK[argument.type](argument.value))
        elif isinstance(argument, Pointer):
            packed.append(_PACK["pointer"](addresses[argument.buffer] + argument.offset))
        elif isinstance(argument, Descriptor):
            address, box = addresses[argument.pointer.buffer] + argument.pointer.offset, argument.box
            geometry = (_SWIZZLES[box[-1] * _MAP_TYPES[argument.element][1]], *box) if box else next(expected)
            shape, strides = argument.shape, argument.strides
            packed.append(function.tensor_map(argument.element, address, shape, strides, argument.steps, *geometry))
            packed += () if box else (*map(_PACK["i32"], shape), *map(_PACK["i64"], strides))
        elif isinstance(argument, FaultFlag):
            packed.append(_PACK["pointer"](faults + 4 * argument.index))
        else:
            packed.append(_PACK[argument.type](launch.schedule))
    return [*packed, bytes(8), bytes(8)]  # Triton adds two pointers, to scratch memory that these kernels do not use.


def _set(node: cu.CUgraphNode, attribute: cu.CUkernelNodeAttrID, *numbers: int) -> None:
    value = cu.CUkernelNodeAttrValue()
    struct.pack_into(f"{len(numbers)}I", (ctypes.c_char * 12).from_address(value.getPtr()), 0, *numbers)
    check(cu.cuGraphKernelNodeSetAttribute(node, attribute, value), f"setting {attribute.name}")


def _add_node(graph: cu.CUgraph, launch: Launch, function: Function, parameters: list[bytes]) -> cu.CUgraphNode:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    pointers = (ctypes.c_char_p * len(parameters))(*parameters)
    node.func, node.kernelParams = function.handle, ctypes.addressof(pointers)
    node.sharedMemBytes = function.shared_for(launch)
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = function.threads, 1, 1
    added = check(cu.cuGraphAddKernelNode(graph, None, 0, node), f"adding {launch.label} to a CUDA graph")
    if launch.cluster:
        _set(added, cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, *launch.cluster, 1)
    if launch.schedule & Schedule.KEEP_SHARED.value:
        _set(added, cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    return added


def _edge(overlap: bool) -> cu.CUgraphEdgeData:
    edge = cu.CUgraphEdgeData()
    if overlap:
        programmatic = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        struct.pack_into(  # from_port, to_port, type: the bindings' setters for these differ between releases.
            "BBB",
            (ctypes.c_char * 3).from_address(edge.getPtr()),
            0,
            cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
            0,
            int(programmatic),
        )
    return edge


def _seconds_between(start: cu.CUevent, end: cu.CUevent) -> float:
    """By the first version of the call: cuda-bindings 13 has only the second, which came with CUDA 12.8."""
    elapsed, milliseconds = _ElapsedTime(check(cu.cuGetProcAddress(b"cuEventElapsedTime", 2000, 0))), ctypes.c_float()
    check((cu.CUresult(elapsed(milliseconds, int(start), int(end))),), "timing a CUDA graph")
    return milliseconds.value / 1e3


class LaunchGraph:
    """The context must be current for its methods."""

    def __init__(
        self,
        stream: Stream,
        launches: Sequence[Launch],
        functions: Mapping[Kernel, Function],
        addresses: Sequence[int],
        faults: int = 0,
    ) -> None:
        self._stream, self._functions = stream, [functions[launch.kernel] for launch in launches]
        graph, nodes = check(cu.cuGraphCreate(0)), []
        edges = _edge(False), _edge(stream.gpu.arch >= 90)
        try:
            for launch, function in zip(launches, self._functions, strict=True):
                nodes.append(_add_node(graph, launch, function, _parameters(launch, function, addresses, faults)))
                edge = edges[bool(launch.schedule & Schedule.OVERLAP.value)]
                for earlier in launch.after:
                    check(_add_edges(graph, [nodes[earlier]], [nodes[-1]], [edge], 1))
            self._handle = check(cu.cuGraphInstantiate(graph, 0), "instantiating a CUDA graph")
        finally:
            cu.cuGraphDestroy(graph)
        self._destroy = owning(self, stream.gpu, cu.cuGraphExecDestroy, self._handle)

    def close(self) -> None:
        self._destroy()
        self._functions.clear()

    def launch(self, stream: object = None) -> None:
        check(
            cu.cuGraphLaunch(self._handle, self._stream.handle if stream is None else stream), "launching a CUDA graph"
        )

    def seconds(self, runs: int, warm_ups: int = 1) -> float:
        """The median time of a launch, between two events."""
        start, end = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))
        try:
            times = []
            for _ in range(warm_ups + runs):
                check(cu.cuEventRecord(start, self._stream.handle))
                self.launch()
                check(cu.cuEventRecord(end, self._stream.handle))
                self._stream.synchronize()
                times.append(_seconds_between(start, end))
            return float(statistics.median(times[warm_ups:]))
        finally:
            cu.cuEventDestroy(start)
            cu.cuEventDestroy(end)
