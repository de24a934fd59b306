"""The compilers and runtimes that a CPU user would pick. Each gets dense tensors of its own."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .peers import is_installed
from .tensors import Layer
from .timing import Call
from .torch_formula import Form

# It gives the result as an array of (B, L, D).
_Convolve = Callable[[], Any]
_AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016")


def _halide(
    x: Tensor, weight: Tensor, bias: Tensor, silu: bool, scheduler: str
) -> Callable[[Tensor], Tensor]:
    """For this one shape of (B, L, D), with no states. It holds bfloat16 as integers."""
    hl: Any = importlib.import_module("halide")
    hl.load_plugin(str(next(Path(hl.__file__).parent.glob(f"lib*/*_{scheduler.lower()}.so"))))
    is_half, (rows, length, channels), width = x.dtype == torch.bfloat16, x.shape, weight.shape[1]
    tokens = hl.ImageParam(hl.UInt(16) if is_half else hl.Float(32), 3)
    taps, shift = (hl.Buffer(t.float().contiguous().numpy()) for t in (weight.T, bias))
    d, t, b, y = hl.Var("d"), hl.Var("t"), hl.Var("b"), hl.Func("y")
    z = shift[d]
    for k in range(width):
        sample = tokens[d, hl.max(earlier := t - (width - 1 - k), 0), b]
        sample = hl.reinterpret(hl.Float(32), hl.u32(sample) << 16) if is_half else sample
        z += taps[d, k] * hl.select(earlier >= 0, sample, 0)
    z = z / (1 + hl.fast_exp(hl.clamp(-z, -80, 80))) if silu else z
    y[d, t, b] = hl.u16((hl.reinterpret(hl.UInt(32), z) + 0x8000) >> 16) if is_half else z
    for each in (tokens, y):
        each.set_estimates([hl.Range(0, size) for size in (channels, length, rows)])
    pipeline, target = hl.Pipeline(y), hl.get_host_target()
    threads = {"parallelism": str(torch.get_num_threads())}
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, threads))
    compiled = pipeline.compile_to_callable([tokens], target)

    def run(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        compiled(*(t.view(torch.uint16 if is_half else t.dtype).numpy() for t in (x, out)))
        return out

    return run


def halide_forms(layer: Layer) -> dict[str, Form]:
    """Functions of a channel-last x, which `torch.compile` takes as operators. The weights are
    built in."""
    (x, weight, bias), silu = layer.inputs, bool(layer.activation)
    is_its_kind = x.is_cpu and x.stride(1) == 1 and x.dtype in (torch.float32, torch.bfloat16)
    found: dict[str, Form] = {}
    for scheduler in _AUTOSCHEDULERS if is_its_kind and is_installed("halide", False) else ():
        run = _halide(x.mT, weight, weight[:, 0] * 0 if bias is None else bias, silu, scheduler)
        name = f"convsmith_bench::{scheduler}"
        operator = torch.library.custom_op(
            name, run, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        operator.register_fake(torch.empty_like)
        found[f"halide/{scheduler}"] = partial(lambda op, x, *_: op(x.mT.contiguous()).mT, operator)
    return found


def _xnnpack(x: Any, states: Any, weight: Any, bias: Any, silu: bool) -> _Convolve:
    """A LiteRT model, on images that are one row high. It gives the new states too."""
    schema: Any = importlib.import_module("ai_edge_litert.schema_py_generated")
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    model.operatorCodes, graph.tensors, graph.operators = [], [], []

    def made(kind: str, **fields: Any) -> Any:
        vars(found := getattr(schema, f"{kind}T")()).update(fields)
        return found

    def tensor(shape: Any, data: Any = None) -> int:
        model.buffers.append(made("Buffer", data=None if data is None else data.ravel().view("u1")))
        kind = schema.TensorType.INT32 if getattr(data, "dtype", "") == "int32" else 0
        graph.tensors.append(
            made("Tensor", shape=[*shape], type=kind, buffer=len(model.buffers) - 1)
        )
        return len(graph.tensors) - 1

    def apply(name: str, inputs: list[int], shape: Any, options: str = "", **fields: Any) -> int:
        code, result = getattr(schema.BuiltinOperator, name), tensor(shape)
        model.operatorCodes.append(
            made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)
        )
        node = made("Operator", opcodeIndex=len(graph.operators), inputs=inputs, outputs=[result])
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            node.builtinOptions = made(options, **fields)
        graph.operators.append(node)
        return result

    (rows, length, channels), history = x.shape, states.shape[1]
    new, old = (rows, 1, length, channels), (rows, 1, history, channels)
    graph.inputs = [tensor(old), tensor(new)]
    joined = (rows, 1, history + length, channels)
    window = apply("CONCATENATION", graph.inputs, joined, "ConcatenationOptions", axis=2)
    inputs = [window, tensor((1, 1, *weight.T.shape), weight.T.copy()), tensor(bias.shape, bias)]
    ones = dict.fromkeys(("strideW", "strideH", "depthMultiplier"), 1)
    y = apply("DEPTHWISE_CONV_2D", inputs, new, "DepthwiseConv2DOptions", padding=1, **ones)
    y = apply("MUL", [y, apply("LOGISTIC", [y], new)], new, "MulOptions") if silu else y
    bounds = [tensor([4], np.array(each, "int32")) for each in ((0, 0, length, 0), old)]
    graph.outputs = [y, apply("SLICE", [window, *bounds], old)]
    builder = importlib.import_module("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = importlib.import_module("ai_edge_litert.interpreter").Interpreter(
        model_content=bytes(builder.Output()), num_threads=torch.get_num_threads()
    )
    interpreter.allocate_tensors()
    # They stay in the interpreter's own memory, so no copy is timed.
    for index, array in zip(graph.inputs, (states, x), strict=True):
        interpreter.set_tensor(index, array[:, None])
    # It refuses to run while an array that it knows of points into that memory.
    result = np.asarray(
        SimpleNamespace(__array_interface__=interpreter.tensor(y)().__array_interface__)
    )
    return lambda: interpreter.invoke() or result[:, 0]


def _onnxruntime(
    x: Any, states: Any, weight: Any, bias: Any, silu: bool, generic: bool
) -> _Convolve:
    """Its own operator, or the `Conv` that an exported model has, which is channel-first."""
    ort: Any = importlib.import_module("onnxruntime")
    onnx: Any = importlib.import_module("onnx")
    make, history = onnx.helper.make_node, states.shape[1]
    constants = {"weight": weight[:, None], "bias": bias}
    if generic:
        constants |= {"from": np.array([-history]), "to": np.array([2**62]), "axis": np.array([2])}
        nodes = [
            make("Transpose", ["x"], ["first"], perm=[0, 2, 1]),
            make("Concat", ["states", "first"], ["window"], axis=2),
            make("Slice", ["window", "from", "to", "axis"], ["final"]),
            make("Conv", ["window", "weight", "bias"], ["z"], group=len(weight)),
            *(
                [make("Sigmoid", ["z"], ["gate"]), make("Mul", ["z", "gate"], ["a"])]
                if silu
                else []
            ),
            make("Transpose", ["a" if silu else "z"], ["y"], perm=[0, 2, 1]),
        ]
        states = np.ascontiguousarray(states.swapaxes(1, 2))
    else:
        own = {"domain": "com.microsoft", "activation": "silu" if silu else "none"}
        inputs = ["x", "weight", "bias", "states"]
        nodes = [make("CausalConvWithState", inputs, ["y", "final"], channels_last=1, **own)]
    feeds, describe = {"x": x, "states": states}, onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        nodes,
        "conv",
        [describe(name, onnx.TensorProto.FLOAT, array.shape) for name, array in feeds.items()],
        [describe(name, onnx.TensorProto.FLOAT, None) for name in ("y", "final")],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    versions = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)[0]


def runtimes(layer: Layer) -> dict[str, Call]:
    """XNNPACK and ONNX Runtime, for float32. Each is set up by its first call."""
    (x, *state, weight, bias), silu = layer.inputs, bool(layer.activation)
    if not x.is_cpu or x.dtype != torch.float32 or weight.shape[1] == 1:
        return {}
    states = state[0][..., 1:] if state else x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    tensors = x.mT, states.mT, weight, weight[:, 0] * 0 if bias is None else bias
    arrays = [tensor.contiguous().clone().numpy() for tensor in tensors]
    makers: dict[str, Callable[..., _Convolve]] = {
        "xnnpack": _xnnpack,
        "onnxruntime/CausalConvWithState": partial(_onnxruntime, generic=False),
        "onnxruntime/Conv": partial(_onnxruntime, generic=True),
    }
    return {
        name: partial(
            lambda made: torch.from_numpy(made()()).mT, cache(partial(make, *arrays, silu))
        )
        for name, make in makers.items()
        if is_installed(name.partition("/")[0], False)
    }
