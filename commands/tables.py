"""Each command's JSON, for a person to read."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table

from ..bench import goals
from .options import Report

_WIDTH = 100
# Headings are wrapped to this, since most are wider than their numbers.
_HEADING_WIDTH = 10


def _say(text: str) -> None:
    Console(soft_wrap=True).print(text, markup=False, highlight=False)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Empty columns are left out."""
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    kept = [i for i in range(len(headings)) if any(row[i] for row in cells)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for i in kept:
        heading = textwrap.fill(
            headings[i], _HEADING_WIDTH if i else _WIDTH, break_long_words=False
        )
        table.add_column(heading, justify="right" if i else "left", overflow="fold")
    for row in cells:
        table.add_row(*(row[i] for i in kept))
    if cells:
        Console(width=_WIDTH, markup=False, highlight=False).print(table, "")


def _formulas(items: Iterable[Report], name: str = "name") -> None:
    """What each digest in a kernel's name stands for."""
    found = {re.findall(r"fused-\w+", i[name])[0]: i["fuse"] for i in items if i.get("fuse")}
    for digest, formula in found.items():
        _say(f"{digest} is {formula}")


def _yes(flag: bool) -> str:
    return "yes" if flag else "no"


def _tuned(kernel: Report) -> str:
    return "no: estimated" if kernel["estimated"] else _yes(kernel["tuned"])


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _costs(kernels: Sequence[Report]) -> None:
    lines = {
        "workload": "workload",
        "launches": "launches",
        "registers": "registers",
        "spill_bytes": "bytes spilled",
        "warps_per_sm": "warps per SM",
        "instructions_per_element": "instructions per element",
        "instructions_per_hmma": "instructions per HMMA",
        "sector_efficiency": "sector efficiency",
        "memory_waits": "waits on memory",
        "estimated_us": "estimated µs",
        "over_copy": "estimate / copy",
        "schedule": "schedule",
    }
    for kernel in kernels:
        cost = kernel["cost"]
        rows = ((label, cost[field]) for field, label in lines.items() if cost[field] is not None)
        _table([kernel["name"], ""], rows)
    gpu = kernels[0]["cost"]["estimated_for"]
    _say(f"Counted in the emulator. The times are estimates for the {gpu}, not measurements.")


def artifact(report: Report) -> None:
    def knobs(schedule: Report) -> str:
        return f"from {schedule['min_bytes']} bytes: " + " ".join(
            f"{k}={v}" for k, v in schedule["knobs"].items()
        )

    show = report.get("show")
    if show == "cost":
        _costs(report["kernels"])
    else:
        rows = ((k["name"], _tuned(k), k.get("origin")) for k in report["kernels"])
        _table(["kernel", "tuned", "origin"], rows)
    _formulas(report["kernels"])
    for kernel in report["kernels"] if show not in (None, "cost") else ():
        _say(
            f"# {kernel['name']}\n"
            + (kernel.get("listing") or "\n".join(map(knobs, kernel["schedules"])))
        )
    _say(f"{len(report['kernels'])} kernel(s) for {report['target']} in {report['path']}")
    if removed := report.get("removed"):
        _say(f"Removed {removed} kernel(s) that were there before.")
    if others := report.get("other_devices"):
        _say(f"Tuned on another chip: {'; '.join(others)}.")
        _say("`convsmith tune`, and a new build, may gain more on this one.")
    if report["note"]:
        _say(report["note"])


def snapshot(report: Report) -> None:
    for kernel in report["kernels"]:
        print(f"{kernel['state']}: {kernel['name']}\n{kernel['diff']}".rstrip())


def compare(report: Report) -> None:
    by_kernel: dict[str, list[Report]] = {}
    for case in report["cases"]:
        by_kernel.setdefault(case["kernel"], []).append(case)
    worst = [max(cases, key=lambda case: case["error_to_bound"]) for cases in by_kernel.values()]
    wrong = [case for case in worst if not case["ok"]]
    for case in wrong:
        _say(f"WRONG: {case['kernel']}\n  on {case['name']}\n  {case['detail']}")
    _formulas(wrong, "kernel")
    if report["ok"]:
        _say(f"OK: {len(worst)} kernel(s) meet the accuracy rule, in {len(report['cases'])} cases.")
    else:
        _say(f"{len(wrong)} of {len(worst)} kernel(s) are WRONG.")
    if report["emulated"]:
        _say("Emulated on the host: no GPU ran these kernels.")


def records(report: Report) -> None:
    columns = "name", "target", "device", "min_bytes"
    rows = ([record[column] for column in columns] for record in report["records"])
    _table(["kernel", "target", "tuned on", "from bytes"], rows)
    _formulas(report["records"])
    _say(f"{len(report['records'])} record(s) in {report['path']}")


def tune(report: Report) -> None:
    def outcome(schedule: Report) -> str:
        if schedule["changed"]:
            return f"{schedule['before_us'] / schedule['best_us']:.2f} times as fast"
        return "busy machine; no change" if schedule["busy"] else "no better than before"

    estimated = report.get("estimated", False)
    unit = "est. µs" if estimated else "µs"
    for kernel in report["kernels"]:
        _say(f"{kernel['name']}: {kernel['trials']} trial(s), {kernel['rejected']} rejected")
        rows = (
            (
                schedule["timed_on"],
                _number(schedule["before_us"]),
                _number(schedule["best_us"]),
                f"{schedule['noise']:.0%}",
                outcome(schedule),
            )
            for schedule in kernel["schedules"]
        )
        headings = "timed on batch x channels x length", f"before, {unit}", f"after, {unit}"
        _table([*headings, "noise", "result"], rows)
    _formulas(report["kernels"])
    _say("Each time is the geometric mean over a row's calls; on a CPU, on one thread and on all.")
    if estimated:
        _say("The times are estimates from a cost model: no GPU ran these kernels.")
    _say(f"Records are in {report['records']}")


Column = Callable[[goals.Case], float | None]


def _time_of(contender: str, clock: str = "us") -> Column:
    return lambda case: case[clock].get(contender)


def _cases(report: Report, columns: Mapping[str, Column]) -> None:
    several = len({case["threads"] for case in report["cases"]}) > 1
    rows = (
        (
            case["name"],
            case["threads"] if several else None,
            *(_number(column(case)) for column in columns.values()),
        )
        for case in report["cases"]
    )
    _table(["case", "threads", *columns], rows)


def _goals(report: Report) -> None:
    columns: dict[str, Column] = {
        "kernel µs": _time_of("kernel"),
        "spread %": lambda c: 100 * max(c["spread"].get(n, 0) for n in ("convsmith", "kernel")),
        "kernel / baseline": goals.to_baseline,
    }
    _cases(report, columns)
    rows = (
        (
            g["goal"],
            g["target"],
            _number(g["mean"]),
            _number(g["worst"]),
            f"{g['cases_held']} of {g['cases']}",
            _yes(g["met"]),
        )
        for g in report["goals"]
    )
    _table(["goal", "target", "geometric mean", "worst", "cases within", "met"], rows)


def _speed_up(report: Report, peer: str, ratio: Column) -> None:
    if found := [r for case in report["cases"] if (r := ratio(case))]:
        mean, low, high = map(_number, (geometric_mean(found), min(found), max(found)))
        _say(f"{mean} times as fast as {peer} (geometric mean of {len(found)}; {low} to {high}).")


def _sweep(report: Report) -> None:
    for series in report["sweep"]:
        title = f"{series['name']}, {series['threads']} thread(s): {series['axis']}"
        row = ["ns an element", *map(_number, series["ns"])]
        _table([title, *map(str, series["sizes"])], [row])
    for goal in report["goals"]:
        _say(f"{goal['goal']}: worst {goal['worst']:.2f}; the goal is {goal['target']}.")
    _say(f"{report['device']}, {report['target']}")
    for name in (series["name"] for series in report["sweep"] if not series["ok"]):
        _say(f"WRONG: {name}")


def _races(report: Report) -> None:
    columns = {"call µs": _time_of("convsmith"), "PyTorch / call": goals.over_torch}
    _cases(report, columns | {"call / baseline": goals.call_to_baseline})
    for name, formula in {c["name"].rpartition(" ")[0]: c["fuse"] for c in report["cases"]}.items():
        if name.startswith("drawn"):
            _say(f"{name} is {formula}")
    _say(f"{report['device']}, {report['target']}, PyTorch {report['torch']}")
    for case in (case for case in report["cases"] if case["wrong"]):
        _say(f"WRONG, so not timed: {case['name']}")
    ratios = {(c["name"], c["threads"]): r for c in report["cases"] if (r := goals.over_torch(c))}
    _speed_up(report, "PyTorch", goals.over_torch)
    if ratios:
        name, threads = worst = min(ratios, key=ratios.__getitem__)
        _say(f"The worst is {name}, on {threads} thread(s): {ratios[worst]:.2f} times as fast.")


def bench(report: Report) -> None:
    if "sweep" in report:
        _sweep(report)
        return
    if report.get("suite") in ("awkward", "watched"):
        _races(report)
        return
    on_gpu = any("eager_us" in case for case in report["cases"])
    columns: dict[str, Column] = {
        "device µs" if on_gpu else "call µs": _time_of("convsmith"),
        "kernel / copy": goals.to_copy,
        "eager / call": goals.over_torch,
        "best peer / call": goals.over_peers,
        "stock TVM / kernel": goals.over_tvm,
        "unfused / call": partial(goals.over, "unfused"),
    }
    if report.get("suite") == "quick":
        columns["kernel / baseline"] = goals.to_baseline
    _cases(report, columns)
    if on_gpu:
        _cases(report, {f"{peer} µs": _time_of(peer) for peer in ("dao", "fla", "vllm", "cudnn")})
        eager = {"wall clock µs": "convsmith", "PyTorch's µs": "torch"}
        _cases(report, {heading: _time_of(name, "eager_us") for heading, name in eager.items()})
    if report.get("suite") == "headline":
        ran = [peer for peer in goals.PEERS if any(peer in case["us"] for case in report["cases"])]
        _cases(report, {peer: partial(goals.over, peer) for peer in ran})
    elif report.get("suite") != "quick":
        _goals(report)
    for case in {c["fuse"]: c for c in report["cases"] if c["fuse"]}.values():
        _say(f"{case['name'].partition(' ' + case['op'])[0]} is {case['fuse']}")
    _say(f"{report['device']}, {report['target']}, PyTorch {report['torch']}")
    if path := report.get("path"):
        _say(f"The kernels are in {path}")
    for case in report["cases"]:
        for peer, reason in case.get("refused", {}).items():
            cause = (
                f"Refused by {goals.PEERS[peer].title}" if peer in goals.PEERS else f"{peer} FAILED"
            )
            _say(f"{cause}, so not timed: {case['name']}. {reason}")
        if case["wrong"]:
            _say(f"WRONG, so not timed: {', '.join(case['wrong'])} in {case['name']}")
    if not any(case["wrong"] for case in report["cases"]):
        _say("Results were checked against the float64 reference before they were timed.")
    _speed_up(report, "PyTorch eager", goals.over_torch)
    raced = [case["us"] for case in report["cases"] if goals.best_peer(case)]
    peers = [peer.title for name, peer in goals.PEERS.items() if any(name in us for us in raced)]
    _speed_up(report, "the best peer", goals.over_peers)
    if peers:
        _say(textwrap.fill(f"The peers were {', '.join(peers)}.", _WIDTH))
    if missing := report.get("missing_peers"):
        _say(f"Not installed, so not timed: {', '.join(goals.PEERS[p].title for p in missing)}.")
    if "awkward" in report:
        _races({**report, "cases": report["awkward"]})
    if path:
        _say(f"Next, in Python: kernels = convsmith.load({path!r})")


def cache(report: Report) -> None:
    _table(
        ["kernel", "target", "tuned", "bytes"],
        ((k["name"], k["target"], _tuned(k), k["bytes"]) for k in report["kernels"]),
    )
    _formulas(report["kernels"])
    _say(f"The cache is {report['path']}")


def config(report: Report) -> None:
    for part in ("versions", "devices", "variables"):
        _table([part, ""], ((name, value or "none") for name, value in report[part].items()))
    _say("Kernels are looked for in this order:")
    for number, source in enumerate(report["sources"], 1):
        details = filter(None, (source.get("path"), source.get("note")))
        _say(f"{number}. {source['source']}: {', '.join(details)}")
        for kernel in source.get("kernels", ()):
            _say(f"     {kernel}")
