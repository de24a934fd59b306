"""Being a good PyTorch citizen."""

import sys

import pytest
import torch
from support import ROOT, channel_last, close, plain_conv, run
from torch.utils.checkpoint import checkpoint

import convsmith
from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.nn import CausalConv1d


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def operator_calls():
    x, weight, bias, state, ids = (
        leaf(2, 8, 6),
        leaf(8, 4),
        leaf(8),
        leaf(2, 8, 3),
        torch.tensor([[0, 0, 1, 1, 1, -1]] * 2),
    )
    last, packed = torch.randn(2, 6, 8).mT.requires_grad_(), torch.tensor([0, 2, 6])
    plain = [t.detach() for t in (x, weight, bias, state)]
    step = (plain[0], plain[3].clone(), *plain[1:3])
    ops, filters = torch.ops.convsmith, leaf(4, 8, 3)
    states = {"initial_states": state, "activation": "silu", "return_final_states": True}
    dense, dout = {"geometry": [1, 0, 1, 1, 2, 0]}, torch.randn(2, 4, 6)
    gradients = {"seq_idx": ids, "initial_states": plain[3], "dfinal_states": plain[3]}
    return [
        (ops.run_forward, (x, weight), {}),
        (ops.run_forward, (last, weight, bias, leaf(2, 8, 6), ids), states),
        (ops.run_forward, (leaf(1, 8, 6), weight, bias), states | {"cu_seqlens": packed}),
        (ops.run_backward, (*plain[:3], plain[0]), gradients),
        (ops.run_update_in_place, (*step, torch.zeros(2, 8, 6)), {"activation": "silu"}),
        (ops.run_update, step, {"final_state_out": torch.zeros(2, 8, 3)}),
        (ops.run_conv, (x, filters, leaf(4)), dense),
        (ops.run_conv_backward_data, (dout, filters.detach()), dense | {"shape": x.shape}),
        (ops.run_conv_backward_weight, (plain[0], dout), dense | {"shape": filters.shape}),
    ]


@pytest.mark.parametrize("number", range(9))
def test_opcheck(number):
    assert set(torch.library.opcheck(*operator_calls()[number]).values()) == {"SUCCESS"}


def test_one_dynamic_graph_over_forward_backward_and_update():
    def model(x, weight, bias, token, state):
        y, final = causal_conv1d_fn(x, weight, bias, return_final_states=True, activation="silu")
        return y.square().sum() + final.sum(), causal_conv1d_update(
            token, state, weight, bias, "silu"
        )

    compiled, weight, bias = torch.compile(model, fullgraph=True, dynamic=True), leaf(8, 4), leaf(8)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in ((2, 9), (5, 21)):
            x, token, states = (
                leaf(batch, 8, length),
                torch.randn(batch, 8),
                torch.randn(batch, 8, 3).repeat(2, 1, 1, 1),
            )
            results = []
            for function, state in zip((compiled, model), map(torch.clone, states), strict=True):
                loss, step = function(x, weight, bias, token, state)
                results.append((loss, step, state, *torch.autograd.grad(loss, (x, weight, bias))))
            torch.testing.assert_close(*results)
            assert torch.equal(results[0][2][..., -1], token)


def test_compiling_packed_sequences_and_dense_convolution():
    def model(x, weight, filters, offsets, final):
        y = causal_conv1d_fn(x, weight, final_states_out=final, cu_seqlens=offsets)
        return convsmith.conv(y, filters, padding="causal")

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments, finals = (
        (leaf(1, 8, 9), leaf(8, 4), leaf(4, 8, 3), torch.tensor([0, 4, 9])),
        [torch.zeros(2, 8, 3) for _ in range(2)],
    )
    outputs = [
        function(*arguments, final)
        for function, final in zip((compiled, model), finals, strict=True)
    ]
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.sum(), arguments[:3])] for y in outputs)
    )
    assert torch.equal(finals[0][1], arguments[0][0, :, -3:])


