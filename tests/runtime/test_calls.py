"""Every call takes one path: what it accepts does not depend on the calls before it."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch
from support import ROOT, channel_last, close, plain_conv, refused
from torch.utils._python_dispatch import TorchDispatchMode

import convsmith
from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.artifacts import places
from convsmith.compat import npu, vllm
from convsmith.runtime import calls, library, sources
from convsmith.runtime.kernels import kernels as any_kernels

ones, ints = torch.ones, torch.tensor


def good_calls():
    """Each function, with arguments that it takes."""
    step = {"x": ones(2, 8), "conv_state": ones(3, 8, 3), "weight": ones(8, 4), "bias": ones(8)}
    step["conv_state_indices"] = ints([1, 2])
    whole = {"x": ones(2, 8, 5), "weight": ones(8, 4), "residual": ones(2, 8, 5), "dilation": 1}
    rows = {"x": ones(2, 1, 8), "weight": ones(4, 8), "conv_states": ones(2, 3, 8), "block_size": 1}
    return {
        "fn": (causal_conv1d_fn, whole | {"final_states_out": ones(2, 8, 3)}),
        "update": (causal_conv1d_update, step | {"dilation": 1}),
        "runtime": (any_kernels.update, step | {"dilation": 1}),
        "vllm": (vllm.causal_conv1d_update, step | {"null_block_id": 0}),
        "npu": (npu.npu_fused_causal_conv1d, rows),
        "conv": (
            convsmith.conv,
            {"x": ones(2, 8, 6), "weight": ones(4, 8, 3), "padding": "causal", "stride": 1},
        ),
    }


def without_memory(tensor):
    """As FSDP leaves a parameter that is a view of a flat one, until it is gathered."""
    flat = tensor.new_zeros(64 + tensor.numel())
    view = flat[64:].view(tensor.shape)
    flat.untyped_storage().resize_(0)
    return view


SPOILT = {
    "no memory": without_memory,
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda tensor: torch.nested.nested_tensor([tensor]),
    "is list": torch.Tensor.tolist,
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", SPOILT)
@pytest.mark.parametrize("call", good_calls())
def test_a_warm_call_refuses_special_tensors(call, kind):
    function, arguments = good_calls()[call]
    function(**arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            with pytest.raises(convsmith.Error, match=f"{name} .*{kind}"):
                function(**arguments | {name: SPOILT[kind](value)})


@pytest.mark.parametrize("kind", [float, bool])
@pytest.mark.parametrize("call", good_calls())
def test_a_warm_call_refuses_numbers_that_only_equal_an_integer(call, kind):
    function, arguments = good_calls()[call]
    function(**arguments)
    (name,) = (name for name, value in arguments.items() if type(value) is int)
    spoilt = arguments | {name: kind(arguments[name])}
    refused(function, spoilt, TypeError, f"{name} is .*; expected an integer")
    function(**arguments | {name: np.int64(arguments[name])})


@pytest.mark.parametrize("grad", [False, True])
def test_an_output_may_not_be_the_residual(grad):
    both = torch.zeros(1, 2, 3)
    arguments = {"x": ones(1, 2, 3), "weight": ones(2, 4, requires_grad=grad)}
    arguments |= {"residual": both, "final_states_out": both}
    refused(causal_conv1d_fn, arguments, ValueError, "final_states_out overlaps residual")
    with pytest.raises(Exception, match="final_states_out overlaps residual"):
        torch.compile(causal_conv1d_fn, backend="eager")(**arguments)
    assert not both.any()


def test_calls_that_differ_in_one_fact_get_their_own_results():
    first = {
        "x": torch.randn(2, 8, 5),
        "weight": torch.randn(8, 4),
        "residual": torch.randn(2, 8, 5),
    }
    changes = [
        {},
        {"x": channel_last(first["x"])},
        {"residual": channel_last(first["residual"])},
        {"x": first["x"][:1], "residual": first["residual"][:1]},
        {"weight": first["weight"][:, :3], "dilation": 2},
        {"bias": torch.randn(8)},
        {"activation": "silu"},
    ]
    for change in changes * 2:
        a = {"bias": None, "activation": None, "dilation": 1} | first | change
        y = causal_conv1d_fn(**a)
        z = plain_conv(a["x"], a["weight"], a["bias"], a["activation"], dilation=a["dilation"])
        close(y, z + a["residual"])
        assert y.stride() == torch.empty_like(a["x"]).stride()


def test_calls_that_differ_in_their_number_of_sequences_get_their_own_states():
    x, weight = torch.randn(1, 8, 6), torch.randn(8, 4)
    for offsets in ([0, 6], [0, 3, 6], [0, 6]):
        _, final = causal_conv1d_fn(x, weight, return_final_states=True, cu_seqlens=ints(offsets))
        assert torch.equal(final, torch.cat([x[..., end - 3 : end] for end in offsets[1:]]))


def test_a_warm_call_still_gets_its_gradient():
    x, weight = ones(1, 2, 4), ones(2, 4)
    for _ in range(2):
        assert not causal_conv1d_fn(x, weight.requires_grad_(False)).requires_grad
        with torch.no_grad():
            assert not causal_conv1d_fn(x, weight.requires_grad_()).requires_grad
        assert causal_conv1d_fn(x, weight).requires_grad


def test_a_tensor_passed_twice_is_not_taken_for_two():
    x, weight = ones(1, 2, 4), ones(2, 4)
    for _ in range(2):
        assert causal_conv1d_fn(x, weight, residual=x)[0, 0].tolist() == [2, 3, 4, 5]
        assert causal_conv1d_fn(x, weight, residual=2 * x)[0, 0].tolist() == [3, 4, 5, 6]
        y = causal_conv1d_fn(torch._neg_view(x), weight, residual=x)
        assert y[0, 0].tolist() == [0, -1, -2, -3]


def test_a_warm_call_is_still_seen_by_a_dispatch_mode():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    seen = []
    for call in ("fn", "update", "vllm", "conv"):
        function, arguments = good_calls()[call]
        function(**arguments)
        with Recording():
            function(**arguments)
    ours = [name.removeprefix("convsmith::") for name in seen if "convsmith" in name]
    assert ours == ["run_forward", "run_update_in_place", "run_serving_in_place", "run_conv"]


def test_plans_are_bounded_and_keep_no_tensor(monkeypatch):
    monkeypatch.setattr(calls, "_MAX_PLANS", 5)
    launchers = []

    def recorded(launches, key, launcher):
        launchers.append(weakref.ref(launcher))
        dict.__setitem__(launches, key, launcher)

    monkeypatch.setattr(calls._Launches, "__setitem__", recorded, raising=False)
    for length in range(700, 720):
        x, residual = ones(1, 3, length), ones(1, length, 3).mT
        for _ in range(2):
            y = causal_conv1d_fn(x, ones(3, 4), residual=residual)
    tensors = [weakref.ref(tensor) for tensor in (x, residual, y)]
    del x, residual, y
    gc.collect()
    assert len(launchers) == 20
    assert sum(launcher() is not None for launcher in launchers) <= 5
    assert [tensor() for tensor in tensors] == [None] * 3


def test_a_named_artifact_is_hashed_and_opened_once_until_it_changes(own_artifact, monkeypatch):
    def counted(module, name):
        original, seen = getattr(module, name), []
        monkeypatch.setattr(module, name, lambda path: seen.append(path) or original(path))
        return seen

    hashed, opened = counted(places, "open_artifact"), counted(library.tvm_ffi, "load_module")
    monkeypatch.setenv("CONVSMITH_ARTIFACTS", str(own_artifact))
    kernels, x, weight = type(any_kernels)(sources.Environment()), ones(1, 2, 3), ones(2, 4)
    for runtime in (kernels, convsmith.load(own_artifact)):
        runtime.forward(x, weight), runtime.forward(x, weight, ones(2))
        runtime.update(x, x.clone(), weight)
    assert len(hashed) == 1
    assert sorted(opened) == sorted(own_artifact.glob("*-*.so"))
    next(own_artifact.glob("backward*.so")).unlink()
    with pytest.raises(convsmith.Error, match="is damaged"):
        kernels.backward(x, weight, None, x)


def test_private_pytorch_names_stand_in_one_place():
    private = re.compile(r"torch[\w.]*\._[A-Za-z]|from torch\S* import .*\b_\w|forward_ad\._")
    parts = ("runtime", "ops", "compat", "bench", "tuning", "dropin/causal_conv1d")
    paths = [*ROOT.glob("*.py"), *(path for part in parts for path in (ROOT / part).rglob("*.py"))]
    assert [path for path in paths if private.search(path.read_text())] == [
        ROOT / "ops/internals.py"
    ]
