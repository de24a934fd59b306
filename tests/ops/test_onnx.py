"""ONNX Runtime on an exported model agrees with the kernels."""

import onnx
import onnxruntime
import pytest
import torch
from models import depthwise, make
from onnx.reference import ReferenceEvaluator
from problems import CONFORMER

import convsmith
from convsmith import causal_conv1d_fn, causal_conv1d_update

ints = torch.tensor


def assert_exports(model, *examples, **options):
    """It is traced on the first example, and run on each."""
    program = torch.onnx.export(model.eval(), examples[0], dynamo=True, verbose=False, **options)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for inputs in examples:
        feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), inputs, strict=True)}
        with torch.no_grad():
            want = model(*inputs)
        got = [torch.from_numpy(result) for result in session.run(None, feed)]
        torch.testing.assert_close(got, [*want], rtol=1e-4, atol=1e-5)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.filters = (
            torch.nn.Parameter(torch.randn(shape)) for shape in [(16, 4), (16,), (4, 16, 3)]
        )
        self.plain, self.block = depthwise(padding=1), convsmith.fuse(CONFORMER)
        convsmith.patch(self.plain)

    def forward(self, x, states, ids, offsets, lengths, slots):
        w, b, results = self.weight, self.bias, [self.plain(x)]
        for rows, sequences in (
            (x, {}),
            (x, {"seq_idx": ids}),
            (x, {"lengths": lengths}),
            (x[:1], {"cu_seqlens": offsets}),
        ):
            options = {"residual": 2 * rows, "activation": "silu", "return_final_states": True}
            results += causal_conv1d_fn(rows, w, b, initial_states=states, **options, **sequences)
        results.append(causal_conv1d_fn(x, w[:, :3], dilation=2))
        for tokens, options in (
            (x[..., 0], {"residual": x[..., 1]}),
            (x[..., :2], {"cache_seqlens": lengths, "conv_state_indices": slots}),
        ):
            state = states.clone()
            results += causal_conv1d_update(tokens, state, w, b, "silu", **options), state
        state, operands = states.clone(), {"scale": b, "shift": -b}
        results.append(self.block(x, w, lengths=lengths, g=-x, mask=ids > 0, **operands))
        step = {"g": x[..., 1], "mask": ids[:, 0] > 0, "conv_state_indices": slots}
        results += self.block.update(x[..., 0], state, w, **step, **operands), state
        return *results, convsmith.conv(x, self.filters, padding=(2, 1), stride=2, flip=True)


def test_every_function_and_option_at_any_length():
    def example(ids, offsets, lengths, slots):
        x = torch.randn(2, 16, len(ids[0]))
        return x, torch.randn(2, 16, 4), ints(ids), ints(offsets), ints(lengths), ints(slots)

    free = torch.export.Dim.DYNAMIC
    assert_exports(
        Everything(),
        example([[0, 0, 1, 1, 1, 1, 2], [3, 3, 3, 3, -1, -1, -1]], [0, 2, 7], [7, 1], [1, 0]),
        example([[1] * 9, [0, 0, 0, 0, 0, 0, 0, 1, 1]], [0, 0, 6], [0, 6], [-1, 0]),
        dynamic_shapes=({2: free}, None, {1: free}, None, None, None),
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_patched_language_model():
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = make("Lfm2")

        def forward(self, tokens):
            return (self.model(tokens, use_cache=False).logits,)

    convsmith.patch(model := Logits())
    assert_exports(model, (torch.randint(64, (2, 7)),))


@pytest.mark.parametrize(("opset", "dilation", "count"), [(27, 1, 1), (27, 2, 0), (23, 1, 0)])
def test_onnxs_own_operator_where_the_opset_has_it(opset, dilation, count):
    class Layer(convsmith.nn.CausalConv1d):
        def forward(self, x, state):
            y, final = super().forward(x, initial_states=state, return_final_states=True)
            return y + super().forward(x, residual=x), final

    layer = Layer(8, 3, activation="silu", dilation=dilation).eval()
    inputs = torch.randn(2, 8, 9), torch.randn(2, 8, 2 * dilation)
    options = {"dynamo": True, "verbose": False, "opset_version": opset}
    model = torch.onnx.export(layer, inputs, **options).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node].count("CausalConvWithState") == count
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    got = ReferenceEvaluator(model).run(None, {"x": inputs[0].numpy(), "state": inputs[1].numpy()})
    torch.testing.assert_close([*map(torch.from_numpy, got)], [*layer(*inputs)])
