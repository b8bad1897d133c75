"""Execution providers as weldnn's devices and precisions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weldnn.devices.opening import find_gpu
from weldnn.errors import DeviceError, InputError
from weldnn.graph.core import suggestion
from weldnn.onnxruntime._errors import error, invalid, not_offered

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"

_PRECISIONS = {"trt_fp16_enable": "fp16", "trt_bf16_enable": "bf16", "use_tf32": "tf32"}
_CHANGING_RESULTS = (
    "trt_int8_enable",
    "trt_dla_enable",
    "trt_extra_plugin_lib_paths",
    "trt_weight_stripped_engine_enable",
)
_WITHOUT_EFFECT = """
    arena_extend_strategy cudnn_conv1d_pad_to_nc1d cudnn_conv_algo_search cudnn_conv_use_max_workspace
    do_copy_in_default_stream enable_cuda_graph enable_skip_layer_norm_strict_mode fuse_conv_bias gpu_external_alloc
    gpu_external_empty_cache gpu_external_free gpu_mem_limit has_user_compute_stream prefer_nhwc sdpa_kernel
    tunable_op_enable tunable_op_max_tuning_duration_ms tunable_op_tuning_enable use_ep_level_unified_stream
    trt_auxiliary_streams trt_build_heuristics_enable trt_builder_optimization_level trt_context_memory_sharing_enable
    trt_cuda_graph_enable trt_detailed_build_log trt_dla_core trt_dump_ep_context_model trt_dump_subgraphs
    trt_engine_cache_enable trt_engine_cache_path trt_engine_cache_prefix trt_engine_hw_compatible
    trt_ep_context_embed_mode trt_ep_context_file_path trt_force_sequential_engine_build trt_force_timing_cache
    trt_int8_calibration_table_name trt_int8_use_native_calibration_table trt_layer_norm_fp32_fallback
    trt_max_partition_iterations trt_max_workspace_size trt_min_subgraph_size trt_onnx_model_folder_path
    trt_op_types_to_exclude trt_preview_features trt_profile_max_shapes trt_profile_min_shapes trt_profile_opt_shapes
    trt_sparsity_enable trt_tactic_sources trt_timing_cache_enable trt_timing_cache_path
"""
_KNOWN = "device_id", "user_compute_stream", *_PRECISIONS, *_CHANGING_RESULTS, *_WITHOUT_EFFECT.split()

FORCED: dict[str, str | None] = {"device": None, "precision": None}
"""What `patch` was told."""


class Place(NamedTuple):
    device: str
    precision: str
    stream: int
    """The program's own, whose work a run on GPU memory must follow. 0 is the default stream."""
    providers: dict[str, dict[str, str]]
    """The GPU providers that were asked for, with their options."""


def _no_gpu() -> DeviceError | None:
    try:
        find_gpu("cuda")
    except DeviceError as reason:
        return reason
    return None


def get_available_providers() -> list[str]:
    return [CPU] if _no_gpu() else get_all_providers()


def get_all_providers() -> list[str]:
    return [TENSORRT, CUDA, CPU]


def get_device() -> str:
    return "CPU" if _no_gpu() else "GPU"


def place(providers: Any, provider_options: Any, may_fall_back: bool) -> Place:
    """The first provider that weldnn has decides. With none given, it is the GPU."""
    listed = _listed(providers, provider_options)
    names = list(listed)
    for name in names[: names.index(CPU) if CPU in names else None]:
        if name not in (TENSORRT, CUDA, "AzureExecutionProvider"):
            hint = suggestion(name, get_all_providers())
            warnings.warn(f"weldnn has no provider {name!r}, so it is left out{hint}", UserWarning, stacklevel=4)
    ours = [name for name in names if name in get_all_providers()]
    on_gpu = {} if ours[:1] == [CPU] else {name: _checked(name, listed[name]) for name in ours if name != CPU}
    options = {key: value for given in reversed(on_gpu.values()) for key, value in given.items()}
    device = f"cuda:{_whole(options, 'device_id')}" if on_gpu or not names else "cpu"
    if forced := FORCED["device"]:
        device = device if forced in ("auto", "cuda") and device != "cpu" else forced.replace("auto", "cuda")
    if device.startswith("cuda") and may_fall_back and forced in (None, "auto") and (reason := _no_gpu()):
        warnings.warn(f"weldnn runs on the CPU: {reason}", RuntimeWarning, stacklevel=4)
        device = "cpu"
    precision = next((name for key, name in _PRECISIONS.items() if _is_set(options.get(key))), "fp32")
    return Place(device, FORCED["precision"] or precision, _whole(options, "user_compute_stream"), on_gpu)


def _listed(providers: Any, provider_options: Any) -> dict[str, Mapping[Any, Any]]:
    entries = [] if providers is None else [providers] if isinstance(providers, str) else list(providers)
    if provider_options and entries:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(entries):
            raise error("provider_options must be a list with one dict for each provider", InputError, ValueError)
        entries = list(zip(entries, provider_options, strict=True))
    listed: dict[str, Mapping[Any, Any]] = {}
    for entry in entries:
        match entry:
            case str(name):
                listed.setdefault(name, {})
            case [str(name), Mapping() as options]:
                listed.setdefault(name, options)
            case _:
                raise error(f"a provider is a name, or a name and a dict, not {entry!r}", InputError, ValueError)
    return listed


def _checked(provider: str, given: Mapping[Any, Any]) -> dict[str, str]:
    options = {str(key): str(value) for key, value in given.items() if value is not None}
    for key, value in options.items():
        if key not in _KNOWN:
            raise invalid(f"{provider} has no option {key!r}{suggestion(key, _KNOWN)}")
        if key in _CHANGING_RESULTS and _is_set(value):
            raise not_offered(f"{provider}'s option {key!r}, which would change results")
    return options


def _is_set(value: str | None) -> bool:
    return (value or "").lower() not in ("", "0", "false")


def _whole(options: Mapping[str, str], key: str) -> int:
    if not (text := options.get(key, "0")).isdecimal():
        raise invalid(f"the provider's option {key!r} must be a whole number, not {text!r}")
    return int(text)
