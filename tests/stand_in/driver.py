"""The calls of a CUDA driver with one GPU. They take and give what those of cuda-bindings do."""

import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import threading
from collections import Counter

from cuda.bindings import driver as cu

from tests.stand_in import versions
from tests.stand_in.kernels import FAULTY_BIT, Module, Node, TensorMap
from tests.stand_in.memory import Block, Memory, Misuse, at, need
from tests.stand_in.work import Event, Queue, Stream

Status = cu.CUresult
_CONTEXT = 0xC0
_ELEMENTS = {"FLOAT16": "fp16", "BFLOAT16": "bf16", "FLOAT32": "fp32", "UINT8": "i8"}
_ElapsedTime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
_WITHOUT_CONTEXT = "cuInit", "cuDriver", "cuDevice", "cuGet", "cuCtxPush", "cuCtxPop"


class Refusal(Exception):
    """An error that is not the caller's fault. It holds the status."""


class Graph(list):
    """Its nodes."""


class GraphExec(list):
    """Its nodes."""


class Driver:
    def __init__(self, version):
        self.version, self.capacity = version, 1 << 30
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 9,
            "COMPUTE_CAPABILITY_MINOR": 0,
            "MULTIPROCESSOR_COUNT": 4,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
            "L2_CACHE_SIZE": 50 << 20,
        }
        self.memory, self.queue, self.calls = Memory(), Queue(), Counter()
        self.handles = {1: Stream()}
        """The streams, events, modules and graphs that exist. 1 is the default stream."""
        self.misuses = []
        """They are noted as well as answered with an error, which a finaliser would ignore."""
        self.fatal = None
        """The status of an error that every later call repeats."""
        self.tensor_maps = []
        self._failures, self._numbers, self._clock = {}, itertools.count(0x1000), 0.0
        self._lock, self._thread = threading.RLock(), threading.local()
        self._elapsed_time = _ElapsedTime(self._first_elapsed_time)

    def fail(self, name, status, after=0):
        """Makes a call fail once, when it has been made so many more times."""
        self._failures[name, self.calls[name] + after] = status

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    def held(self):
        """How many things of each kind have been taken and not given back."""
        kinds = Counter(type(thing).__name__ for number, thing in self.handles.items() if number != 1)
        return +(kinds + Counter(Allocation=len(self.memory.device), Pinned=len(self.memory.pinned)))

    @contextlib.contextmanager
    def undisturbed(self):
        """As in a real driver, neither a finaliser nor a tracer runs in the middle of a call."""
        with self._lock:
            collecting, tracer = gc.isenabled(), sys.gettrace()
            gc.disable()
            sys.settrace(None)
            try:
                yield
            finally:
                sys.settrace(tracer)
                if collecting:
                    gc.enable()

    def call(self, name, *arguments):
        if versions.needed_by(name) > self.version:
            raise RuntimeError(f"function {name} is not found")
        with self.undisturbed():
            failure = self._failures.pop((name, self.calls[name]), None)
            self.calls[name] += 1
            try:
                if not name.startswith(_WITHOUT_CONTEXT):
                    need(self.contexts, "no context is current")
                    failure = failure or self.fatal
                if failure:
                    return failure, None
                value = getattr(self, name)(*arguments)
            except Refusal as refusal:
                return refusal.args[0], None
            except Misuse as misuse:
                self.misuses.append(f"{name}: {misuse}")
                return Status.CUDA_ERROR_INVALID_VALUE, None
        return (Status.CUDA_SUCCESS,) if value is None else (Status.CUDA_SUCCESS, value)

    def register(self, thing):
        self.handles[number := next(self._numbers)] = thing
        return number

    def find(self, handle, kind):
        need(isinstance(thing := self.handles.get(int(handle)), kind), f"{handle} is no {kind.__name__}, or is gone")
        return thing

    def _destroy(self, handle, kind):
        self.find(handle, kind)
        del self.handles[int(handle)]

    # The device and its context

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self):
        return self.version

    def cuGetErrorString(self, status):
        """Not the real words, on which nothing may depend."""
        return b"error %d" % status

    def cuGetProcAddress(self, symbol, version, flags):
        need(symbol == b"cuEventElapsedTime" and 2000 <= version <= self.version, f"there is no {symbol} {version}")
        return ctypes.cast(self._elapsed_time, ctypes.c_void_p).value

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, index):
        need(index == 0, "there is one GPU")
        return cu.CUdevice(0)

    def cuDeviceGetName(self, length, device):
        return b"Stand-in".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceTotalMem(self, device):
        return self.capacity

    def cuDevicePrimaryCtxRetain(self, device):
        return cu.CUcontext(_CONTEXT)

    def cuCtxPushCurrent(self, context):
        if int(context) != _CONTEXT:  # A finaliser of something on a real GPU.
            raise Refusal(Status.CUDA_ERROR_INVALID_CONTEXT)
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        need(self.contexts, "no context was pushed")
        return self.contexts.pop()

    def cuCtxSynchronize(self):
        self.queue.finish(self.queue.pending)

    # Memory

    def cuMemAlloc(self, nbytes):
        need(nbytes > 0, "an allocation cannot be empty")
        if self.memory.used + nbytes > self.capacity:
            raise Refusal(Status.CUDA_ERROR_OUT_OF_MEMORY)
        return cu.CUdeviceptr(self.memory.allocate(nbytes).address)

    def cuMemFree(self, address):
        """A real driver waits for the whole GPU. This waits only for the work that uses the memory."""
        need(block := self.memory.device.get(int(address)), "it was never allocated, or is freed twice")
        self.queue.finish(self.queue.using(block))
        self.memory.free(block)

    def cuMemHostRegister(self, address, nbytes, flags):
        need(not self.memory.pinned_at(address, 1), "it is pinned already")
        self.memory.pinned[address] = Block(at(address, nbytes))

    def cuMemHostUnregister(self, address):
        need(block := self.memory.pinned.pop(address, None), "it is not pinned")
        waiting = self.queue.using(block)
        self.queue.finish(waiting)  # While the pages are there.
        need(not waiting, "a queued copy uses it")

    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        uses = [self.memory.on_device(address, nbytes)]
        self.queue.append(self.find(stream, Stream), lambda: at(address, nbytes).fill(byte), uses)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        need(abs(target - source) >= nbytes, "the two overlap")
        self._copy(target, at(source, nbytes), stream, *(self.memory.on_device(x, nbytes) for x in (target, source)))

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        """Memory that is not pinned is read at once."""
        pinned, array = self.memory.pinned_at(source, nbytes), at(source, nbytes)
        self._copy(target, array if pinned else array.copy(), stream, self.memory.on_device(target, nbytes), pinned)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        """Memory that is not pinned is written before the call returns."""
        pinned = self.memory.pinned_at(target, nbytes)
        self._copy(target, at(source, nbytes), stream, self.memory.on_device(source, nbytes), pinned)
        if not pinned:
            self.cuStreamSynchronize(stream)

    def _copy(self, target, array, stream, *uses):
        self.queue.append(self.find(stream, Stream), lambda: at(target, array.size).__setitem__(..., array), uses)

    # Streams and events

    def cuStreamCreate(self, flags):
        need(flags == cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value, "it would wait for the default stream")
        return cu.CUstream(self.register(Stream()))

    def cuStreamDestroy(self, stream):
        self._destroy(stream, Stream)

    def cuStreamIsCapturing(self, stream):
        self.find(stream, Stream)
        return cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def cuStreamSynchronize(self, stream):
        self.queue.finish([self.find(stream, Stream).last])

    def cuStreamWaitEvent(self, stream, event, flags):
        self.queue.append(self.find(stream, Stream), after=[self.find(event, Event).mark])

    def cuEventCreate(self, flags):
        return cu.CUevent(self.register(Event(timed=not flags & cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)))

    def cuEventDestroy(self, event):
        self._destroy(event, Event)

    def cuEventRecord(self, event, stream):
        event = self.find(event, Event)
        event.mark = self.queue.append(self.find(stream, Stream), lambda: setattr(event, "time", self._clock))

    def cuEventQuery(self, event):
        if (mark := self.find(event, Event).mark) and not mark.done:
            raise Refusal(Status.CUDA_ERROR_NOT_READY)

    def cuEventSynchronize(self, event):
        self.queue.finish([self.find(event, Event).mark])

    def _first_elapsed_time(self, milliseconds, *handles):
        start, end = events = [self.handles.get(handle) for handle in handles]
        if not all(isinstance(event, Event) and event.timed and event.mark for event in events):
            return int(Status.CUDA_ERROR_INVALID_HANDLE)
        if not (start.mark.done and end.mark.done):
            return int(Status.CUDA_ERROR_NOT_READY)
        milliseconds[0] = 1e3 * (end.time - start.time)
        return int(Status.CUDA_SUCCESS)

    # Kernels and graphs

    def cuModuleLoadData(self, cubin):
        return cu.CUmodule(self.register(Module(cubin)))

    def cuModuleUnload(self, handle):
        module = self.find(handle, Module)
        module.live = False
        self._destroy(handle, Module)
        need(not self.queue.using(module), "a queued launch uses it")

    def cuModuleGetFunction(self, module, name):
        need(self.find(module, Module).kernel.name == name.decode(), f"it has no {name}")
        return cu.CUfunction(int(module))

    def cuFuncSetAttribute(self, function, attribute, value):
        need(value <= self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"], "the GPU has less shared memory")
        self.find(function, Module).allowed = value

    def cuTensorMapEncodeTiled(self, element, rank, address, shape, strides, box, steps, *options):
        element = _ELEMENTS[element.name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")]
        map = TensorMap(element, address, *([int(n) for n in sizes] for sizes in (shape, strides, box, steps)))
        map.check()
        right = len(self.tensor_maps) | (1 << 1024) - (1 << 64) - FAULTY_BIT * map.is_small  # Its index, and ones.
        self.tensor_maps.append((map, right))
        encoded = cu.CUtensorMap()
        ctypes.memmove(encoded.getPtr(), (right | FAULTY_BIT * (self.version <= 13010)).to_bytes(128, "little"), 128)
        return encoded

    def _tensor_map(self, encoded):
        map, right = self.tensor_maps[int.from_bytes(encoded[:8], "little")]
        need(int.from_bytes(encoded, "little") == right, f"{map} has a wrong bit")
        return map

    def cuGraphCreate(self, flags):
        return cu.CUgraph(self.register(Graph()))

    def cuGraphDestroy(self, graph):
        self._destroy(graph, Graph)

    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        need(not count, "the stand-in takes dependencies only as edges")
        nodes = self.find(graph, Graph)
        nodes.append(Node(self.find(parameters.func, Module), parameters, self.memory, self._tensor_map))
        self._last_node = nodes[-1]
        return cu.CUgraphNode(len(nodes))

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        if attribute.name.endswith("CARVEOUT"):
            return need(value.sharedMemCarveout <= 100, "a carveout is a percentage")
        need(attribute.name.endswith("CLUSTER_DIMENSION"), f"the stand-in does not know {attribute.name}")
        node, sides = self._last_node, (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z)
        whole = all(n % side == 0 for n, side in zip(node.grid, sides, strict=True))
        need(whole and sides[0] * sides[1] * sides[2] <= 8, f"the grid {node.grid} has no clusters of {sides}")
        node.cluster = sides[:2]

    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        nodes = self.find(graph, Graph)
        for source, target, edge in zip(sources, targets, edges, strict=True):
            ports_and_type = tuple(ctypes.string_at(edge.getPtr(), 3))
            overlaps = ports_and_type == (1, 0, 1) and self.attributes["COMPUTE_CAPABILITY_MAJOR"] >= 9
            need(overlaps or not any(ports_and_type), f"this GPU has no edges of {ports_and_type}")
            need(int(source) < int(target), "the stand-in takes edges only to later nodes")
            nodes[int(target) - 1].after[int(source) - 1] = overlaps

    cuGraphAddDependencies_v2 = cuGraphAddDependencies

    def cuGraphInstantiate(self, graph, flags):
        return cu.CUgraphExec(self.register(GraphExec(self.find(graph, Graph))))

    def cuGraphExecDestroy(self, graph):
        self._destroy(graph, GraphExec)

    def cuGraphLaunch(self, graph, stream):
        nodes, stream, launches = self.find(graph, GraphExec), self.find(stream, Stream), []
        need(all(x.live for node in nodes for x in (node.module, *node.blocks)), "it uses what has been freed")
        for node in nodes:
            after = [stream.last, *(launches[index] for index in node.after)]
            launches.append(self.queue.add(after, functools.partial(self._run, node), [node.module, *node.blocks]))
        self.queue.append(stream, after=launches)

    def _run(self, node):
        node.run()
        self._clock += node.seconds
