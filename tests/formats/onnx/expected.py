"""Which of ONNX's own node cases do not pass, and why.

Refusals are stated by what a case contains, so that the lists hold for any version of onnx.
"""

import re

from onnx import TensorProto

UNSUPPORTED_OPERATORS = {  # By the kinds that the manual lists.
    "Text": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
    "Audio": "MelWeightMatrix STFT",
    "Language models' states and packed weights": "BitCast DequantizePacked LinearAttention Pack TensorScatter Unpack",
    "Decoding files": "ImageDecoder",
}
SUPPORTED_TYPES = {
    getattr(TensorProto, name)
    for name in [
        "FLOAT16",
        "BFLOAT16",
        "FLOAT",
        "DOUBLE",
        "BOOL",
        "FLOAT8E4M3FN",
        *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64)),
    ]
}
REFUSED_BY_NAME = {  # The error's text, and the cases.
    "Scan is supported from opset 9": r"scan_sum",
    "training mode is not supported": r"training_dropout.*",
    "without saturation": r"cast(like)?_no_saturate_.*",
    "1 to 3 spatial axes": r"maxunpool_export_4d",
}

# These cases contradict onnxruntime, which weldnn follows. Each entry holds for the versions of onnx given.
DISPUTED = {
    "maxunpool_export_with_output_shape": lambda version: version < (1, 24),
    "resize_downsample_scales_linear_align_corners": lambda version: version < (1, 24),
    "resize_downsample_scales_cubic_align_corners": lambda version: version < (1, 24),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": lambda version: version >= (1, 24),
}

# Their answers are one draw of NumPy's. `test_random.py` checks the numbers.
RANDOM = re.compile(r"bernoulli.*")

# These ask for the logarithm of 1 - tiny with no absolute tolerance. weldnn's is right to the last bit of 1.
# The inverse transform's answer has 1.9e-7 where the exact value is 0.
ROUNDED = re.compile(r"(logsoftmax_small_log_probability|sce_small_loss)_float(32|64)_.*(?<!_ver29)|dft_inverse.*")

# The kernels round float16 once, where these answers round at each step, and GELU's tail cancels. So on a GPU
# these are held to two roundings of 1 in place of a relative error.
ROUNDED_ON_GPU = re.compile(r"(attention_4d(_causal)?_fp16|geglu_tanh)(_expanded)?")

# A GPU stores no float64 and has no tanh of it. These need one or the other between their inputs and outputs.
FLOAT64_INSIDE = re.compile(
    r"attention_local_window_gqa_rank4_mask.*|(mish|selu).*_expanded_ver29|reduce_log_sum_exp_float16_large_sum_expanded.*"
)


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def refusal(name, model):
    """A pattern for the error that loading this case must raise, or None if it must load."""
    nodes, ports = list(_nodes(model.graph)), [*model.graph.input, *model.graph.output]
    unsupported = " ".join(UNSUPPORTED_OPERATORS.values()).split()
    for node in nodes:
        if node.domain or node.op_type in unsupported:
            return rf"{node.op_type}\): "
    tensors = [
        port.type.sequence_type.elem_type if port.type.HasField("sequence_type") else port.type for port in ports
    ]
    if not all(tensor.HasField("tensor_type") for tensor in tensors):
        return "not a tensor or a sequence of them"
    types = {tensor.tensor_type.elem_type for tensor in tensors}
    types |= {a.i for node in nodes for a in node.attribute if (node.op_type, a.name) == ("Cast", "to")}
    if not types <= SUPPORTED_TYPES:
        return r"element type \w+ is not supported"
    return next((error for error, names in REFUSED_BY_NAME.items() if re.fullmatch(names, name)), None)


def needs_float64(name, model):
    ports = [*model.graph.input, *model.graph.output]
    return FLOAT64_INSIDE.fullmatch(name) or any(p.type.tensor_type.elem_type == TensorProto.DOUBLE for p in ports)
