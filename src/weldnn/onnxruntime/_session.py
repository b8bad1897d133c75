"""`InferenceSession`."""

import copy
import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from weldnn import files
from weldnn.devices.opening import find_gpu
from weldnn.errors import InputError
from weldnn.graph.core import suggestion
from weldnn.graph.types import Array, TensorSpec
from weldnn.net import Net, load, signature
from weldnn.net.ladder import Ladder
from weldnn.onnxruntime import _providers
from weldnn.onnxruntime._binding import IOBinding
from weldnn.onnxruntime._errors import Partial, error, invalid, raising, state
from weldnn.onnxruntime._model import REFUSED, Model, ModelMetadata, NodeArg
from weldnn.onnxruntime._options import RunOptions, SessionOptions
from weldnn.onnxruntime._values import OrtValue, Where, copies, type_name

Names = Sequence[str] | None


def _on_host(x: Any) -> Any:
    return list(map(_on_host, x)) if isinstance(x, list) else OrtValue(x).numpy()


class InferenceSession(Partial):
    """An ONNX model on the device that its providers stand for. Threads may share it."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise error(f"sess_options must be weldnn's SessionOptions, not {options!r}", InputError, TypeError)
        must_be_gpu = options._entries.get("session.disable_cpu_ep_fallback") == "1"
        self._may_fall_back = bool(int(kwargs.get("enable_fallback", 1))) and not must_be_gpu
        self._model = Model(path_or_bytes, options._sizes)
        self._specs = self._model.inputs | self._model.overridable
        self._profiled: tuple[Net, dict[str, Any]] | None = None
        self._first_run = threading.Lock()
        self.set_providers(providers, provider_options)
        if path := options.optimized_model_filepath:
            warnings.warn(f"{path} is a copy of the model: weldnn writes no optimised ONNX", UserWarning, stacklevel=2)
            with raising(state.Fail), files.writing_results(Path(path)) as file:
                file.write_bytes(self._model.source.data)

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        place = _providers.place(providers, provider_options, self._may_fall_back)
        with raising(state.EPFail, state.Fail, RuntimeError):
            gpu = find_gpu(place.device)
        with raising(*REFUSED):
            net = load(self._model.graph, device=place.device, precision=place.precision)
        self._place, self._nets = place, {frozenset[str](): net}
        """By the initializers that a run overrides."""
        self._where: Where = gpu.index if gpu else None
        self._ladders: dict[Net, Ladder | None] = {}

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        on_gpu = {} if self._where is None else self._place.providers or {_providers.CUDA: {}}
        return {name: given | {"device_id": str(self._where)} for name, given in on_gpu.items()} | {_providers.CPU: {}}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self._model.inputs.values()))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self._outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self._model.overridable.values()))

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata

    def disable_fallback(self) -> None:
        self._may_fall_back = False

    def enable_fallback(self) -> None:
        self._may_fall_back = True

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs of these names, or all. A sequence is a list of arrays."""
        return list(map(_on_host, self._run(output_names, input_feed, run_options)))

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(y)._on(None) for y in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs, and calls `callback(results, user_data, error)`. The error is empty on success."""

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                results, failure = self.run(output_names, feeds, run_options), ""
            except Exception as cause:
                results, failure = [], str(cause)
            callback(results, user_data, failure)

        threading.Thread(target=work, args=(dict(input_feed),), name="weldnn-run-async").start()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        bound, feeds = iobinding._outputs, iobinding._inputs
        if not bound:
            raise error("no output is bound", InputError, RuntimeError)
        out = {name: one.value for name, one in bound.items() if one.is_given and one.value}
        stays_on_gpu = any(one.where is not None and not one.is_given for one in bound.values())
        if stays_on_gpu:  # Results lie where the inputs do.
            feeds = {name: value._on(self._where) for name, value in feeds.items()}
        results = self._run(list(bound), feeds, run_options, out, RuntimeError)
        for one, result in zip(bound.values(), map(OrtValue, results), strict=True):
            if not one.value or one.value.shape() != result.shape():
                one.value = result._on(one.where)
            elif not one.is_given:  # As in onnxruntime, a value that the program holds shows each run's result.
                one.value.update_inplace(result)

    def end_profiling(self) -> str:
        """With `enable_profiling`, writes a trace of the latest run's steps, each timed alone. Gives its name."""
        if not self._options.enable_profiling:
            return ""
        events, start, (profiled, self._profiled) = [], 0.0, (self._profiled, None)
        for names, seconds in profiled[0].profile(profiled[1]) if profiled else ():
            step = {"cat": "Node", "ph": "X", "name": "+".join(names), "pid": os.getpid(), "tid": 0, "args": {}}
            events.append(step | {"ts": start, "dur": seconds * 1e6})
            start += seconds * 1e6
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        with raising(state.Fail), files.writing_results(Path(path)) as file:
            file.write_text(json.dumps(events), encoding="utf-8")
        return path

    @cached_property
    def _outputs(self) -> list[TensorSpec]:
        return self._model.outputs()

    def _spec(self, name: str, *kinds: type) -> TensorSpec:
        if name not in self._specs:
            known = list(self._model.inputs)
            raise error(f"the model has no input {name!r}, only {known}{suggestion(name, known)}", *kinds)
        return self._specs[name]

    def _feed(self, spec: TensorSpec, given: Any, *kinds: type) -> Any:
        """onnxruntime converts lists, but no array's type, and takes no other batch than the model's."""
        name = spec.name
        if spec.is_sequence:
            if not isinstance(given, list):
                raise error(
                    f"input {spec} is given as {type(given).__name__}", state.InvalidArgument, InputError, *kinds
                )
            return [self._feed(replace(spec, is_sequence=False), item, *kinds) for item in given]
        if isinstance(given, OrtValue):
            given = given._array if given._where in (None, self._where) else given._on(self._where)._array
        elif not isinstance(given, np.ndarray):
            if not isinstance(given, list | np.generic):
                raise error(f"input {name!r} must be an array, not {type(given).__name__}", InputError, RuntimeError)
            with raising(state.InvalidArgument):
                given = signature.as_feeds({name: spec}, {name: given})[name]
        if given.dtype != spec.dtype:
            message = f"input {name!r} is {type_name(given.dtype)}, and the model takes {type_name(spec.dtype)}"
        elif not signature.fits(spec, given.shape):
            message = f"input {spec} cannot take shape {given.shape}"
        else:
            return given
        raise error(message, state.InvalidArgument, InputError, *kinds)

    def _run(
        self, names: Names, given: Mapping[str, Any], options: Any, out: Mapping[str, OrtValue] = {}, *kinds: type
    ) -> list[Any]:
        """Errors are of `kinds` too."""
        graph = self._model.graph
        if missing := [name for name in self._model.inputs if name not in given]:
            raise error(f"inputs {missing} are missing; {list(given)} are given", InputError, ValueError, *kinds)
        specs = {name: self._spec(name, state.InvalidArgument, InputError, *kinds) for name in given}
        feeds = {name: self._feed(specs[name], x, *kinds) for name, x in given.items()}
        if isinstance(names, str):
            raise invalid(f"output_names must be a list of names, not {names!r}")
        with raising(state.InvalidArgument, *kinds):
            self._model.check_outputs(names := list(names or graph.outputs))
        if options is not None and options.terminate:
            raise error("the run was ended by its options' `terminate`", state.Fail, *kinds)
        with raising(state.Fail, *kinds):
            net = self._net(frozenset(feeds.keys() - graph.specs.keys()))
            on_host = not out and all(isinstance(x, np.ndarray) and x.size for x in feeds.values())
            ladder = self._ladder(net, feeds) if on_host else None
            direct = {name: value._array for name, value in out.items() if value._where in (None, self._where)}
            if not all(isinstance(x, np.ndarray | list) for x in (*feeds.values(), *direct.values())):
                copies().wait(self._where, self._place.stream)  # Bare memory does not say who is still writing it.
            results = (ladder and ladder.run(feeds)) or net.run(feeds, out=direct or None)
            for name in out.keys() - direct.keys():
                signature.check_out({name: out[name]._array}, results)
                out[name].update_inplace(OrtValue(results[name]))
        if self._options.enable_profiling:
            self._profiled = net, {name: copy.deepcopy(_on_host(x)) for name, x in feeds.items()}
        return [results[name] for name in names]

    def _ladder(self, net: Net, feeds: Mapping[str, Array]) -> Ladder | None:
        """Such programs name no shapes beforehand, and expect no wait at a new one."""
        if net not in self._ladders:
            with self._first_run:
                if net not in self._ladders:
                    is_exact = self._options._entries.get("weldnn.exact_plans") == "1"
                    self._ladders[net] = None if is_exact else Ladder.of(net, {n: x.shape for n, x in feeds.items()})
        return self._ladders[net]

    def _net(self, overridden: frozenset[str]) -> Net:
        if overridden not in self._nets:
            device, precision = self._place[:2]
            self._nets[overridden] = load(self._model.overriding(overridden), device=device, precision=precision)
        return self._nets[overridden]
