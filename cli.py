"""The command line: parse, call, print. It imports the rest only once a command runs."""

from __future__ import annotations

import io
import sys
from typing import Any

import click

from convsmith import __version__, commands
from convsmith.commands.options import (
    COUNT,
    PATH,
    STAGES,
    Report,
    Seconds,
    artifact_argument,
    examples,
    not_empty,
    records_option,
    reports,
    selects,
    sizes,
    target_option,
)
from convsmith.core.engine_calls import CALLS
from convsmith.core.errors import Error
from convsmith.core.installation import explained, require_linux


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            require_linux()
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, MemoryError, ModuleNotFoundError, OSError) as cause:
            error = explained(cause)
            assert error
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "build --model qwen3.5 --dtype bfloat16 --out kernels", "compare kernels", "bench kernels"
    ),
)
@click.version_option(__version__, prog_name="convsmith")
def main() -> None:
    """Generate, tune and check causal convolution kernels for CPU and CUDA."""
    # A formula's names may have letters that this terminal lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command(
    epilog=examples(
        "build --model qwen3.5 --target h100 --out kernels",
        "build --fuse 'c * conv(b * x)' --width 3 --target h100 --add --out kernels",
    )
)
@selects
@target_option
@click.option("--tune", "seconds", type=Seconds(), help="Search for this long first.")
@records_option
@click.option(
    "--out", type=PATH, metavar="DIR", help="Where the artifact goes; by default, the cache."
)
@click.option("--add", is_flag=True, help="Keep the kernels that DIR already has.")
@click.option("--replace", is_flag=True, help="Drop the kernels that DIR already has.")
@reports(lambda: commands.tables.artifact)
def build(**options: Any) -> Report:
    """Build kernels into an artifact."""
    return commands.building.build(**options)


@main.command(
    epilog=examples(
        "tune --model qwen3.5 --op forward --dtype bfloat16 --budget 300",
        "tune --target h100 --op forward --estimate",
    )
)
@selects
@target_option
@click.option("--budget", type=Seconds(), help="Time for all kernels together.")
@click.option("--trials", type=COUNT, help="New trials for each kernel; 24 without a budget.")
@records_option
@click.option(
    "--rpc", callback=not_empty, metavar="HOST:PORT", help="Measure on this tracker's workers."
)
@click.option("--estimate", is_flag=True, help="For a GPU: rank by the cost model, with no GPU.")
@reports(lambda: commands.tables.tune, lambda: commands.plots.tune)
def tune(**options: Any) -> Report:
    """Search for faster schedules, and keep them as records."""
    return commands.tuning.tune(**options)


@main.command(epilog=examples("compare kernels", "compare --target h100 --op update --emulate"))
@artifact_argument
@selects
@target_option
@click.option(
    "--input",
    "source",
    type=PATH,
    metavar="FILE",
    help="Your x, weight and bias, as .safetensors or .npz.",
)
@click.option("--emulate", is_flag=True, help="Run a GPU kernel's PTX on the host.")
@click.option("--scalar", is_flag=True, help="Compare with the scalar kernel instead.")
@reports(lambda: commands.tables.compare, lambda: commands.plots.compare)
def compare(**options: Any) -> Report:
    """Check kernels against the float64 reference."""
    return commands.checking.compare(**options)


@main.command(
    epilog=examples(
        "bench kernels --model qwen3.5", "bench --suite sweep --op forward --plot sweep.png"
    )
)
@artifact_argument
@selects
@target_option
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    help="By default all; the longer suites run on one too.",
)
@click.option(
    "--suite",
    type=click.Choice(["quick", "headline", "goals", "full", "sweep", "awkward", "watched"], False),
    default="quick",
    help="quick takes a minute; headline is the README's; goals has every kind of call; "
    "full has every preset; "
    "sweep looks for slow sizes; awkward has the calls that suit convsmith least; watched has "
    "small ones that PyTorch compiles, profiles or differentiates.",
    show_default=True,
)
@click.option("--seed", type=click.IntRange(0), default=0, help="For the random calls of awkward.")
@click.option(
    "--call",
    "calls",
    multiple=True,
    type=click.Choice([*CALLS], False),
    help="Time this call of an engine or a trainer, in place of a suite.",
)
@click.option("--tvm", is_flag=True, help="Also time the definitions under TVM's own schedules.")
@click.option("--tvm-trials", type=COUNT, help="The length of TVM's search; 32 with --tvm alone.")
@reports(lambda: commands.tables.bench, lambda: commands.plots.bench)
def bench(**options: Any) -> Report:
    """Time kernels beside a plain copy, PyTorch and other peers."""
    asked = {"suite": options["suite"], "path": options["folder"] and str(options["folder"])}
    return commands.checking.bench(**options) | asked


@main.command(
    epilog=examples(
        "inspect kernels --op forward --show definition",
        "inspect gpu-kernels --show cost --call speculative",
    )
)
@click.argument("folder", metavar="DIR", type=PATH)
@selects
@click.option(
    "--show",
    type=click.Choice(["definition", "tir", "schedule", "source", "asm", "cost"], False),
    help="TensorIR before or after scheduling, the knobs, the code, or a GPU kernel's counts.",
)
@click.option("--length", type=click.IntRange(1), help="Of the sequences that --show cost counts.")
@click.option(
    "--call", type=click.Choice([*CALLS], False), help="The call that --show cost counts."
)
@click.option("--shape", metavar="BxDxL", callback=sizes, help="The x that --show cost counts.")
@click.option("--heads", type=click.IntRange(1), help="Of that call's per-token taps.")
@reports(lambda: commands.tables.artifact)
def inspect(**options: Any) -> Report:
    """Describe an artifact, or show its kernels' code or cost."""
    return commands.building.inspect(**options)


