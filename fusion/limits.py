"""What a grown region must not hold, if its formula is to give what the graph does."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

import torch
from torch.fx import Node

from ..core.errors import Error
from ..core.parser import parse
from ..core.spec import LAST
from ..core.terms import CONV, Term, in_order, make, rewriter
from ..ops.internals import is_fake, was_written
from .anchors import Anchor
from .axes import CASTS, is_view
from .nodes import Refusal, example, first_input, is_tensor, name_of, same, storage
from .operators import range_of, spelt
from .region import Region

# A node to leave outside, and why.
_Faults = Iterator[tuple[Node, Refusal]]
# Calls that give no tensor, and change no mode.
_HARMLESS = re.compile("assert|_check|_log_api_usage")
# The most channels that a block sums over, in a backward pass too.
_GPU_ROW = 2048
# For operands. d would read as a subscript.
_LETTERS = "abcefgmn"
_OVER_CHANNELS = ("sum", "mean", "rms_norm", "layer_norm")


def operand_names(region: Region) -> dict[Term, str]:
    terms = in_order([region.before, *(region.after[node].term for node in region.results)])
    others = [term for term in terms if term in region.leaves and term is not region.x]
    letters = itertools.chain(_LETTERS, (f"a{number}" for number in itertools.count()))
    return dict(zip(others, letters, strict=False))


def formula_of(region: Region) -> str:
    anchor, x = region.anchor, region.x
    assert x
    options = f", taps[t, h, {'-' * anchor.newest_tap_first}k]" if anchor.taps else ""
    if region.keeps_tokens and region.padding[1]:
        options += f", ahead={region.padding[1] // anchor.dilation}"
    conv = make("conv", region.before, value=options)
    whole = rewriter(
        lambda term, args: conv if term is CONV else make(term.op, *args, value=term.value)
    )
    names = {term: n + region.leaves[term].subscript for term, n in operand_names(region).items()}
    try:
        results = [whole(region.after[node].term) for node in region.results]
        return parse(spelt(results, names | {x: "x"})).text
    except Error as error:
        raise Refusal(
            str(error).split(", at ")[0].replace("The formula has", "it would have")
        ) from None


def insertion_point(region: Region) -> Node:
    """The call goes before this node: the first that takes a result, or else the region's last."""
    users = [user for node in region.results for user in node.users if user not in region.after]
    return min([*users, [*region.after][-1]])


def _has_gaps(node: Node) -> bool:
    """Our results are dense, so `contiguous` would not copy them where it copies such a view."""
    value = example(node)
    return not same(value.untyped_storage().nbytes(), value.numel() * value.itemsize)


def _is_copied_and_written(node: Node) -> bool:
    return any(
        (storage(user) is not storage(node) and was_written(example(user)))
        or _is_copied_and_written(user)
        for user in node.users
        if is_view(user)
    )


def _of_results(region: Region) -> _Faults:
    terms: dict[Term, Node] = {}
    for node in region.results:
        value = region.after[node]
        if value.cut != region.cut:
            sliced = next(each for each, own in region.after.items() if own.cut != (0, 0))
            yield sliced, Refusal("tokens that it cuts off are used elsewhere")
        if not is_tensor(node) or not set(value.axes) & {"d", "c"}:
            yield node, Refusal(f"{name_of(node)} has no value for each channel", is_border=True)
        if not example(node).is_floating_point():
            yield node, Refusal("a comparison is used elsewhere", is_border=True)
        if is_tensor(node) and _has_gaps(node) and _is_copied_and_written(node):
            yield node, Refusal("a copy of it is written in place, and would be no copy")
        made_of = in_order([value.term])
        for other in terms:
            beyond = set(made_of) - set(in_order([other]))
            if other in made_of and not any(term.op in _OVER_CHANNELS for term in beyond):
                yield node, Refusal(f"{terms[other].name} is stored anyway", is_border=True)
            if storage(terms[other]) is storage(node) and was_written(example(node)):
                yield node, Refusal("it shares memory that is written in place")
        terms[value.term] = node


def _of_operands(region: Region) -> _Faults:
    for node in sorted(region.behind, reverse=True):
        if any(user not in region.inside for user in node.users):
            while is_view(node) and first_input(node) in region.behind:
                node = first_input(node)
            if not is_view(node):
                yield node, Refusal(f"{node.name} is used elsewhere too", is_border=True)
    if region.x is None:
        yield region.anchor.input[0], Refusal("no input has the full size")
    point = insertion_point(region)
    heads = set()
    if region.anchor.taps:
        taps, axes = region.anchor.taps
        heads.add(int(example(taps).shape[axes.index("h")]) if "h" in axes else 1)
    for leaf in region.leaves.values():
        if any(source and source >= point for source in leaf.sources):
            yield leaf.user, Refusal("its operand is made after a result is used", is_border=True)
        if leaf.subscript == "[t, h]":
            heads.add(int(leaf.example.shape[leaf.axes.index("h")]))
            if len(heads) > 1:
                yield leaf.user, Refusal("its operands have different heads")


