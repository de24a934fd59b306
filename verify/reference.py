"""What each operation should give, in float64 NumPy. It shares no code with the kernels.

Arguments and results are named as in the signatures. Inputs are never changed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.spec import DENSE_OPS, Spec
from .accuracy import Array, Expected
from .reference_dense import dense
from .reference_fused import fused
from .reference_steps import DRAFT_OUTPUTS, draft_paths, serving_requests, update_requests

Arguments = Mapping[str, Any]


def expected(spec: Spec, arguments: Arguments) -> dict[str, Expected]:
    def wide(value: Any) -> Any:
        floats = isinstance(value, np.ndarray) and value.dtype.kind not in "bi"
        return value.astype(np.float64) if floats else value

    with np.errstate(all="ignore"):
        given = {name: wide(value) for name, value in arguments.items() if value is not None}
        if spec.op in DENSE_OPS:
            results = dense(spec, given)
        else:
            results = fused(spec, given, _plain) if spec.fuse else _plain(spec, given)
    return {name: result for name, result in results.items() if name in given}


def _plain(spec: Spec, arguments: Arguments) -> dict[str, Expected]:
    return {"forward": _forward, "backward": _backward}.get(spec.op, _step)(spec, arguments)


def _sigmoid(z: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-z)))


class _Sequence:
    """u, which is (D, H + length), and each of its columns' ids. With a lookahead, the last columns
    of the history stand after the tokens, as zeros."""

    def __init__(self, spec: Spec, a: Arguments, past: Array, x: Array, ids: Array | None) -> None:
        self.spec, self.a, self.length = spec, a, x.shape[1]
        before = spec.history - spec.lookahead
        self.tokens = slice(before, before + self.length)
        self.u = np.concatenate([past[:, :before], x, np.zeros((len(x), spec.lookahead))], axis=1)
        self.ids = np.zeros(self.u.shape[1], np.int64)
        if ids is not None and self.length:
            self.ids = np.pad(ids, (before, spec.lookahead), "edge")
        self.own = self.ids[self.tokens]
        self.live = self.own >= 0
        # For drafts, the columns of u that each token convolves.
        self.paths: Array | None = None
        self.in_final = (self.ids[self.length :] == self.ids[-1:]) & (self.ids[-1:] >= 0)

    def taps(self) -> Iterator[tuple[Array, Any, Array]]:
        """Each tap's weights, the columns of u that it reads, and where it counts."""
        for k in range(self.spec.width):
            columns: Any = slice(k * self.spec.dilation, k * self.spec.dilation + self.length)
            columns = columns if self.paths is None else self.paths[:, k]
            yield self.a["weight"][:, k, None], columns, (self.ids[columns] == self.own) & self.live

    def preactivation(self) -> tuple[Array, Array]:
        z = np.zeros((len(self.u), self.length)) + self.a.get("bias", np.zeros(1))[:, None]
        scale = np.abs(z)
        for weight, columns, counts in self.taps():
            term = weight * np.where(counts, self.u[:, columns], 0)
            z += term
            scale += np.abs(term)
        return z, scale

    def output(self, residual: Array | float, muted: int = 0) -> tuple[Array, Array]:
        z, scale = self.preactivation()
        y = z * _sigmoid(z) if self.a.get("silu") else z
        y[:, :muted] = 0
        y, scale = y + residual, scale + np.abs(residual)
        return np.where(self.live, y, 0), np.where(self.live, scale, 0)


def _sequences(spec: Spec, a: Arguments) -> Iterator[tuple[int, Any, _Sequence]]:
    """Each sequence's row of the states, and the index of its tokens in x."""
    x, offsets = a["x"], a.get("cu_seqlens")
    zeros = np.zeros((x.shape[1], spec.history))
    for n in range(len(x) if offsets is None else len(offsets) - 1):
        end = a["lengths"][n] if "lengths" in a else None
        where = np.s_[n, :, :end] if offsets is None else np.s_[0, :, offsets[n] : offsets[n + 1]]
        past = a["initial_states"][n] if "initial_states" in a else zeros
        ids = a["seq_idx"][n] if "seq_idx" in a else None
        yield n, where, _Sequence(spec, a, past, x[where], ids)


