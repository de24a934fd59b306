"""What `convsmith bench` times."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.backends import CPU, CUDA, Backend
from ..core.engine_calls import CALLS
from ..core.formula import TOKENS
from ..core.parser import parse
from ..core.presets import PRESETS, Model
from ..core.selection import Selection
from ..core.spec import CAUSAL_OPS, DENSE_OPS, DTYPES, LAST, LAYOUTS, STEP_OPS, Geometry, Spec

OPTIONS = ("seq_idx", "cu_seqlens", "states", "residual")
_DTYPES = ("float32", "bfloat16", "float16")
# An x of this size moves some hundreds of MB, which hides a GPU's launch and outgrows its L2.
LARGE_ELEMENTS = 1 << 26
# The channels that share per-token taps.
HEAD_CHANNELS = 128
# What a dense layer's batch is multiplied by.
_BATCH_FACTORS = {CPU: 1, CUDA: 64}


@dataclass(frozen=True)
class Workload:
    """`size` is the length, or a dense input's spatial size. `variant` is one of `OPTIONS`, `long`
    (beside a tenth of the length), `short` (beside the library alone), `engine` (beside an
    adapter), or `ragged` or `decode` for serving."""

    spec: Spec
    model: Model
    batch: int
    size: tuple[int, ...]
    variant: str = ""
    # Whether to spend the time to compile PyTorch's forms.
    compiled: bool = False
    # One of the named calls, which then decides the tensors.
    call: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.model.channels, *self.size

    @property
    def x_shape(self) -> tuple[int, ...]:
        """Ragged requests lie in one row."""
        is_ragged = self.variant == "ragged"
        return (1, self.model.channels, self.batch * self.size[0]) if is_ragged else self.shape

    @property
    def streams(self) -> int:
        """How many of its inputs are shaped like x."""
        return 1 + sum(operand.axes == TOKENS for operand in self.spec.formula.operands)

    @property
    def name(self) -> str:
        layout = self.spec.layout if self.spec.op not in STEP_OPS else ""
        is_usual = _usual_formula(self.spec)
        parts = (
            self.model.name,
            "fused" if is_usual else self.spec.formula_label,
            self.spec.op,
            self.spec.dtype,
            *self.spec.unusual_fields,
            layout,
            "x".join(map(str, self.shape)),
            self.variant or self.call,
        )
        return " ".join(filter(None, parts))


# Each with its batch and its input's spatial size.
DENSE_LAYERS = {
    "3-to-9": (Geometry.of(3, 9, (5, 5)), 5, (50, 50)),
    "whisper-conv1": (Geometry.of(80, 384, 3, padding=1), 1, (3000,)),
    "whisper-conv2": (Geometry.of(384, 384, 3, stride=2, padding=1), 1, (3000,)),
    "dilated-causal": (Geometry.of(64, 64, 3, padding="causal", dilation=8), 1, (16000,)),
    "resnet-stem": (Geometry.of(3, 64, (7, 7), stride=2, padding=3), 1, (224, 224)),
    "resnet-3x3": (Geometry.of(64, 64, (3, 3), padding=1), 1, (56, 56)),
}


_SPLIT = "q, k, v = split(silu(conv(x)), 2048, 2048, 4096); "
_GATED_DELTANET = f"{_SPLIT}l2norm(q, 128), l2norm(k, 128), v"
_INKLING = "(conv(x, delta[t, h, -k]) + x) / 3"
FORMULAS = {
    "c * conv(b * x)": PRESETS["lfm2"],
    "silu(scale[d] * conv(x * sigmoid(g) * mask[t]) + shift[d])": Model(
        "conformer", 1024, width=9, silu=False
    ),
    _GATED_DELTANET: PRESETS["qwen3-next"],
    _INKLING: Model("inkling-2", 2048, silu=False, bias=False),
}
# The same kernels without their norms or taps.
_SIMPLER = {_GATED_DELTANET: f"{_SPLIT}q, k, v", _INKLING: "(conv(x) + x) / 3"}


def _usual_formula(spec: Spec) -> str:
    """Its formula as `FORMULAS` spells it, if it is one of those."""
    return next((text for text in FORMULAS if parse(text).text == spec.fuse), "")


def baseline(w: Workload, on_gpu: bool) -> Workload | None:
    """The simpler call that a workload's kernel is compared with, if it has one."""
    spec, simpler = w.spec, _SIMPLER.get(_usual_formula(w.spec))
    if simpler and spec.op not in STEP_OPS:
        return replace(w, spec=Spec.of(spec.op, spec.dtype, spec.width, spec.layout, fuse=simpler))
    if spec.fuse or w.call:
        return None
    if w.variant in OPTIONS:
        return replace(w, variant="")
    if w.variant == "long":
        return replace(w, size=(w.size[0] // 10,))
    if w.variant == "short":
        return None if spec.layout == LAST else replace(w, spec=replace(spec, layout=LAST))
    if w.variant == "ragged":
        return replace(w, spec=replace(spec, op="forward"))
    if spec.op == "forward" and DTYPES[spec.dtype].itemsize == 2 and w.model.silu and not on_gpu:
        return replace(w, spec=Spec.of("forward", "float32", spec.width, spec.layout))
    return None


def _causal(
    model: Model,
    ops: str,
    dtypes: Sequence[str],
    sizes: Sequence[tuple[int, int]],
    variant: str = "",
) -> Iterator[Workload]:
    for op, dtype, (batch, length) in itertools.product(ops.split(), dtypes, sizes):
        two = op in ("forward", "backward") and model.channel_first
        for layout in LAYOUTS if two else [LAST]:
            spec = Spec.of(op, dtype, model.width, layout)
            yield Workload(spec, model, batch, (length,), variant)


def _compiled(workloads: Iterator[Workload]) -> Iterator[Workload]:
    return (replace(workload, compiled=True) for workload in workloads)


def _quick(model: Model, dtypes: Sequence[str]) -> Iterator[Workload]:
    yield from _compiled(_causal(model, "forward", dtypes[:1], [(1, 2048)]))
    yield from _causal(model, "forward", dtypes[1:], [(1, 2048)])
    yield from _causal(model, "forward", dtypes[:1], [(1, 128)])
    yield from _causal(model, "backward", dtypes[:1], [(1, 2048)])
    yield from _causal(model, "update", dtypes, [(1, 1), (256, 1)])


def _serving(model: Model, dtypes: Sequence[str]) -> Iterator[Workload]:
    yield from _causal(model, "serving", dtypes, [(32, 128)], "ragged")
    yield from _causal(model, "serving", dtypes, [(256, 1)], "decode")


def _dense(dtype: str, backend: Backend) -> Iterator[Workload]:
    for name, op, layout in itertools.product(DENSE_LAYERS, DENSE_OPS, LAYOUTS):
        geometry, batch, size = DENSE_LAYERS[name]
        spec = Spec.of(op, dtype, layout=layout, geometry=geometry)
        model = Model(name, geometry.in_channels, silu=False, bias=False)
        yield Workload(spec, model, batch * _BATCH_FACTORS[backend], size)


def _fused(dtypes: Sequence[str], backend: Backend = CPU) -> Iterator[Workload]:
    for (formula, model), op, dtype in itertools.product(FORMULAS.items(), CAUSAL_OPS, dtypes):
        yield from for_spec(Spec.of(op, dtype, model.width, LAST, fuse=formula), model, backend)


def _special() -> Iterator[Workload]:
    mamba, single = PRESETS["mamba-130m"], _DTYPES[:1]
    for option in OPTIONS:
        yield from _causal(mamba, "forward", single, [(1, 2048)], option)
    yield from _causal(mamba, "forward", single, [(1, 20480)], "long")
    for width in (7, 128):
        wide = replace(mamba, name=f"width-{width}", width=width, row=None)
        yield from _causal(wide, "forward backward", single, [(1, 2048)])
    narrow = replace(mamba, name="2048-channels", channels=2048, row=None)
    yield from _causal(narrow, "forward", _DTYPES[:2], [(1, 16)], "short")
    yield from _causal(narrow, "update", _DTYPES[:2], [(1, 1)], "engine")
    yield from _serving(mamba, _DTYPES[:2])
    yield from _fused(_DTYPES[:2])
    geometry = Geometry.of(1024, 1024, 31, padding=15, groups=1024)
    for layout in LAYOUTS:
        spec = Spec.of("conv", layout=layout, geometry=geometry)
        yield Workload(spec, Model("depthwise-31", 1024, silu=False, bias=False), 1, (1500,))
    yield from _dense("float32", CPU)


def _goals() -> Iterator[Workload]:
    mamba, mamba2, lfm2, qwen = map(
        PRESETS.__getitem__, ("mamba-130m", "mamba2-2.7b", "lfm2", "qwen3.5")
    )
    yield from _compiled(_causal(mamba, "forward", _DTYPES[:2], [(1, 2048)]))
    yield from _causal(mamba, "forward", _DTYPES[2:], [(1, 2048)])
    yield from _compiled(_causal(mamba, "forward", _DTYPES[:1], [(1, 128), (1, 512)]))
    yield from _compiled(_causal(mamba, "backward", _DTYPES[:1], [(4, 2048)]))
    yield from _causal(mamba, "backward", _DTYPES[1:2], [(1, 2048)])
    yield from _compiled(_causal(mamba2, "forward", _DTYPES[:1], [(1, 2048)]))
    yield from _causal(qwen, "forward", _DTYPES[1:2], [(1, 2048)])
    yield from _compiled(_causal(lfm2, "forward", _DTYPES[:2], [(1, 2048)]))
    yield from _causal(lfm2, "forward", _DTYPES[2:], [(1, 2048)])
    yield from _causal(lfm2, "backward", _DTYPES[:1], [(4, 2048)])
    yield from _causal(mamba, "update", _DTYPES[:2], [(1, 1), (16, 1), (256, 1)])
    for model in (lfm2, qwen):
        yield from _causal(model, "update", _DTYPES, [(1, 1)])
    yield from _special()


def _headline() -> Iterator[Workload]:
    """Each model's layer as it calls it. The plain LFM2 one is the case where we gain least."""
    prompt, (single, half, _) = [(1, 2048)], _DTYPES
    yield from _compiled(_causal(PRESETS["mamba2-2.7b"], "forward backward", [single], prompt))
    yield from _compiled(_causal(PRESETS["qwen3.5"], "forward", [half], prompt))
    yield from _compiled(_causal(PRESETS["lfm2"], "forward", [single], prompt))
    yield from _compiled(_causal(PRESETS["qwen3.5"], "update", [single], [(1, 1), (32, 1)]))
    for workload in _fused([half]):
        if workload.spec.op == "forward" and workload.model.name != "conformer":
            yield workload


def _full(models: Sequence[Model]) -> Iterator[Workload]:
    for model in models:
        yield from _compiled(
            _causal(model, "forward", _DTYPES, [(1, 128), (1, 512), (1, 2048), (4, 2048)])
        )
        yield from _compiled(_causal(model, "backward", _DTYPES, [(4, 2048)]))
        yield from _causal(model, "update", _DTYPES, [(1, 1), (16, 1), (256, 1)])
        yield from _serving(model, _DTYPES)


def _swept(model: Model | None) -> Iterator[Workload]:
    """The sweep gives these their sizes."""
    model = replace(model or PRESETS["mamba-130m"], channel_first=True)
    yield from _causal(model, "forward backward update", _DTYPES[:2], [(1, 1)])
    yield from _causal(model, "serving", _DTYPES[:2], [(8, 1)], "ragged")


def named(spec: Spec, calls: Iterable[str] = CALLS) -> Iterator[Workload]:
    """Those of the named `calls` that this kernel serves."""
    for name in calls:
        call = CALLS[name]
        if spec.op in call.ops and not spec.fuse:
            model = Model(call.model, call.channels, spec.width)
            yield Workload(spec.tuned_as, model, call.batch, (call.length,), call=name)


def _large(workload: Workload) -> Iterator[Workload]:
    """At an aligned length and at an odd one, as most prompts have."""
    batch = -(-LARGE_ELEMENTS // (workload.model.channels * 2048))
    for length in (2048, 2047):
        yield replace(workload, batch=batch, size=(length,), compiled=True)


def _on_gpu(model: Model, dtypes: Sequence[str]) -> Iterator[Workload]:
    in_both_layouts = replace(model, channel_first=True)
    for workload in _causal(in_both_layouts, "forward backward", dtypes, [(1, 2048)]):
        yield from (workload, *_large(workload))
    yield from _causal(model, "update", dtypes, [(1, 1), (256, 1)])
    yield from _serving(model, dtypes)


def _gpu_suite(suite: str, model: Model | None) -> Iterator[Workload]:
    dtypes = _DTYPES if suite == "full" else ["bfloat16"]
    usual = [*PRESETS.values()] if suite == "full" else [PRESETS["mamba2-2.7b"]]
    for each in [model] if model else usual:
        yield from _on_gpu(each, dtypes)
    for op, dtype in itertools.product(("forward", "backward", "serving"), () if model else dtypes):
        yield from named(Spec.of(op, dtype, layout=LAST))
    for dtype in dtypes if suite != "quick" and not model else ():
        yield from _fused([dtype], CUDA)
        yield from _dense(dtype, CUDA)


def for_spec(spec: Spec, model: Model | None, backend: Backend = CPU) -> Iterator[Workload]:
    """The usual workloads of any one kernel."""
    if spec.geometry:
        usual = Model("dense", spec.geometry.in_channels, silu=False, bias=False)
        size = (4096,) if len(spec.geometry.kernel) == 1 else (56, 56)
        known = (w for w in _dense("float32", backend) if w.spec.geometry == spec.geometry)
        yield replace(next(known, Workload(spec, usual, _BATCH_FACTORS[backend], size)), spec=spec)
        return
    if (usual_formula := _usual_formula(spec)) and not model:
        model = replace(FORMULAS[usual_formula], width=spec.width)
    model = model or next((m for m in PRESETS.values() if m.width == spec.width), None)
    model = model or replace(PRESETS["mamba-130m"], name=f"width-{spec.width}", width=spec.width)
    formula = spec.formula
    multiple = math.lcm(formula.channel_multiple, HEAD_CHANNELS if formula.with_heads else 1)
    model = replace(model, channels=formula.channels or -(-model.channels // multiple) * multiple)
    sizes = {
        "update": [(1, 1, ""), (256, 1, "")],
        "serving": [(32, 128, "ragged"), (256, 1, "decode")],
    }
    for batch, length, variant in sizes.get(spec.op, [(1, 2048, "")]):
        compiled = bool(spec.fuse) and spec.op not in sizes and backend == CPU
        workload = Workload(spec.tuned_as, model, batch, (length,), variant, compiled)
        yield workload
        if backend == CUDA and spec.op not in sizes:
            yield from _large(workload)
    if backend == CUDA and spec.width == 4:
        yield from named(spec)


def workloads(
    suite: str, selection: Selection, specs: Sequence[Spec] | None, backend: Backend = CPU
) -> list[Workload]:
    """`specs` are the kernels to time, where the user named an artifact or a selection."""
    model = selection.model
    if suite == "sweep":
        return [workload for workload in _swept(model) if selection.admits(workload.spec)]
    if suite == "quick" and specs is not None:
        # A model's kernels for mixed dtypes differ from their twins only in a conversion.
        specs = [
            s for s in specs if not model or len(s.dtypes) == 1 or s.fuse or s.plain not in specs
        ]
        found = [workload for spec in specs for workload in for_spec(spec, model, backend)]
        if any(op in DENSE_OPS for op in selection.ops) and not selection.exact:
            dtypes = dict.fromkeys(spec.dtype for spec in specs)
            layers = (w for dtype in dtypes for w in _dense(dtype, backend))
            dense = [w for w in layers if selection.admits(w.spec)]
            found = [w for w in found if not w.spec.geometry] + (dense or found)
        return list(dict.fromkeys(found))
    if backend == CUDA:
        found = [*_gpu_suite(suite, model)]
    elif suite == "quick":
        lfm2 = _causal(PRESETS["lfm2"], "forward", _DTYPES[1:], [(1, 2048)])
        return [*_quick(PRESETS["mamba-130m"], _DTYPES[:2]), *lfm2]
    elif suite == "headline":
        found = [*_headline()]
    elif suite == "goals":
        found = [w for w in _goals() if model in (None, w.model)]
    else:
        found = [*_full([model])] if model else [*_full([*PRESETS.values()]), *_special()]
    return [workload for workload in found if selection.admits(workload.spec)]
