"""Every public call, under each of PyTorch's mechanisms, on awkward arguments.

The outcome, which is the results and what became of the arguments or else an error, must be that of
the eager call. To find more faults, add a row to one of the four tables.
"""

import io
import math

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convsmith
from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.compat import npu, sglang, vllm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")

SHAPES = {
    "x": (2, 8, 5),
    "weight": (8, 4),
    "bias": (8,),
    "state": (2, 8, 3),
    "gate": (2, 8, 5),
    "mask": (2, 5),
}
gated = convsmith.fuse("silu(conv(x * g) * s[d]) * m[t]")
parted = convsmith.fuse("q, v = split(conv(x, w[t, h, -k]) * m[t], 4, 4); l2norm(q, 2), v")
centred = convsmith.fuse("conv(x * g, ahead=2)")
bare = convsmith.fuse("conv(x) / 1000")
layer = torch.nn.Conv1d(8, 8, 4, padding=3, groups=8)
convsmith.patch(layer)


def with_states(x, weight, bias, state, gate, mask):
    return causal_conv1d_fn(x, weight, bias, None, state, True, activation="silu", residual=gate)


def into_states(x, weight, bias, state, gate, mask):
    return causal_conv1d_fn(x, weight, final_states_out=state, residual=gate)


def formula(x, weight, bias, state, gate, mask):
    return gated(x, weight, initial_states=state, g=gate, s=bias, m=mask.detach())


def formula_into_states(x, weight, bias, state, gate, mask):
    return gated(x, weight, final_states_out=state, g=gate, s=bias, m=mask.detach())


def formula_with_no_operands(x, weight, bias, state, gate, mask):
    return bare(x, weight)


def formula_of_parts(x, weight, bias, state, gate, mask):
    taps = gate.transpose(1, 2).unflatten(2, (2, 4))
    return parted(x, weight, bias, initial_states=state, w=taps, m=mask)


def formula_with_lookahead(x, weight, bias, state, gate, mask):
    return centred(x, weight, bias, g=gate)


def dense(x, weight, bias, state, gate, mask):
    return convsmith.conv(x, weight[:, None], bias, padding=3, groups=8)


def dense_gradients(x, weight, bias, state, gate, mask):
    options = {"padding": "causal", "groups": 8}
    return (
        convsmith.conv_backward_data(x, weight[:, None], (2, 8, 5), **options),
        convsmith.conv_backward_weight(x, gate, (8, 1, 4), **options),
    )


def patched(x, weight, bias, state, gate, mask):
    return layer._conv_forward(x, weight[:, None], bias)


def step(x, weight, bias, state, gate, mask):
    return causal_conv1d_update(x, state, weight, bias, "silu")


def step_by_slots(x, weight, bias, state, gate, mask):
    slots = torch.arange(1, -1, -1, device=x.device)
    return causal_conv1d_update(x[..., 0], state, weight, conv_state_indices=slots)


def formula_step(x, weight, bias, state, gate, mask):
    return gated.update(x, state, weight, g=gate, s=bias, m=mask)


def step_of_parts(x, weight, bias, state, gate, mask):
    return parted.update(x, state, weight, w=gate.transpose(1, 2).unflatten(2, (2, 4)), m=mask)


def formula_serving(x, weight, bias, state, gate, mask):
    return gated.serving(x, state, weight, g=gate, s=bias, m=mask)


def vllm_step(x, weight, bias, state, gate, mask):
    return vllm.causal_conv1d_update(x, state, weight, bias, "silu", out=gate)


def sglang_step(x, weight, bias, state, gate, mask):
    return sglang.causal_conv1d_update(x, state, weight, bias, True)


def npu_step(x, weight, bias, state, gate, mask):
    return npu.npu_fused_causal_conv1d_v2(x.mT, weight.T, state.mT, residual_connection=1)


DIFFERENTIABLE = [
    with_states,
    formula,
    formula_with_no_operands,
    formula_of_parts,
    formula_with_lookahead,
    dense,
    dense_gradients,
    patched,
]
STEPS = [step, step_by_slots, formula_step, step_of_parts]
ADAPTERS = [formula_serving, vllm_step, sglang_step, npu_step]
CALLS = [*DIFFERENTIABLE, into_states, formula_into_states, *STEPS, *ADAPTERS]
NOT_IN_ONNX = [dense_gradients, *ADAPTERS]


