"""The `--plot` pictures, each drawn from its command's JSON."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..bench import goals
from ..core.documents import write_whole
from .options import Report

_MARKERS = "osx^*Dpd>vP<Xh+"


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": _MARKERS[number % len(_MARKERS)]}


def _save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=110)
    write_whole(path, image.getvalue())


def _rows(labels: Sequence[str], panels: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(7 + 3 * panels, 1.6 + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    axes[0].set_yticks(range(len(labels)), labels, fontsize=8)
    axes[0].set_ylim(len(labels) - 0.5, -0.5)
    for panel in axes:
        panel.axvline(1, color="black", linewidth=1)
        panel.grid(alpha=0.3)
    return figure, axes


def _label(case: goals.Case) -> str:
    if "model" not in case:
        return f"The worst awkward call: {case['name']}"
    batch, _, length = case["shape"]
    what = {"forward": f"{length} tokens", "update": f"decode step, batch {batch}"}
    kind = " formula" if case["fuse"] else ""
    return f"{case['model']}{kind}, {what.get(case['op'], case['op'])}, {case['dtype']}"


def _speed_ups(report: Report) -> Figure:
    bars = [(goals.over_peers(case), goals.best_peer(case), case) for case in report["cases"]]
    if awkward := [case for case in report.get("awkward", ()) if case["ok"]]:
        worst = min(awkward, key=lambda case: goals.over_torch(case) or 0)
        bars.append((goals.over_torch(worst), "torch", worst))
    ranked = sorted(((r, str(p), c) for r, p, c in bars if r), key=lambda bar: bar[0])
    figure = Figure(figsize=(11, 1.2 + 0.4 * len(ranked)), layout="constrained")
    panel = figure.subplots()
    drawn = panel.barh([_label(case) for *_, case in ranked], [ratio for ratio, *_ in ranked])
    labels = [f"{ratio:.1f} over {goals.PEERS[peer].title}" for ratio, peer, _ in ranked]
    panel.bar_label(drawn, labels, padding=4, fontsize=9)
    panel.axvline(1, color="black", linewidth=1)
    panel.margins(x=0.6)
    panel.set(xlabel="times as fast as the best peer")
    figure.suptitle(f"{report['device'].partition(' (family')[0]}, {report['threads']} threads")
    return figure


def _sweep(report: Report) -> Figure:
    axes = list(dict.fromkeys(series["axis"] for series in report["sweep"]))
    counts = sorted({series["threads"] for series in report["sweep"]})
    figure = Figure(figsize=(6 * len(axes) + 3, 4 * len(counts)), layout="constrained")
    panels = figure.subplots(len(counts), len(axes), squeeze=False)
    names = list(dict.fromkeys(series["name"] for series in report["sweep"]))
    for series in report["sweep"]:
        panel = panels[counts.index(series["threads"]), axes.index(series["axis"])]
        style = _style(names.index(series["name"]))
        panel.plot(series["sizes"], series["ns"], label=series["name"], **style)
        panel.set(xlabel=series["axis"], ylabel="ns an element", yscale="log")
        panel.set_title(f"{series['threads']} thread(s)")
        panel.grid(alpha=0.3, which="both")
    handles = panels[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside right upper", fontsize=7, frameon=False)
    figure.suptitle(report["device"])
    return figure


def _over_copy(report: Report) -> Figure:
    """Public calls as multiples of the copy's time, or where there is no copy, of convsmith's."""
    peers = {name: peer.title for name, peer in goals.PEERS.items()}
    titles = {"convsmith": "convsmith", **peers, "tvm": "stock TVM"}
    cases = [case for case in report["cases"] if "convsmith" in case["us"]]
    names = list(dict.fromkeys(case["name"] for case in cases))
    counts = sorted({case["threads"] for case in cases}) or [report["threads"]]
    figure, axes = _rows(names, len(counts))
    for panel, threads in zip(axes, counts, strict=True):
        for number, (peer, title) in enumerate(titles.items()):
            ran = [case for case in cases if case["threads"] == threads and peer in case["us"]]
            ratios = [c["us"][peer] / c["us"].get("copy", c["us"]["convsmith"]) for c in ran]
            rows = [names.index(case["name"]) for case in ran]
            if ran:
                panel.scatter(ratios, rows, label=title, s=22, zorder=3, **_style(number))
        panel.set(
            xscale="log",
            title=f"{threads} thread{'s' * (threads > 1)}",
            xlabel="time / plain copy (lower is faster)",
        )
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        panel.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.suptitle(report["device"])
    return figure


def bench(report: Report, path: Path) -> None:
    is_headline = report.get("suite") == "headline"
    draw = _sweep if "sweep" in report else _speed_ups if is_headline else _over_copy
    _save(draw(report), path)


def compare(report: Report, path: Path) -> None:
    cases = report["cases"]
    names = list(dict.fromkeys(case["kernel"] for case in cases))
    figure, (panel,) = _rows(names)
    panel.scatter(
        [min(case["error_to_bound"], 2) for case in cases],
        [names.index(case["kernel"]) for case in cases],
        color=["#1f77b4" if case["ok"] else "#d62728" for case in cases],
        alpha=0.5,
    )
    panel.set(
        xlim=(-0.02, 2.05),
        xlabel="each case's worst error / its bound (above 1 is wrong; cut off at 2)",
    )
    panel.set_title("Emulated on the host" if report["emulated"] else report["target"])
    _save(figure, path)


def tune(report: Report, path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panel = figure.subplots()
    for kernel in report["kernels"]:
        gains = [kernel["progress_us"][0] / us for us in kernel["progress_us"]]
        (line,) = panel.step(range(1, len(gains) + 1), gains, where="post", label=kernel["name"])
        near = kernel["within_5_percent_at"]
        panel.scatter([near], [gains[near - 1]], color=line.get_color())
    panel.set(
        xlabel="trials (a dot marks the first within 5% of the best)",
        ylabel="estimated " * report["estimated"] + "speed-up over the default schedule",
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=7, frameon=False)
    _save(figure, path)