@main.command(hidden=True)
@click.argument("folder", metavar="DIR", type=PATH)
@selects
@target_option
@click.option(
    "--show", type=click.Choice(["tir", "source", "asm"], False), default="asm", show_default=True
)
@click.option("--update", is_flag=True, help="Replace the kept listings.")
@reports(lambda: commands.tables.snapshot)
def snapshot(**options: Any) -> Report:
    """Keep the generated code in DIR; on a later run, show how it has changed."""
    return commands.building.snapshot(**options)


@main.command(epilog=examples("wheel kernels --out dist"))
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--out", type=PATH, metavar="FOLDER", required=True, help="Where the wheel goes.")
@click.option("--name", callback=not_empty, help="[default: convsmith-kernels-TARGET]")
@reports("Packed {kernels} kernel(s) for {target} into {path}")
def wheel(**options: Any) -> Report:
    """Pack an artifact as a wheel. Once it is installed, every call finds its kernels."""
    return commands.building.wheel(**options)


@main.command()
@reports(lambda: commands.tables.config)
def config() -> Report:
    """Show versions, the device, the variables, and where kernels come from."""
    return commands.config.config()


@main.group()
def records() -> None:
    """The schedules that `tune` has found."""


_any_target = click.option("--target", callback=not_empty, help="[default: all]")


@records.command("list", epilog=examples("records list --op forward"))
@selects
@_any_target
@records_option
@reports(lambda: commands.tables.records)
def records_list(**options: Any) -> Report:
    """List your records."""
    return commands.tuning.records_list(**options)


@records.command("remove", epilog=examples("records remove --op forward --dtype bfloat16"))
@selects
@_any_target
@records_option
@click.option("--all", "everything", is_flag=True, help="Needed with --model, or with no flag.")
@reports("Removed {removed} record(s) from {path}")
def records_remove(**options: Any) -> Report:
    """Remove records, so that builds go back to the shipped schedules."""
    return commands.tuning.records_remove(**options)


@main.group()
def cache() -> None:
    """The kernels built so far."""


@cache.command("list")
@reports(lambda: commands.tables.cache)
def cache_list() -> Report:
    """List the cached kernels."""
    return commands.building.cache_list()


@cache.command("clear")
@reports("Removed {removed} kernel(s) from {path}")
def cache_clear() -> Report:
    """Remove the cached kernels. Tuning records stay."""
    return commands.building.cache_clear()


@main.group()
def kit() -> None:
    """Tune on a machine that has no compiler."""


@kit.command("export", epilog=examples("kit export --target h100 --wheels 3.12 --out kit"))
@selects
@target_option
@click.option("--out", type=PATH, metavar="DIR", required=True, help="Where the kit goes.")
@click.option(
    "--candidates",
    "--trials",
    type=COUNT,
    default=16,
    show_default=True,
    help="For each kernel.",
)
@click.option(
    "--wheels",
    callback=not_empty,
    metavar="PYTHON",
    help="Add the packages for this version, such as 3.12.",
)
@reports("Wrote {candidates} candidates ({bytes} bytes) for {target} to {path}")
def kit_export(**options: Any) -> Report:
    """Compile candidates into a folder."""
    return commands.kits.kit_export(**options)


@kit.command("measure", epilog=examples("kit measure kit --full"))
@click.argument("folder", metavar="KIT", type=PATH)
@click.option("--out", type=PATH, metavar="FILE", help="By default, results.json in the kit.")
@click.option("--budget", type=Seconds(), default=360, show_default=True, help="For tuning.")
@click.option("--full", is_flag=True, help="Run every stage, and keep a report to resume from.")
@click.option(
    "--stage",
    "stages",
    multiple=True,
    type=click.Choice(STAGES, False),
    help="Run only these stages.",
)
@click.option("--limit", type=Seconds(), help="For all stages; by default, the budget plus 150.")
@click.option("--restart", is_flag=True, help="Forget the earlier report.")
@reports(lambda: commands.kits.summary)
def kit_measure(**options: Any) -> Report:
    """Check and time a kit's candidates on this machine."""
    return commands.kits.kit_measure(**options)


@kit.command("report", epilog=examples("kit report kit --plot speed.png"))
@click.argument("source", metavar="KIT_OR_REPORT", type=PATH)
@reports(lambda: commands.tables.bench, lambda: commands.plots.bench)
def kit_report(**options: Any) -> Report:
    """Show a measured kit's speed, as `bench --suite headline` does."""
    return commands.kits.kit_report(**options)


@kit.command("import", epilog=examples("kit import kit"))
@click.argument("source", metavar="KIT_OR_RESULTS", type=PATH)
@records_option
@reports("Added {imported} record(s) to {records}")
def kit_import(**options: Any) -> Report:
    """Add a measured kit's results to your records."""
    return commands.kits.kit_import(**options)


@main.command(epilog=examples("worker --rpc 127.0.0.1:9190 --target cuda"))
@click.option("--rpc", callback=not_empty, metavar="HOST:PORT", required=True, help="The tracker.")
@click.option(
    "--host",
    callback=not_empty,
    default="127.0.0.1",
    show_default=True,
    help="Listen here. There is no authentication.",
)
@target_option
def worker(**options: Any) -> None:
    """Measure candidates for `tune --rpc`, until stopped."""
    commands.tuning.worker(**options)


@main.command("compile", hidden=True)
@click.argument("request")
def compile_kernel(request: str) -> None:
    """Build one kernel for the environment that names this one in CONVSMITH_COMPILER."""
    from convsmith.artifacts.builder import serve_request

    click.echo(serve_request(request))


if __name__ == "__main__":
    main()
