"""Whatever a public function is given, it gives the right result or a clear refusal."""

import inspect
import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import as_numpy

import convsmith
from convsmith.compat import npu, sglang, vllm
from convsmith.core.spec import Spec
from convsmith.runtime.dense import geometry_of
from convsmith.verify.accuracy import judge
from convsmith.verify.reference import expected

B, D, L, W = 2, 4, 5, 4
EXAMPLES = int(os.environ.get("ARBITRARY_EXAMPLES", 150))
VALUES = [None, True, False, 0, 1, -1, 2, 10**30, 1.0, float("nan"), "", "silu", "é", b"x", 1j]
VALUES += [[], [1, 2], (1, (2, 3)), {}, {"a": 1}, object, np.ones(2), np.int64(1)]
SHAPES = [
    (),
    (0,),
    (1,),
    (B,),
    (B + 1,),
    (D,),
    (B, L),
    (B, D),
    (D, W),
    (B, D, L),
    (B, D, W - 1),
    (1,) * 7,
]
DTYPES = [torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool, torch.complex64]
tensors = st.builds(
    lambda shape, dtype, scale: lambda: (torch.rand(shape) * scale).to(dtype),
    *map(st.sampled_from, (SHAPES, DTYPES, [2, -3, 1e6])),
)
odd = [lambda: torch.ones(B, D, L).to_sparse(), lambda: torch.ones(1).expand(B, D, L)]
junk = st.sampled_from(VALUES).map(lambda value: lambda: value) | tensors | st.sampled_from(odd)


def ints(*values):
    return torch.tensor(values)


def filters():
    return {"weight": torch.randn(D, W), "bias": torch.randn(D)}


def is_silu(a):
    return a.get("activation") in ("silu", "swish", True)


def whole(a, **spec):
    a = a | {"silu": is_silu(a), "out": a["x"], "operand0": a.get("gate")}
    if a.get("initial_states") is not None:
        a["initial_states"] = a["initial_states"][..., 1 - a["weight"].shape[1] :]
    return Spec.of("forward", width=a["weight"].shape[1], **spec), a


def step(a, **spec):
    a = a | {"silu": is_silu(a), "out": a["x"], "operand0": a.get("gate")}
    return Spec.of("update", width=a["weight"].shape[1], **spec), a


def dense(op, result):
    def meaning(a):
        options = {name: a[name] for name in ("stride", "padding", "dilation", "groups", "flip")}
        shape = a["weight_shape"] if "weight_shape" in a else a["weight"].shape
        blank = {"dx": a.get("input_shape"), "dweight": shape}.get(result)
        tensors = {name: a.get(name) for name in ("x", "weight", "bias", "dout")}
        return Spec.of(op, geometry=geometry_of(shape, options)), tensors | {result: blank}

    return meaning


def served(a, x, **more):
    null = a.get("null_block_id")
    # What is no tensor here is vLLM 0.35's metadata or validate_data.
    ignored = [f"block_idx_{end}_scheduled_token" for end in ("first", "last")]
    ignored = [name for name in ignored if not torch.is_tensor(a.get(name))]
    # SGLang reads these only beside a tree, or beside windows.
    if a.get("retrieve_next_token") is None:
        ignored += ["retrieve_next_sibling", "retrieve_parent_token"]
    if a.get("intermediate_conv_window") is None:
        ignored += ["intermediate_state_indices"]
    a = {name: value for name, value in a.items() if name not in ignored}
    names = {"conv_states": "conv_state", "cache_indices": "conv_state_indices"}
    a = {name: a.get(other) for name, other in names.items()} | a
    tables = [a[n] for n in ("cache_indices", "has_initial_state") if a.get(n) is not None]
    if tables and a.get("query_start_loc") is not None:
        # An engine's offsets may go on past its tables.
        a["query_start_loc"] = a["query_start_loc"][: min(map(len, tables)) + 1]
    a |= {"x": x, "out": x, "silu": is_silu(a), "null_block_id": -1 if null is None else null}
    return Spec.of("serving"), {"pad_slot_id": -1, "keep_skipped": False} | a | more


def prefill():
    offsets = {"query_start_loc": ints(0, 2, L), "cache_indices": ints(1, 2), "activation": "silu"}
    return {
        "x": torch.randn(L, D).T,
        "conv_states": torch.randn(3, D, W - 1),
        **filters(),
        **offsets,
    }


def decode():
    return {"x": torch.randn(B, D), "conv_state": torch.randn(B, D, W), **filters()}


def layer():
    return {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "flip": False}


