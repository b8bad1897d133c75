"""The options of sessions and runs. Most only steer onnxruntime's own machinery, and have no effect here."""

from dataclasses import dataclass, field
from enum import IntEnum

from weldnn.errors import InputError
from weldnn.onnxruntime._errors import Partial, error, not_offered

_CHANGING_RESULTS = "optimization.enable_gelu_approximation", "mlas.enable_gemm_fastmath_arm64_bfloat16"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Options(Partial):
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise error(f"the options have no entry {key!r}", InputError, RuntimeError)
        return self._entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict)
    """By the field of an ONNX dimension and its text."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key in _CHANGING_RESULTS and value != "0":
            raise not_offered(f"the session's entry {key!r}, which would change results")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._sizes["dim_param", name] = value

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        self._sizes["denotation", denotation] = value

    def register_custom_ops_library(self, path: str) -> None:
        raise not_offered("libraries of custom operators; define each with weldnn.register_layer")

    def has_providers(self) -> bool:
        return False


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)
