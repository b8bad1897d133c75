"""`IOBinding`: where a session's inputs lie, and where its results go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weldnn.errors import InputError
from weldnn.graph.types import Array
from weldnn.onnxruntime._errors import Partial, error, raising, state
from weldnn.onnxruntime._values import OrtValue, Where, copies, where

if TYPE_CHECKING:
    from weldnn.onnxruntime._session import InferenceSession


@dataclass
class Output:
    where: Where
    value: OrtValue | None = None
    is_given: bool = False
    """Whether the value is the program's buffer. Otherwise it is the latest result."""


class IOBinding(Partial):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """A session on a GPU copies it there now."""
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu)._on(self._session._where))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, OrtValue._at(where(device_type, device_id), element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._session._spec(name, InputError, RuntimeError)
        self._inputs[name] = _checked(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, the run makes one on that device."""
        place = where(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = Output(place)
        else:
            self.bind_ortvalue_output(name, OrtValue._at(place, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = Output(_checked(ortvalue)._where, ortvalue, is_given=True)

    def get_outputs(self) -> list[OrtValue]:
        values = [output.value for output in self._outputs.values() if output.value]
        if len(values) < len(self._outputs):
            raise error("an output has no value before run_with_iobinding", InputError, RuntimeError)
        return values

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() if value._where is None else value.numpy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Waits for all work on the GPUs that the inputs lie on."""
        with raising(state.Fail):
            for index in {value._where for value in self._inputs.values()} - {None}:
                copies().wait(index)

    def synchronize_outputs(self) -> None:
        """Has no effect: a run's results are complete when it returns."""


def _checked(value: Any) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise error(f"expected an OrtValue, not {type(value).__name__}", InputError, TypeError)
    return value