def test_export():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = CausalConv1d(8, 4, activation="silu")

        def forward(self, x, state):
            return self.conv(x) + self.conv.step(x, state)

    model, shapes = Model(), ({2: torch.export.Dim("length", min=2)}, None)
    program = torch.export.export(
        model, (torch.randn(2, 8, 6), torch.zeros(2, 8, 3)), dynamic_shapes=shapes
    )
    assert "convsmith.run_forward" in str(program.graph)
    x, state = torch.randn(2, 8, 11), torch.zeros(2, 8, 3)
    close(program.module()(x, state), 2 * model.conv(x))
    assert torch.equal(state, x[..., -3:])


def test_autocast_takes_float32_weights_with_16_bit_inputs():
    linear, layer = torch.nn.Linear(8, 8), CausalConv1d(8, 4, activation="silu")
    with torch.autocast("cpu", torch.bfloat16):
        x = linear(torch.randn(2, 6, 8)).mT
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    close(y, plain_conv(x, layer.weight[:, 0], layer.bias, True))


def test_inference_mode():
    layer = CausalConv1d(8, 4)
    with torch.inference_mode():
        x, state = torch.randn(2, 8, 3), layer.new_state(2)
        steps = [layer.step(token, state) for token in x.unbind(-1)]
        assert torch.equal(torch.stack(steps, -1), layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    layer, x = CausalConv1d(8, 4, activation="silu"), leaf(2, 8, 9)
    want = torch.autograd.grad(layer(x).sum(), (x, layer.weight))
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    assert all(map(torch.equal, (x.grad, layer.weight.grad), want))


def test_meta_tensors(kernels_run):
    layer, x = CausalConv1d(8, 4, device="meta"), channel_last(torch.empty(2, 8, 9, device="meta"))
    y, final = layer(x, return_final_states=True)
    y.sum().backward()
    assert (y.shape, y.stride(), final.shape, layer.weight.grad.shape) == (
        x.shape,
        x.stride(),
        (2, 8, 3),
        (8, 1, 4),
    )
    assert layer.step(x[..., 0], layer.new_state(2)).shape == (2, 8)
    assert kernels_run == []


def test_writes_bump_the_version():
    x, weight, state, other = (
        torch.randn(2, 8, 3),
        torch.randn(8, 4),
        torch.zeros(2, 8, 3),
        torch.zeros(2, 8, 3),
    )
    for calls in (1, 2):
        causal_conv1d_update(x, state, weight)
        assert state._version == calls
    causal_conv1d_update(x, state, weight, final_state_out=other)
    causal_conv1d_fn(x, weight, final_states_out=other)
    assert (state._version, other._version) == (2, 2)


def test_the_output_may_be_edited_in_place():
    x, weight = leaf(2, 8, 5), leaf(8, 4)
    causal_conv1d_fn(x, weight, activation="silu").mul_(2).sum().backward()
    close(x.grad, torch.autograd.grad(2 * plain_conv(x, weight, None, True).sum(), x)[0])


@pytest.mark.parametrize("bias", [False, True])
def test_the_module_loads_a_conv1d_checkpoint(bias):
    stock, layer = (
        torch.nn.Conv1d(8, 8, 3, padding=4, dilation=2, groups=8, bias=bias),
        CausalConv1d(8, 3, bias, dilation=2),
    )
    layer.load_state_dict(stock.state_dict())
    x, state = torch.randn(2, 8, 9), layer.new_state(2)
    close(layer(x), stock(x)[..., :9])
    close(torch.cat([layer.step(part, state) for part in x.split(4, -1)], -1), stock(x)[..., :9])


def test_the_distributed_example_from_an_empty_cache(tmp_path):
    printed = run(
        sys.executable, ROOT / "examples/distributed.py", env={"CONVSMITH_CACHE": str(tmp_path)}
    ).stdout
    assert printed.count("gradients match one process") == 2


def test_conv_takes_an_input_with_no_batch():
    x, weight = torch.randn(4, 9), torch.randn(6, 4, 3)
    torch.testing.assert_close(convsmith.conv(x, weight), torch.nn.functional.conv1d(x, weight))


def test_a_layer_names_a_keyword_that_is_its_own():
    with pytest.raises(convsmith.Error, match="activation is given"):
        convsmith.nn.CausalConv1d(4, 4)(torch.ones(1, 4, 3), activation="silu")