GATE = "conv(x) * gate"
# Each function, sound arguments for it, and what a call means to the reference.
CALLS = {
    "fn": (convsmith.causal_conv1d_fn, lambda: {"x": torch.randn(B, D, L), **filters()}, whole),
    "update": (convsmith.causal_conv1d_update, decode, step),
    "fused": (
        convsmith.fuse(GATE),
        lambda: {"x": torch.randn(B, D, L), "gate": torch.randn(B, D, L), **filters()},
        lambda a: whole(a, fuse=GATE),
    ),
    "fused update": (
        convsmith.fuse(GATE).update,
        lambda: decode() | {"gate": torch.randn(B, D)},
        lambda a: step(a, fuse=GATE),
    ),
    "conv": (
        convsmith.conv,
        lambda: {"x": torch.randn(B, D, L), "weight": torch.randn(D, D, 2), **layer()},
        dense("conv", "out"),
    ),
    "data": (
        convsmith.conv_backward_data,
        lambda: {
            "dout": torch.randn(B, D, L - 1),
            "weight": torch.randn(D, D, 2),
            "input_shape": (B, D, L),
            **layer(),
        },
        dense("conv-backward-data", "dx"),
    ),
    "weight": (
        convsmith.conv_backward_weight,
        lambda: {
            "x": torch.randn(B, D, L),
            "dout": torch.randn(B, D, L - 1),
            "weight_shape": (D, D, 2),
            **layer(),
        },
        dense("conv-backward-weight", "dweight"),
    ),
    "vllm": (
        vllm.causal_conv1d_fn,
        lambda: prefill() | {"null_block_id": 0},
        lambda a: served(a, a["x"][None], start_empty=True),
    ),
    "vllm update": (
        vllm.causal_conv1d_update,
        lambda: decode() | {"null_block_id": 0},
        lambda a: served(
            a, a["x"], keep_skipped=True, out=a["x"] if a.get("out") is None else a["out"]
        ),
    ),
    "sglang": (
        sglang.causal_conv1d_fn,
        lambda: prefill() | {"seq_lens_cpu": [2, 3]},
        lambda a: served(a, a["x"][None], start_empty=True),
    ),
    "sglang update": (
        sglang.causal_conv1d_update,
        decode,
        lambda a: served(a, a["x"], num_accepted_tokens=a.get("num_accept_tokens")),
    ),
    "npu": (
        npu.npu_fused_causal_conv1d,
        lambda: {
            "x": torch.randn(B, L, D),
            "weight": torch.randn(W, D),
            "conv_states": torch.randn(B, W, D),
        },
        lambda a: served(
            a,
            a["x"].mT,
            weight=a["weight"].T,
            conv_states=a["conv_states"].mT,
            query_start_loc=None,
            right_aligned=True,
            residual=a["x"].mT if a.get("residual_connection") else None,
        ),
    ),
}


def names_of(function, sound):
    parameters = inspect.signature(function).parameters.values()
    return sorted({*sound, *(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)})


def for_reference(value):
    if getattr(value, "layout", None) is not torch.strided:
        return value
    return as_numpy(value if value.is_floating_point() else value.long())


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_functions(name, monkeypatch, data):
    function, sound, meaning = CALLS[name]
    torch.manual_seed(0)
    monkeypatch.delenv("CONVSMITH_JIT", raising=False)
    function(**sound())
    # A sound call of another kernel is then refused too, which saves compiling it.
    monkeypatch.setenv("CONVSMITH_JIT", "0")
    changed = st.dictionaries(
        st.sampled_from(names_of(function, sound())), junk, min_size=1, max_size=2
    )
    arguments = sound() | {key: make() for key, make in data.draw(changed).items()}
    dense = {k: v for k, v in arguments.items() if getattr(v, "layout", None) is torch.strided}
    before = arguments | {key: value.clone() for key, value in dense.items()}
    try:
        result = function(**arguments)
    except convsmith.Error:
        assert all(torch.equal(value, before[key]) for key, value in dense.items())
        return
    got = result[0] if isinstance(result, tuple) else result
    if name == "npu":
        got = got.mT
    elif name == "sglang" and got.dim() == 3:
        got = got.mT.flatten(0, 1)
    elif name == "conv" and got.dim() == 2:
        got, before = got[None], before | {"x": before["x"][None]}
    spec, meant = meaning(before)
    output = {"conv-backward-data": "dx", "conv-backward-weight": "dweight"}.get(spec.op, "out")
    meant[output] = got if spec.geometry else meant[output]
    slots = meant.get("cache_indices", meant.get("conv_state_indices"))
    if slots is None or len(slots.unique()) == len(slots):
        wanted = expected(spec, {key: for_reference(value) for key, value in meant.items()})[output]
        assert judge(output, as_numpy(got).reshape(wanted.want.shape), wanted).error_to_bound <= 1


@pytest.mark.parametrize(
    ("function", "sound", "kind"),
    [
        (convsmith.nn.CausalConv1d, {"channels": D, "width": W}, torch.nn.Module),
        (convsmith.fuse, {}, type(convsmith.fuse(GATE))),
        (convsmith.load, {}, convsmith.Kernels),
        (convsmith.patch, {}, ()),
        (convsmith.unpatch, {}, ()),
        (convsmith.warmup, {}, ()),
    ],
)
@settings(max_examples=EXAMPLES // 2)
@given(st.data())
def test_functions_that_make_things(function, sound, kind, data):
    first, *others = inspect.signature(function).parameters
    key, value = data.draw(st.sampled_from([first, *others * bool(sound)])), data.draw(junk)()
    try:
        result = function(**sound | {key: value}) if sound else function(value)
    except convsmith.Error:
        return
    assert isinstance(result, kind)
