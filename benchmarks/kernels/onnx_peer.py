"""ONNX Runtime on the CPU, with its inputs and outputs bound once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.kernels.cases import ANALYSIS, EPSILON, GROUPS, TRAINING, Case, Tensors

_OPSET, _IR_VERSION = 23, 11


def set_up(case: Case, tensors: Tensors) -> Callable[[], Tensors]:
    import onnxruntime

    if case.group == ANALYSIS:
        raise NotImplementedError("it is no peer in expressions, statistics and quantization")
    if case.group == TRAINING:
        raise NotImplementedError("it is no peer in training")
    if case.dtype == "bfloat16":
        raise NotImplementedError("no bfloat16")
    if case.has_unusual_axis and case.work != "softmax":
        raise NotImplementedError("it is no peer in norms of an outer axis, or channels last")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_model(case), options, ["CPUExecutionProvider"])

    inputs = {name: tensor.numpy() for name, tensor in tensors.items()}
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, map(np.array, session.run(names, inputs)), strict=True))
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def work() -> Tensors:
        session.run_with_iobinding(binding)
        return outputs

    return work


def _model(case: Case) -> Any:
    from onnx import helper

    element = helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype))
    inputs = [helper.make_tensor_value_info(n, element, s) for n, s in case.operands.items()]
    nodes = _nodes(case, helper.make_node)
    names = [name for node in nodes for name in node.output if name in ("y", "indices", "sum")]
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    return helper.make_model(
        helper.make_graph(nodes, case.work, inputs, outputs),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    ).SerializeToString()


def _nodes(case: Case, make_node: Callable[..., Any]) -> list[Any]:
    def node(kind: str, inputs: str, output: str = "y", **attributes: Any) -> Any:
        return make_node(kind, inputs.split(), [output], **attributes)

    axes = node("Constant", "", "axes", value_ints=case.axes)
    match case.work:
        case "ADD":
            return [axes, node("ReduceSum", "x axes")]
        case "NORM2":
            return [axes, node("ReduceL2", "x axes")]
        case "AMAX":
            return [axes, node("Abs", "x", "sizes"), node("ReduceMax", "sizes axes")]
        case "MAX+indices" if len(case.axes) == 1:
            indices = node("ArgMax", "x", "indices", axis=case.axes[0])
            return [axes, node("ReduceMax", "x axes"), indices]
        case "MAX+indices":
            kept = [axis for axis in range(len(case.shape)) if axis not in case.axes]
            return [
                axes,
                node("ReduceMax", "x axes"),
                node("Transpose", "x", "moved", perm=[*kept, *case.axes]),
                node("Flatten", "moved", "rows", axis=len(kept)),
                node("ArgMax", "rows", "indices", axis=1),
            ]
        case "layernorm":
            return [node("LayerNormalization", "x gamma beta", epsilon=EPSILON)]
        case "residual":
            total = node("Add", "x residual", "sum")
            return [total, node("LayerNormalization", "sum gamma beta", epsilon=EPSILON)]
        case "rmsnorm":
            return [node("RMSNormalization", "x gamma", epsilon=EPSILON)]
        case "groupnorm":
            return [node("GroupNormalization", "x gamma beta", epsilon=EPSILON, num_groups=GROUPS)]
        case "softmax":
            return [node("Softmax", "x", axis=case.axes[0])]
    return [node("Sigmoid", "x", "gate"), node("Mul", "x gate")]