def _of_dtypes(region: Region) -> _Faults:
    """Kernels compute in float32 at least, and round to the dtype of x."""
    assert region.x
    own, conv = region.leaves[region.x].example.dtype, example(region.anchor.output[0]).dtype
    casts = [node for node in region.behind if name_of(node) in CASTS and not is_view(node)]
    casts.sort(key=str)
    if casts and conv.itemsize >= own.itemsize and conv != own != torch.bfloat16:
        yield casts[0], Refusal(f"{own} could not hold what the convolution takes")
    for node in filter(is_tensor, [*sorted(region.behind, key=str), *region.after]):
        dtype = example(node).dtype
        is_harmless = dtype in (own, conv, torch.promote_types(own, torch.float32))
        is_harmless &= dtype == own or dtype != torch.float64
        if (
            dtype.is_floating_point
            and not is_harmless
            and (node in region.after or not is_view(node))
        ):
            is_conv = node is region.anchor.output[0]
            yield casts[0] if is_conv and casts else node, Refusal(f"it works in {dtype}")
    narrow = {v.term for n, v in region.after.items() if is_tensor(n) and example(n).dtype == own}

    def is_scaled(term: Term) -> bool:
        """Whether its relative error is that of a bfloat16 already."""
        factors = {"*": term.args, "/": term.args[:1], "part": term.args}.get(term.op, ())
        return term in narrow or any(map(is_scaled, factors))

    for node in region.results:
        term = region.after[node].term
        leaves = [region.leaves[each] for each in in_order([term]) if each in region.leaves]
        is_wide = any(not leaf.subscript and leaf.example.dtype != own for leaf in leaves)
        is_as_exact = is_wide or (own == torch.bfloat16 and is_scaled(term))
        if example(node).dtype.itemsize > own.itemsize and not is_as_exact:
            refusal = Refusal(f"its result is {example(node).dtype}, and x is {own}")
            yield casts[0] if casts and conv != own else node, refusal


def _of_effects(region: Region) -> _Faults:
    """The call reads all its inputs at one moment, in one mode of autograd and autocast."""
    inside, output = region.inside, region.anchor.output[0]
    read = {each for node in inside for each in [node, *node.all_input_nodes] if is_tensor(each)}
    if not all(is_fake(example(node)) for node in read):
        yield output, Refusal("it has a tensor that is not a plain one")
    written = {storage(n) for n in output.graph.nodes if is_tensor(n) and was_written(example(n))}
    written &= set(map(storage, read))
    # The backward pass reads the inputs again.
    saved = {storage(each) for each in read - inside} if example(output).requires_grad else set()
    working = [n for n in inside if not (is_view(n) and storage(n) is storage(first_input(n)))]
    first, last = min(working), max(inside)
    for node in (each for each in output.graph.nodes if each >= first):
        inputs = {storage(each) for each in node.all_input_nodes if is_tensor(each)}
        is_mode = not inputs and example(node) is None and not _HARMLESS.search(str(node.target))
        is_within = node < last
        is_writer = inputs & written if is_within else inputs & written & saved
        if node not in inside and node.op != "output" and (is_writer or (is_mode and is_within)):
            is_early = node < output or not is_within
            side = [n for n in working if n in region.behind] if is_early else [*region.after]
            stop = min(side, default=output) if is_early else max(side)
            yield stop, Refusal(f"{node.name} may write in place, or changes a mode")


def _of_gpu(region: Region) -> _Faults:
    """What a GPU's templates do not take is slower than it would be under Inductor."""
    assert region.x
    x, channels = region.leaves[region.x], region.anchor.channels
    if not x.example.is_cuda:
        return
    slow = Refusal("on a GPU, Inductor is faster at it")
    for leaf in region.leaves.values():
        is_wider = not leaf.subscript and leaf.example.dtype != x.example.dtype
        is_summed = leaf.subscript == "[t]" and leaf.example.requires_grad
        if is_wider or is_summed or leaf.subscript in ("[t, h]", "[b, d]"):
            yield leaf.user, slow
    is_last = region.layout == LAST
    holds_row = channels % (256 if channels > 256 else 8) == 0 and channels <= _GPU_ROW
    for node in (*sorted(region.behind, key=str), *region.after):
        inputs = [region.after[each].term for each in node.all_input_nodes if each in region.after]
        if size := region.groups.get(node):
            fits = holds_row if size == channels else size <= 256 and size % 8 == 0
            if not (is_last and fits):
                yield node, slow
        elif len({range_of(term) for term in inputs}) > 1 or (inputs and name_of(node) == "glu"):
            yield node, slow


def grown(anchor: Anchor) -> tuple[Region, str]:
    """The largest region that is safe, and its formula. Each fault leaves one more node outside."""
    stops: dict[Node, Refusal] = {}
    while True:
        region = Region(anchor, stops)
        checks = _of_results, _of_operands, _of_dtypes, _of_gpu, _of_effects
        fault = next((fault for check in checks for fault in check(region)), None)
        if fault is None:
            try:
                return region, formula_of(region)
            except Refusal as refusal:
                outermost = [*region.after][1:] or sorted(region.behind, reverse=True)
                fault = [anchor.output[0], *outermost][-1], refusal
        if fault[0] is anchor.output[0] or fault[0] in stops:
            raise fault[1]
        stops[fault[0]] = fault[1]
