"""`convsmith.fuse`, from PyTorch and from the runtime. `compare` checks its kernels."""

import copy
import io
import pickle
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import CONFORMER, assert_every_derivative, leaves
from support import ROOT, cli, close, plain_conv, refused

import convsmith
from convsmith.nn import CausalConv1d

ones, ints = torch.ones, torch.tensor
GATED = "c * conv(b * x)"
gated, conformer = convsmith.fuse(GATED), convsmith.fuse(CONFORMER)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_slices_of_a_projection_take_one_kernel_each_way(kernels_run):
    inputs = projection, weight, bias, state = leaf(2, 9, 24), leaf(8, 3), leaf(8), leaf(2, 8, 2)
    b, c, x = projection.mT.chunk(3, 1)
    got = gated(x, weight, bias, initial_states=state, return_final_states=True, b=b, c=c)
    want = c * plain_conv(b * x, weight, bias, past=state).float(), (b * x)[..., -2:]
    douts = [torch.randn_like(result) for result in want]
    torch.testing.assert_close(
        *((*r, *torch.autograd.grad(r, inputs, douts, retain_graph=True)) for r in (got, want))
    )
    assert kernels_run == ["forward", "backward"]


def test_chunks_and_steps_equal_one_pass():
    x, g = torch.randn(2, 2, 9, 8).bfloat16().mT
    weight, mask = torch.randn(8, 4), torch.rand(2, 9) < 0.7
    fixed = {"scale": torch.randn(8), "shift": torch.randn(8)}

    def at(index):
        return {"x": x[..., index], "g": g[..., index], "mask": mask[:, index], **fixed}

    whole = conformer(weight=weight, **at(slice(9)))
    u = (x.float() * g.float().sigmoid() * mask[:, None]).bfloat16()
    close(whole, F.silu(fixed["scale"][:, None] * plain_conv(u, weight) + fixed["shift"][:, None]))
    first, state = conformer(weight=weight, return_final_states=True, **at(slice(5)))
    chunk = conformer.update(conv_state=state, weight=weight, **at(slice(5, 8)))
    step = conformer.update(conv_state=state, weight=weight, **at(8))
    close(torch.cat([first, chunk, step[..., None]], 2), whole)


@pytest.mark.parametrize("sequences", [{}, {"lengths": ints([3, 5])}], ids=["whole", "padded"])
def test_every_derivative(sequences):
    mask = ints([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1]]).bool()

    def function(x, weight, bias, state, g, scale, shift):
        if sequences:
            x = x + ints([[[0, 0, 0, torch.nan, torch.inf]], [[0] * 5]])
        operands = {"g": g, "scale": scale, "shift": shift, "mask": mask}
        return conformer(x, weight, bias, None, state, True, **operands, **sequences)

    inputs = leaves((2, 2, 5), (2, 4), (2,), (2, 2, 3), (2, 2, 5), (2,), (2,))
    assert_every_derivative(function, inputs)
    mapped = torch.vmap(function)(*(tensor[None] for tensor in inputs))
    torch.testing.assert_close([result[0] for result in mapped], [*function(*inputs)])


class Block(torch.nn.Module):
    def __init__(self, formula=GATED):
        super().__init__()
        self.conv = CausalConv1d(8, 3, fuse=formula)

    def forward(self, projection, state):
        b, c, x = projection.mT.chunk(3, 1)
        y, final = self.conv(x, b=b, c=c, return_final_states=True)
        return y, final, self.conv.step(x[..., 0], state, b=b[..., 0], c=c[..., 0])


def results(model, parameters, batch, length):
    torch.manual_seed(length)
    projection, state = leaf(batch, length, 24), torch.randn(batch, 8, 2)
    y, final, step = model(projection, state)
    loss = y.square().sum() + final.sum()
    return y, step, state, *torch.autograd.grad(loss, (projection, *parameters))