def random(*shape):
    return torch.randn(shape)


def separate():
    return [random(*shape) for shape in SHAPES.values()]


# Each gives the tensors that a program holds, and how it takes a call's arguments from them.
def views_of_one_buffer():
    sizes = [math.prod(shape) for shape in SHAPES.values()]

    def take(buffer):
        starts = [3 + sum(sizes[:i]) for i in range(len(sizes))]
        places = zip(starts, sizes, SHAPES.values(), strict=True)
        return [buffer[start : start + size].view(shape) for start, size, shape in places]

    return [random(sum(sizes) + 3)], take


def with_state(held, pick):
    x, weight, bias, _, gate, mask = separate()
    return [x, weight, bias, held, gate, mask], lambda *t: [*t[:3], pick(t[3]), *t[4:]]


ARRANGEMENTS = {
    "separate": lambda: (separate(), lambda *tensors: tensors),
    "views of one buffer": views_of_one_buffer,
    "a slice of a stacked state": lambda: with_state(random(4, 2, 8, 3), lambda p: p[2]),
    "a transposed pool": lambda: with_state(random(2, 3, 8), lambda p: p.transpose(1, 2)),
}


def tensors_in(result):
    return [result] if torch.is_tensor(result) else [t for part in result for t in tensors_in(part)]


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *held):
        return self.function(*held)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def inside(make_context):
    def run(function, held):
        with make_context():
            return function(*held)

    return run


def copies(held):
    return [tensor.detach().clone() for tensor in held]


def inductor(function, held, fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, **options)(*held)


def exported(function, held):
    return torch.export.export(Program(function), tuple(copies(held)))