def _forward(spec: Spec, a: Arguments) -> dict[str, Expected]:
    out, scale = np.zeros(a["x"].shape), np.zeros(a["x"].shape)
    final = np.zeros_like(a.get("final_states_out", 0.0))
    for n, where, sequence in _sequences(spec, a):
        out[where], scale[where] = sequence.output(a["residual"][where] if "residual" in a else 0.0)
        if "final_states_out" in a:
            final[n] = np.where(sequence.in_final, sequence.u[:, sequence.length :], 0)
    return {"out": Expected(out, scale, max(16, spec.width)), "final_states_out": Expected(final)}


def _backward(spec: Spec, a: Arguments) -> dict[str, Expected]:
    names = ("dx", "dweight", "dbias", "dinitial_states")
    channels, history = a["x"].shape[1], spec.history
    rows = len(a["cu_seqlens"]) - 1 if "cu_seqlens" in a else len(a["x"])
    shapes = (a["x"].shape, (channels, spec.width), (channels,), (rows, channels, history))
    values, scales = ([np.zeros(shape) for shape in shapes] for _ in range(2))
    for n, where, sequence in _sequences(spec, a):
        g, g_scale = a["dout"][where], np.abs(a["dout"][where])
        if a.get("silu"):
            z, z_scale = sequence.preactivation()
            sigmoid = _sigmoid(z)
            g, g_scale = g * (sigmoid + z * sigmoid * (1 - sigmoid)), g_scale * (1 + z_scale)
        for (dx, dweight, dbias, dinitial), upstream, fold in (
            (values, g, np.asarray),
            (scales, g_scale, np.abs),
        ):
            upstream, du = np.where(sequence.live, upstream, 0), np.zeros_like(sequence.u)
            for k, (weight, columns, counts) in enumerate(sequence.taps()):
                du[:, columns] += fold(weight) * np.where(counts, upstream, 0)
                samples = np.where(counts, fold(sequence.u[:, columns]), 0)
                dweight[:, k] += (upstream * samples).sum(1)
            if "dfinal_states" in a:
                dfinal = fold(a["dfinal_states"][n])
                du[:, sequence.length :] += np.where(sequence.in_final, dfinal, 0)
            du = np.where(sequence.ids >= 0, du, 0)
            dbias += upstream.sum(1)
            dinitial[n], dx[where] = du[:, :history], du[:, sequence.tokens]
    factor = max(64, spec.width)
    return {n: Expected(v, s, factor) for n, v, s in zip(names, values, scales, strict=True)}


def _step(spec: Spec, a: Arguments) -> dict[str, Expected]:
    def tokens(array: Array) -> Array:
        return array if array.ndim == 3 else array[:, :, None]

    x, shape = tokens(a["x"]), a["out"].shape
    out = tokens(a["out"]).copy() if a.get("keep_skipped") else np.zeros(x.shape)
    scale = np.zeros(x.shape)
    name = next(name for name in ("final_state_out", "conv_state", "conv_states") if name in a)
    pool = a[name].copy()
    requests = update_requests if spec.op == "update" else serving_requests
    saved = {name: a[name].copy() for name in DRAFT_OUTPUTS if name in a}
    for r, where, past, muted in requests(spec, a, x, pool):
        residual = tokens(a["residual"])[where] if "residual" in a else 0.0
        sequence = _Sequence(spec, a, past, x[where], None)
        if saved or "retrieve_next_token" in a:
            sequence.paths = draft_paths(spec, a, r, sequence.u, saved)
        out[where], scale[where] = sequence.output(residual, muted)
    result = Expected(out.reshape(shape), scale.reshape(shape), max(16, spec.width))
    return {"out": result, name: Expected(pool)} | {n: Expected(v) for n, v in saved.items()}