def test_one_dynamic_graph():
    torch.compiler.reset()
    model = Block()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for sizes, stance in (((4, 9), "default"), ((5, 21), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = results(compiled, model.parameters(), *sizes)
        torch.testing.assert_close(got, results(model, model.parameters(), *sizes))


def test_a_compiled_function_tells_formulas_apart_and_may_make_its_own():
    def apply(block, x):
        return block(x, ones(8, 3), b=x, c=x), convsmith.fuse(GATED)(x, ones(8, 3), b=x, c=x)

    compiled, x = torch.compile(apply, fullgraph=True, backend="eager"), torch.randn(2, 5, 8).mT
    for block in (gated, convsmith.fuse("c + conv(b * x)")):
        torch.testing.assert_close(compiled(block, x), apply(block, x))


def test_export_pickle_and_copy():
    model, file = Block(gated), io.BytesIO()
    shapes = {1: torch.export.Dim("length", min=2)}, None
    arguments = torch.randn(2, 6, 24), torch.zeros(2, 8, 2)
    torch.export.save(torch.export.export(model, arguments, dynamic_shapes=shapes), file)
    want = results(model, model.parameters(), 2, 11)
    file.seek(0)
    for same in (
        torch.export.load(file).module(),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        torch.testing.assert_close(results(same, same.parameters(), 2, 11), want)
    assert f"fuse={GATED!r}" in repr(model)


def test_opcheck():
    x, c, b = (torch.randn(2, 6, 8).mT.requires_grad_() for _ in range(3))
    options = {
        "initial_states": leaf(2, 8, 2),
        "lengths": ints([6, 2]),
        "return_final_states": True,
    }
    options |= {"operand0": c, "operand1": b, "formula": GATED}
    outcome = torch.library.opcheck(
        torch.ops.convsmith.run_forward, (x, leaf(8, 3), leaf(8)), options
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"g": None}, TypeError, "g is missing"),
        (
            {"h": ones(1)},
            TypeError,
            "h is given; expected the operands of .*: scale, g, mask, shift",
        ),
        ({"activation": "silu"}, TypeError, "activation is given.*The formula says it"),
        ({"g": 2.0}, TypeError, "g is float; expected a torch.Tensor"),
        ({"g": ones(2, 2, 5)}, TypeError, "g has dtype float32; expected float64"),
        ({"g": ones(2, 2, 4).double()}, ValueError, r"g has shape \(2, 2, 4\); expected size 5"),
        ({"scale": ones(2).long()}, TypeError, "scale has dtype int64"),
        ({"shift": ones(2).double().to_sparse()}, TypeError, "shift is sparse"),
    ],
)
def test_bad_operands(change, kind, message, grad):
    shapes = {"x": (2, 2, 5), "weight": (2, 4), "g": (2, 2, 5), "scale": (2,), "shift": (2,)}
    arguments = {n: ones(s, dtype=torch.float64, requires_grad=grad) for n, s in shapes.items()}
    arguments["mask"] = ones(2, 5, dtype=torch.bool)
    conformer(**arguments)
    refused(conformer, arguments | change, kind, message)


def test_a_layer_has_a_formula_or_an_activation():
    with pytest.raises(convsmith.Error, match="expected None beside fuse"):
        CausalConv1d(8, 3, activation="silu", fuse=GATED)


def test_operands_may_be_named_as_our_own_variables_are():
    block, x = convsmith.fuse("operand1 * conv(_key * x) + größe"), torch.randn(2, 5, 8).mT
    y = block(x, ones(8, 3), operand1=2 * x, _key=3 * x, größe=4 * x)
    close(y, 2 * x * plain_conv(3 * x * x, ones(8, 3)) + 4 * x)


def test_the_runtime(tmp_path):
    operations = [
        word for op in ("forward", "backward", "update", "serving") for word in ("--op", op)
    ]
    cli("build", "--fuse", GATED, "--width", 3, "--layout", "last", *operations, "--out", tmp_path)
    kernels, x, weight = convsmith.load(tmp_path), np.ones((1, 4, 2), "f").mT, np.ones((2, 3), "f")
    block, gates = kernels.fuse("c*conv( b*x )"), {"b": 2 * x, "c": 3 * x}
    state, pool = np.zeros((2, 1, 2, 2), "f")
    for y in (
        block.forward(x, weight, **gates),
        block.update(x, state, weight, **gates),
        block.serving(x, pool, weight, cache_indices=np.array([0]), **gates),
    ):
        assert y[0, 0].tolist() == [6, 12, 18, 18]
    assert (state == 2).all() and (pool == 2).all()
    dx, _, _, _, others = block.backward(x, weight, None, x, **gates)
    assert dx[0, 0].tolist() == [18, 18, 12, 6]
    assert {name: g[0, 0].tolist() for name, g in others.items()} == {
        "c": [2, 4, 6, 6],
        "b": [9, 9, 6, 3],
    }
    with pytest.raises(convsmith.Error, match="residual is given"):
        block.forward(x, weight, residual=x, **gates)
    for missing in (kernels, kernels.fuse("2 * conv(x)")):
        with pytest.raises(convsmith.Error, match="has no kernel"):
            missing.forward(x, weight)


