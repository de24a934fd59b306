"""Each command's JSON, for a person to read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Report = Mapping[str, Any]


def _say(text: str) -> None:
    Console(soft_wrap=True).print(text, markup=False, highlight=False)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, so that a result can be pasted where it is discussed."""
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    Console(width=200, markup=False).print(table)


def _yes(flag: bool) -> str:
    return "yes" if flag else "no"


def _tuned(kernel: Report) -> str:
    return "no: estimated" if kernel["estimated"] else _yes(kernel["tuned"])


def _number(value: float | None) -> str | None:
    return value and (f"{value:.0f}" if value >= 100 else f"{value:.3g}")  # type: ignore[return-value]


def _costs(kernels: Sequence[Report]) -> None:
    columns = {
        "registers": "registers",
        "spill bytes": "spill_bytes",
        "warps / SM": "warps_per_sm",
        "instr. / element": "instructions_per_element",
        "instr. / HMMA": "instructions_per_hmma",
        "sector efficiency": "sector_efficiency",
        "memory waits": "memory_waits",
        "estimated µs": "estimated_us",
        "workload": "workload",
    }
    _table(
        ["kernel", *columns],
        ((k["name"], *(k["cost"][field] for field in columns.values())) for k in kernels),
    )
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
        _table(["kernel", "tuned"], ((k["name"], _tuned(k)) for k in report["kernels"]))
    for kernel in report["kernels"] if show not in (None, "cost") else ():
        _say(
            f"# {kernel['name']}\n"
            + (kernel.get("listing") or "\n".join(map(knobs, kernel["schedules"])))
        )
    _say(f"{len(report['kernels'])} kernel(s) for {report['target']} in {report['path']}")
    if report["note"]:
        _say(report["note"])


def compare(report: Report) -> None:
    by_kernel: dict[str, list[Report]] = {}
    for case in report["cases"]:
        by_kernel.setdefault(case["kernel"], []).append(case)
    worst = {
        name: max(cases, key=lambda case: case["error_to_bound"])
        for name, cases in by_kernel.items()
    }
    _table(
        ["kernel", "cases", "ok", "error / bound", "worst element", "in case"],
        (
            (
                n,
                len(by_kernel[n]),
                _yes(c["ok"]),
                f"{c['error_to_bound']:.3g}",
                c["detail"],
                c["name"],
            )
            for n, c in worst.items()
        ),
    )
    verdict = "All results meet the accuracy rule." if report["ok"] else "Some results are WRONG."
    _say(verdict + " Emulated on the host: no GPU ran these kernels." * report["emulated"])


def tune(report: Report) -> None:
    def row(k: Report) -> Sequence[object]:
        times = (
            _number(k["default_us"]),
            _number(k["best_us"]),
            _number(k["default_us"] / k["best_us"]),
        )
        return k["name"], k["trials"], k["rejected"], *times, k["within_5_percent_at"]

    estimated = report.get("estimated", False)
    times = [f"{'estimated ' * estimated}{name}" for name in ("default µs", "best µs", "speed-up")]
    _table(
        ["kernel", "trials", "rejected", *times, "within 5% at trial"], map(row, report["kernels"])
    )
    if estimated:
        _say("The times are estimates from a cost model: no GPU ran these kernels.")
    _say(f"Records are in {report['records']}")


def bench(report: Report) -> None:
    from ..bench import goals

    ratios = {
        "kernel / copy": goals.to_copy,
        "kernel / baseline": goals.to_baseline,
        "eager / call": goals.over_torch,
        "conv2d / call": goals.over_conv2d,
        "best peer / call": goals.over_peers,
    }

    on_gpu = any("eager_us" in case for case in report["cases"])
    columns = {
        "device µs" if on_gpu else "call µs": ("us", "convsmith"),
        "kernel µs": ("us", "kernel"),
    }
    if on_gpu:
        columns["eager call µs"] = "eager_us", "convsmith"
        columns["PyTorch eager µs"] = "eager_us", "torch"

    def row(case: dict[str, Any]) -> Sequence[object]:
        times = (_number(case.get(clock, {}).get(name)) for clock, name in columns.values())
        spread = f"{max(case['spread'].get(name, 0) for name in ('convsmith', 'kernel')):.0%}"
        return (
            case["name"],
            case["threads"],
            *times,
            spread,
            *(_number(goals.ratio_of(r, case)) for r in ratios.values()),
        )

    _table(["case", "threads", *columns, "spread", *ratios], map(row, report["cases"]))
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
    for case in report["cases"]:
        if case["wrong"]:
            _say(f"WRONG, so not timed: {', '.join(case['wrong'])} in {case['name']}")
    _say(f"{report['device']}, {report['target']}, PyTorch {report['torch']}")


def cache(report: Report) -> None:
    _table(
        ["kernel", "target", "tuned", "bytes"],
        ((k["name"], k["target"], _tuned(k), k["bytes"]) for k in report["kernels"]),
    )
    _say(f"The cache is {report['path']}")