def saved_and_loaded(function, held):
    torch.export.save(exported(function, held), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()(*held)


def aot_inductor(function, held):
    package = torch._inductor.aoti_compile_and_package(exported(function, held))
    return torch._inductor.aoti_load_package(package)(*held)


def mapped(function, held):
    stacked = [torch.stack([torch.randn_like(tensor), tensor]) for tensor in held]
    results = torch.vmap(function)(*stacked)
    for tensor, after in zip(held, stacked, strict=True):
        tensor.copy_(after[1])
    return [result[1] for result in results]


def onnx(dynamo):
    def run(function, held):
        # A graph has no way to change its inputs, so it returns them too.
        def returning(*inputs):
            inputs = [tensor.clone() for tensor in inputs]
            return *function(*inputs), *inputs

        file, names = io.BytesIO(), [f"input{i}" for i in range(len(held))]
        options = {"dynamo": dynamo, "input_names": names, "verbose": False}
        example = tuple(map(torch.zeros_like, held))
        program = torch.onnx.export(
            Program(returning).eval(), example, None if dynamo else file, **options
        )
        model = program.model_proto.SerializeToString() if dynamo else file.getvalue()
        session = onnxruntime.InferenceSession(model)
        feed = {i.name: held[names.index(i.name)].numpy() for i in session.get_inputs()}
        results = [torch.from_numpy(result) for result in session.run(None, feed)]
        for tensor, after in zip(held, results[-len(held) :], strict=True):
            tensor.copy_(after)
        return results[: -len(held)]

    return run


def in_inference_mode(function, held):
    with torch.inference_mode():
        results = function(*(own := copies(held)))
    for tensor, after in zip(held, own, strict=True):
        tensor.copy_(after)
    return results


# Each runs a function on the tensors that it holds.
MECHANISMS = {
    "inductor": inductor,
    "inductor with dynamic shapes": lambda function, held: inductor(function, held, dynamic=True),
    "AOTInductor": aot_inductor,
    "export": saved_and_loaded,
    "make_fx": lambda f, held: make_fx(f, tracing_mode="symbolic")(*copies(held))(*held),
    "jit.trace": lambda f, held: torch.jit.trace(f, copies(held), check_trace=False)(*held),
    "ONNX": onnx(dynamo=True),
    "ONNX by TorchScript": onnx(dynamo=False),
    "vmap": mapped,
    "functionalize": lambda function, held: torch.func.functionalize(function)(*held),
    "checkpoint": lambda function, held: checkpoint(function, *held, use_reentrant=False),
    "autocast": inside(lambda: torch.autocast("cpu", torch.bfloat16)),
    "a dispatch mode": inside(Passing),
    "a FLOP counter": inside(lambda: FlopCounterMode(display=False)),
    "the profiler": inside(torch.profiler.profile),
    "inference mode": in_inference_mode,
}
# Each of these takes from seconds to a minute, so all calls share one program.
SLOW = ("inductor", "inductor with dynamic shapes", "AOTInductor", "ONNX")


def eagerly(function, held):
    return function(*held)


def outcome(mechanism, function, held):
    return [*mechanism(function, held), *held]


def all_of(calls, take):
    def function(*held):
        # Some results are arguments, which later calls go on to change.
        return tuple(t.clone() for call in calls for t in tensors_in(call(*take(*held))))

    return function


# One arrangement is enough for the slowest.
PAIRS = [
    (name, arrangement)
    for name in MECHANISMS
    for arrangement in ARRANGEMENTS
    if name not in SLOW[1:3] or "stacked" in arrangement
]


@pytest.mark.parametrize(("name", "arrangement"), PAIRS)
@pytest.mark.exhaustive
def test_the_results_are_the_eager_ones(name, arrangement):
    held, take = ARRANGEMENTS[arrangement]()
    calls = [call for call in CALLS if "ONNX" not in name or call not in NOT_IN_ONNX]
    # PyTorch's convolution, whose place a patched layer takes, follows autocast.
    calls = [call for call in calls if (name, call) != ("autocast", patched)]
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if "ONNX" in name else {"rtol": 0, "atol": 0}
    for group in [calls] if name in SLOW else [[call] for call in calls]:
        function = all_of(group, take)
        want = outcome(eagerly, function, copies(held))
        loses_writes = name == "ONNX by TorchScript" and arrangement != "separate"
        if loses_writes and group[0] not in DIFFERENTIABLE:
            with pytest.raises(convsmith.Error, match="is a view, whose new value"):
                MECHANISMS[name](function, copies(held))
            continue
        got = outcome(MECHANISMS[name], function, copies(held))
        torch.testing.assert_close(got, want, **tolerance, msg=lambda text, g=group: f"{g}: {text}")


def replacing(**changes):
    def spoil(*tensors):
        named = dict(zip(SHAPES, tensors, strict=True))
        return (named | {name: change(**named) for name, change in changes.items()}).values()

    return spoil


# How the arguments are spoilt, and the calls that must notice.
FAULTS = {
    "a weight on meta": (
        replacing(weight=lambda weight, **_: weight.to("meta")),
        [with_states, formula, dense, step, sglang_step],
    ),
    "a mask with no batch": (replacing(mask=lambda mask, **_: mask[0]), [formula, formula_step]),
    "x as (B, L, D)": (
        replacing(x=lambda x, **_: x.transpose(1, 2)),
        [formula_with_no_operands, step],
    ),
    "a state inside x": (
        replacing(state=lambda x, **_: x[..., 1:4]),
        [into_states, step, npu_step],
    ),
    "a state inside an operand": (
        replacing(state=lambda gate, **_: gate[..., :3]),
        [formula_into_states, formula_step, vllm_step],
    ),
    "an expanded state": (
        replacing(state=lambda state, **_: state[:1].expand(2, 8, 3)),
        [into_states, step],
    ),
    "a gate of another dtype": (replacing(gate=lambda gate, **_: gate.half()), [formula]),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", [n for n in MECHANISMS if n not in SLOW[1:3]])
@pytest.mark.exhaustive
def test_the_errors_are_the_eager_ones(name, fault):
    spoil, calls = FAULTS[fault]
    for call in (call for call in calls if "ONNX" not in name or call not in NOT_IN_ONNX):
        function, held = all_of([call], spoil), separate()
        before = copies(held)
        with pytest.raises(convsmith.Error) as eager:
            function(*held)
        with pytest.raises(Exception) as caught:
            MECHANISMS[name](function, held, **{"fullgraph": False} if name == "inductor" else {})
        if name == "ONNX":
            # The exporter wraps whatever it meets.
            assert str(eager.value) in str(caught.value), call
        else:
            assert (caught.type, str(caught.value)) == (eager.type, str(eager.value)), call
        torch.testing.assert_close(held, before, rtol=0, atol=0)


@pytest.mark.parametrize("call", CALLS)
def test_meta_tensors_get_the_real_shapes_and_strides(call):
    def described(device):
        results = tensors_in(call(*(tensor.to(device) for tensor in separate())))
        return [(t.shape, t.stride(), t.dtype) for t in results]

    assert described("meta") == described("cpu")


@pytest.mark.parametrize("call", CALLS)
def test_vmap_over_nothing(call):
    want = tensors_in(call(*separate()))
    got = tensors_in(torch.vmap(call)(*(torch.empty(0, *shape) for shape in SHAPES.values())))
    assert [t.shape for t in got] == [(0, *t.shape) for t in want]


def zero_tensor(like):
    return torch._efficientzerotensor(like.shape)


@pytest.mark.parametrize("lazy", [torch._neg_view, zero_tensor])
@pytest.mark.parametrize("call", [*DIFFERENTIABLE, *STEPS, sglang_step])
def test_autograds_lazy_tensors_as_inputs(call, lazy):
    x, *others = separate()
    want = call(lazy(x).clone(), *copies(others))
    torch.testing.assert_close(call(lazy(x), *others), want, rtol=0, atol=0)


def gradients_by_autograd(function, held):
    leaves = [tensor.requires_grad_() for tensor in held]
    return torch.autograd.grad(function(*leaves), leaves, materialize_grads=True)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True)


# Each gives the gradients of a loss.
GRADIENTS = {
    "inductor": lambda loss, held: gradients_by_autograd(compiled(loss), held),
    "export": lambda loss, held: gradients_by_autograd(exported(loss, held).module(), held),
    "torch.func": lambda loss, held: torch.func.grad(loss, tuple(range(len(held))))(*held),
    "vmap": lambda loss, held: gradients_by_autograd(
        lambda *t: torch.vmap(loss)(*(u[None] for u in t))[0], held
    ),
    "checkpoint": lambda loss, held: gradients_by_autograd(
        lambda *t: checkpoint(loss, *t, use_reentrant=False), held
    ),
    "a dispatch mode": lambda loss, held: inside(Passing)(gradients_by_autograd, [loss, held]),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.exhaustive
def test_the_gradients_are_the_eager_ones(name):
    held = separate()
    for group in [DIFFERENTIABLE] if name in SLOW else [[call] for call in DIFFERENTIABLE]:
        function = all_of(group, lambda *tensors: tensors)

        def loss(*tensors, function=function):
            return sum(result.square().sum() for result in function(*tensors))

        want = gradients_by_autograd(loss, copies(held))
        # Inductor adds up the gradients from several calls in an order of its own.
        tolerance = {"rtol": 1e-5, "atol": 1e-3} if name in SLOW else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(GRADIENTS[name](loss, copies(held)), want, **tolerance)


def penalty(loss, call, *held):
    """The gradient of a loss's gradient."""
    y = tensors_in(call(*held))[0]
    (dx,) = torch.autograd.grad(loss(y), held[0], create_graph=True)
    return (dx * held[0]).sum()


@pytest.mark.parametrize("call", DIFFERENTIABLE)
@pytest.mark.parametrize("wrap", [eagerly, MECHANISMS["checkpoint"]], ids=["eager", "checkpoint"])
def test_gradient_penalties_whose_gradients_autograd_keeps_lazy(call, wrap):
    def found(loss):
        return gradients_by_autograd(
            lambda *t: wrap(lambda *u: penalty(loss, call, *u), t), copies(held)
        )

    held = separate()
    # The derivative of sgn is a zero tensor, and that of imag(conj) a negated one.
    want = found(lambda y: (y * y.detach().sign()).sum())
    torch.testing.assert_close(found(lambda y: y.abs().sum()), want)
    torch.testing.assert_close(found(lambda y: torch._neg_view(y).abs().sum()), want)


def test_a_tangent_is_rounded_once():
    x, weight = torch.full((1, 2, 3), 60000.0).half(), torch.ones(2, 2).half()
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(bare(forward_ad.make_dual(x, x), weight))
    for y in (*torch.func.jvp(lambda v: bare(v, weight), (x,), (x,)), *dual):
        assert y[0, 0].tolist() == [60, 120, 120]
    silu = torch.func.jvp(lambda v: causal_conv1d_fn(v, weight, activation="silu"), (-x,), (x,))
    assert silu[1].tolist() == [[[0] * 3] * 2]


@pytest.mark.parametrize(
    "pick", [lambda p, i: p[i], lambda p, i: p[i].detach()], ids=["view", "detached"]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_inductor_steps_two_layers_of_a_stacked_state(pick, mode):
    def two_layers(x, stacked, weight):
        y = causal_conv1d_update(x, pick(stacked, 1), weight)
        return [causal_conv1d_update(y, pick(stacked, 2), weight)]

    with mode():
        held = [random(2, 16), random(4, 2, 16, 3), random(16, 4)]
        want = outcome(eagerly, two_layers, copies(held))
        torch.testing.assert_close(outcome(inductor, two_layers, held), want, rtol=0, atol=0)


def test_inductor_leaves_a_pool_where_it_is():
    from torch._inductor.utils import run_and_get_code

    def by_slots(x, pool, weight, slots):
        return causal_conv1d_update(x, pool.mT, weight, conv_state_indices=slots)

    held = random(2, 16), random(1000, 3, 16), random(16, 4), torch.tensor([7, 900])
    _, (code,) = run_and_get_code(compiled(by_slots), *held)
    assert "convsmith.run_update_in_place" in code
    assert code.count("empty_strided_cpu(") == 1 and "cpp_fused" not in code


def test_a_compiled_step_is_one_operator_with_few_guards():
    from torch._inductor.utils import run_and_get_code

    def decode(x, state, weight):
        return causal_conv1d_update(x, state, weight, None, "silu")

    torch.compiler.reset()
    function, weight = torch.compile(decode, fullgraph=True, dynamic=True), random(16, 4)
    _, (code,) = run_and_get_code(function, random(2, 16, 7), random(2, 16, 3), weight)
    assert code.partition("def call(")[2].count("torch.ops.convsmith") == 1
    assert "cpp_fused" not in code
    with torch._dynamo.config.patch(error_on_recompile=True):
        x, state = random(5, 16, 9), random(5, 16, 3)
        want = decode(x, before := state.clone(), weight)
        assert torch.equal(function(x, state, weight), want) and torch.equal(state, before)
    assert len(torch._dynamo.explain(decode)(x, state, weight).out_guards) < 50


def test_inductor_keeps_the_copies_of_a_state():
    def two_steps(x, state, weight):
        causal_conv1d_update(x, state, weight)
        between = state.clone()
        causal_conv1d_update(2 * x, state, weight)
        return [between, state.clone()[1:]]

    held = [random(2, 16), random(2, 16, 3), random(16, 4)]
    want = two_steps(*copies(held))
    got = inductor(two_steps, held)
    held[1].zero_()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_vmap_refuses_one_state_for_many_steps():
    x, weight, _, state, *_ = separate()
    with pytest.raises(convsmith.Error, match="conv_state is not mapped by vmap, and x is"):
        torch.vmap(causal_conv1d_update, (0, None, None))(x[None], state, weight)


def test_the_profiler_and_the_flop_counter_see_the_calls():
    x, weight, bias, state, *_ = separate()
    with torch.profiler.profile() as profile:
        causal_conv1d_update(x, state, weight)
        causal_conv1d_fn(x, weight.requires_grad_()).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"convsmith::update", "convsmith::forward", "convsmith::backward"} <= names

    def flops(function, *arguments):
        with FlopCounterMode(display=False) as counter:
            function(*arguments)
        return counter.get_total_flops()

    stock = torch.nn.Conv1d(8, 8, 4, padding=3, groups=8)
    assert flops(layer, x) == flops(stock, x) == 2 * 2 * 8 * 8 * 4
    assert flops(causal_conv1d_fn, x, weight, bias) == flops(stock, x[..., :2])