def test_the_lfm2_example(kernels_run, capsys):
    runpy.run_path(str(ROOT / "examples/lfm2_fused.py"), run_name="__main__")
    assert capsys.readouterr().out.count("match the stock layer") == 2
    assert kernels_run == ["forward"] * 4 + ["update"] * 6 + ["forward"] * 2 + ["backward"] * 2


def test_extreme_values():
    x, weight = torch.tensor([[[88.5, 1.0]]]), torch.ones(1, 1)
    assert convsmith.fuse("exp(conv(x))")(x, weight)[0, 0, 0].item() == pytest.approx(
        2.7231e38, 1e-4
    )
    bounds = {"lo": torch.tensor([[[0.0, torch.nan]]]), "hi": torch.tensor([[[torch.nan, 2.0]]])}
    assert convsmith.fuse("clamp(conv(x), lo, hi)")(x, weight, **bounds).isnan().all()


def test_parts_that_combine_and_operands_by_head_and_row_have_every_derivative():
    fused = convsmith.fuse(
        "g, u = split(conv(x * a[t, h] + s[b, d]), 2, 2); where(u > 0, g, erf(g)) * u"
    )
    shapes = (2, 4, 3), (4, 2), (2, 3, 2), (2, 4)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(x, weight, a, s):
        return fused(x, weight, a=a, s=s)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
    x, weight, a, s = (tensor.detach() for tensor in inputs)
    step = fused.update(x[..., 0], x.new_zeros(2, 4, 1), weight, a=a[:, 0], s=s)
    assert torch.equal(step, function(x, weight, a, s)[..., 0])


def test_a_float32_residual_gives_a_float32_result():
    x, r = torch.ones(1, 8, 3).bfloat16(), torch.full((1, 8, 3), 1000.25, requires_grad=True)
    y = convsmith.fuse("r + conv(x)")(x, x.new_ones(8, 2), r=r)
    assert (y.dtype, y[0, 0].tolist()) == (torch.float32, [1001.25, 1002.25, 1002.25])
    assert torch.autograd.grad(y.sum(), r)[0].dtype == torch.float32


def test_per_token_taps_need_no_weight():
    x, taps = torch.ones(1, 8, 3), torch.full((1, 3, 2, 4), 2.0)
    assert convsmith.fuse("conv(x, taps[t, h, -k])")(x, None, taps=taps)[0, 0].tolist() == [2, 4, 6]


def test_a_layer_owns_its_formulas_parameters():
    layer = convsmith.nn.CausalConv1d(8, 2, fuse="g[d] * conv(x)", parameters={"g": 0.0})
    assert [*layer.state_dict()] == ["weight", "bias", "g"]
    y = layer(torch.randn(2, 8, 3))
    assert not y.any()
    assert torch.autograd.grad(y.sum(), layer.g)[0].all()
    with pytest.raises(convsmith.Error, match="parameters has 'h'"):
        convsmith.nn.CausalConv1d(8, 2, fuse="g[d] * conv(x)", parameters={"h": 0.0})
    with pytest.raises(convsmith.Error, match="g is 1e"):
        layer.fused(torch.ones(1, 8, 3), layer.weight[:, 0], g=1e300)


def test_an_unused_result_adds_nothing_to_the_gradients():
    x, weight = (
        torch.tensor([[[0.0, 1, -2]]], requires_grad=True),
        torch.ones(1, 1).requires_grad_(),
    )
    y, _ = convsmith.fuse("y = conv(x); y, sqrt(abs(y))")(x, weight)
    y.sum().backward()
    assert (x.grad.tolist(), weight.grad.item()) == ([[[1, 1, 1]]], -1)
