"""Calls on DTensors. Rows do not mix, nor do channels, so each rank runs a call on its shards.

Along each axis of the device mesh, a call is divided by batch, by channel or not at all. A tensor
that lies otherwise is redistributed first, and a written one goes back to its own placement.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..core.errors import InvalidTypeError, InvalidValueError
from ..core.spec import DENSE_OPS
from ..runtime.plans import Operation
from .watchers import Options, Tensors

# With one of these, a row of x does not go with the same row of the other tensors.
_TABLES = (
    "cu_seqlens",
    "query_start_loc",
    "conv_state_indices",
    "cache_indices",
    "intermediate_conv_window",
)


class _Division(enum.Enum):
    BATCH = enum.auto()
    CHANNEL = enum.auto()
    NONE = enum.auto()


def _axis(operation: Operation, name: str, division: _Division) -> int | None:
    """The axis on which the argument `name` is cut. None if every rank needs all of it."""
    axes = operation.tensors[name].axes
    has_rows = axes[0] in ("B", "N", "slots")
    if division is _Division.BATCH:
        return 0 if has_rows else None
    if operation.name in DENSE_OPS:
        return 1 if has_rows else 0
    return axes.index("D") if "D" in axes else None


def _divisions(
    operation: Operation, tensors: Tensors, options: Options, mesh: Any
) -> list[_Division]:
    """For each axis of the mesh. The first tensor that is cut in a possible way decides."""
    divisions: list[_Division] = []
    for mesh_axis in range(mesh.ndim):
        possible = []
        if not any(name in tensors for name in _TABLES):
            possible.append(_Division.BATCH)
        pieces = _channel_pieces([*divisions, _Division.CHANNEL], mesh)
        if operation.name in DENSE_OPS:
            divides = options["geometry"].get("groups", 1) % pieces == 0
        else:
            divides = not operation.formula.mixes_channels
        if divides:
            possible.append(_Division.CHANNEL)
        fitting = [
            division
            for name, tensor in tensors.items()
            for division in possible
            if isinstance(tensor, DTensor)
            and tensor.placements[mesh_axis].is_shard()
            and tensor.placements[mesh_axis] == _placement(operation, name, division, Partial())
        ]
        divisions.append(fitting[0] if fitting else _Division.NONE)
    return divisions


def _channel_pieces(divisions: Sequence[_Division], mesh: Any) -> int:
    by_channel = [axis for axis, division in enumerate(divisions) if division is _Division.CHANNEL]
    return math.prod([mesh.size(axis) for axis in by_channel])


def _placement(operation: Operation, name: str, division: _Division, uncut: Placement) -> Placement:
    """`uncut` is for a tensor that lacks the axis by which the call is divided."""
    if division is _Division.NONE:
        return Replicate()
    axis = _axis(operation, name, division)
    return uncut if axis is None else Shard(axis)


def _one_mesh(operation: Operation, tensors: Tensors, sharded: Mapping[str, DTensor]) -> Any:
    first = next(iter(sharded))
    mesh = sharded[first].device_mesh
    for name, tensor in tensors.items():
        label, is_written = operation.tensors[name].shown_as, operation.tensors[name].written
        if name in sharded and sharded[name].device_mesh != mesh:
            raise InvalidValueError(f"{label} is on another device mesh; expected that of {first}.")
        if name in sharded and is_written and any(p.is_partial() for p in sharded[name].placements):
            raise InvalidValueError(
                f"{label} is Partial; expected Shard or Replicate, since it is written."
            )
        # Ids, offsets and masks are usually plain, and count as the same on every rank.
        if name not in sharded and (tensor.is_floating_point() or is_written):
            raise InvalidTypeError(f"{label} is a plain tensor; expected a DTensor, as {first} is.")
    return mesh


def _local_options(op: str, options: Options, shards: Tensors, pieces: int) -> Options:
    """A dense call's options hold sizes, which are those of the whole tensors."""
    if op not in DENSE_OPS:
        return options
    geometry, shape = options["geometry"], options["shape"]
    if op == "conv-backward-data":
        shape = (shards["dout"].shape[0], shape[1] // pieces, *shape[2:])
    elif op == "conv-backward-weight":
        shape = (shape[0] // pieces, *shape[1:])
    geometry = {**geometry, "groups": geometry.get("groups", 1) // pieces}
    return {**options, "geometry": geometry, "shape": shape}


def _whole(
    shard: Tensor, mesh: Any, placements: Sequence[Placement], sizes: Mapping[int, int]
) -> Tensor:
    """`sizes` has the whole size of each axis that may have been cut unevenly."""
    shape = list(shard.shape)
    for mesh_axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            shape[placement.dim] *= mesh.size(mesh_axis)
    if all(shape[axis] == size for axis, size in sizes.items()):
        return DTensor.from_local(shard, mesh, placements)
    shape = [sizes.get(axis, size) for axis, size in enumerate(shape)]
    like = torch.empty_permuted(shape, shard.dim_order(), device="meta")
    return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())


def on_shards(
    operation: Operation,
    tensors: Tensors,
    options: Options,
    run: Callable[[Tensors, Options], Tensors],
) -> Tensors:
    sharded = {name: t for name, t in tensors.items() if isinstance(t, DTensor)}
    mesh = _one_mesh(operation, tensors, sharded)
    divisions = _divisions(operation, tensors, options, mesh)

    def placements(name: str, uncut: Placement) -> tuple[Placement, ...]:
        return tuple(_placement(operation, name, division, uncut) for division in divisions)

    placed: dict[str, DTensor] = {}
    shards: Tensors = {}
    for name, tensor in tensors.items():
        # A step's `out` may be its x, and has to stay so.
        if twins := [other for other in shards if tensors[other] is tensor and name == "out"]:
            placed[name], shards[name] = placed[twins[0]], shards[twins[0]]
            continue
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        if tensor.placements != placements(name, Replicate()):
            tensor = tensor.redistribute(mesh, placements(name, Replicate()))
        placed[name] = tensor
        # Where every rank has all of a tensor, each finds a part of its gradient.
        shards[name] = tensor.to_local(grad_placements=placements(name, Partial()))

    pieces = _channel_pieces(divisions, mesh)
    results = run(shards, _local_options(operation.name, options, shards, pieces))
    first = next(iter(tensors.values()))

    def whole(name: str, shard: Tensor) -> Tensor:
        sizes = {}
        if _Division.BATCH in divisions and _axis(operation, name, _Division.BATCH) is not None:
            sizes[0] = first.shape[0]
        # A dense call's channels are only ever cut evenly.
        is_cut = _Division.CHANNEL in divisions and operation.name not in DENSE_OPS
        if is_cut and (axis := _axis(operation, name, _Division.CHANNEL)) is not None:
            sizes[axis] = first.shape[1]
        return _whole(shard, mesh, placements(name, Partial()), sizes)

    for name, tensor in sharded.items():
        if operation.tensors[name].written and placed[name] is not tensor:
            with torch.no_grad():
                tensor.copy_(placed[name].redistribute(mesh, tensor.placements))
    return {n: tensors[n] if n in tensors else whole(n, shard) for n, shard in results.items()}
