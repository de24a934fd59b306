"""The command line: parse, call, print. It imports the rest only once a command runs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from convsmith import __version__
from convsmith.core.engine_calls import CALLS
from convsmith.core.errors import Error
from convsmith.core.installation import explained, require_linux
from convsmith.core.presets import PRESETS

Command = Callable[..., Any]
# Of candidates for one kernel. So many take hours to compile.
_COUNT = click.IntRange(1, 10_000)


class _Seconds(click.ParamType):  # type: ignore[type-arg]
    name = "seconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        seconds = float(click.FLOAT.convert(value, param, ctx))
        if not 0 < seconds <= 10**6:
            self.fail(f"{value} is not a positive number of seconds, up to a million.", param, ctx)
        return seconds


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        _not_empty(ctx, param, value)
        try:
            with contextlib.suppress(FileNotFoundError):
                Path(value).stat()
        except OSError as error:
            self.fail(f"{value}: {error.strerror}.", param, ctx)
        return super().convert(value, param, ctx)


_PATH = _Path(path_type=Path)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                require_linux()
                return super().invoke(ctx)
            except ModuleNotFoundError as error:
                raise explained(error) from None
        except Error as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


def _module(name: str) -> Any:
    return importlib.import_module(f"convsmith.{name}")


def _not_empty(
    ctx: click.Context | None, param: click.Parameter | None, text: str | None
) -> str | None:
    # An unset shell variable gives this. It would pass for no value, or for the current folder.
    if text == "":
        raise click.BadParameter("it is empty.", ctx, param)
    return text


def _examples(*lines: str) -> str:
    """The end of a command's help. The backspace stops click from joining the lines."""
    return "\b\nExamples:\n" + "\n".join(f"  convsmith {line}" for line in lines)


def _read_model(config: Path, settings: dict[str, Any]) -> Any:
    return _module("compat._model_layers").read_model(config, settings)


def _selects(command: Command) -> Command:
    @click.option(
        "--model",
        callback=_not_empty,
        help=f"A Hugging Face config.json or its folder, or one of {', '.join(PRESETS)}.",
    )
    @click.option(
        "--op",
        multiple=True,
        help="forward, update, backward, serving, conv, conv-backward-data or "
        "conv-backward-weight.  [default: the first three; with --model alone, serving too]",
    )
    @click.option(
        "--dtype",
        multiple=True,
        help="float32, float16, bfloat16 or float64.  [default: float32, or bfloat16 for a GPU; "
        "with --model, all that it may run in]",
    )
    @click.option("--width", multiple=True, type=int, help="Filter width, 1 to 128.  [default: 4]")
    @click.option("--layout", multiple=True, help="channel-first or channel-last.  [default: both]")
    @click.option("--fuse", multiple=True, metavar="FORMULA", help="Such as 'c * conv(b * x)'.")
    @click.option("--spec", multiple=True, metavar="JSON", help="One kernel, exactly.")
    @functools.wraps(command)
    def selecting(**options: Any) -> Any:
        names = "model", "op", "dtype", "width", "layout", "fuse", "spec"
        flags = {name: options.pop(name) for name in names}
        selection = _module("core.selection").Selection.parse(**flags, read_model=_read_model)
        return command(selection=selection, **options)

    return selecting


def _reports(show: str | Callable[[Any], str]) -> Callable[[Command], Command]:
    """Print the command's report through `tables`, or as one line. A wrong result exits with 1."""

    def decorate(command: Command) -> Command:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
        @functools.wraps(command)
        def reporting(as_json: bool, plot: Path | None = None, **options: Any) -> None:
            # Before the work, so that a missing Matplotlib does not waste it.
            plots = plot and _module("commands.plots")
            report = command(**options)
            if as_json:
                click.echo(json.dumps(report, indent=1))
            elif isinstance(show, str):
                getattr(_module("commands.tables"), show)(report)
            else:
                click.echo(show(report))
            if plot:
                getattr(plots, str(show))(report, plot)
            if report.get("ok") is False:
                sys.exit(1)

        return reporting

    return decorate


def _picture(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{path} is not a .png, .svg or .pdf file.")
    return path


_target = click.option(
    "--target",
    default="cpu",
    show_default=True,
    help="cpu, x86-64-v2|v3|v4, aarch64, cuda, sm_75 to sm_120, or a GPU name such as h100.",
)
_records = click.option(
    "--records", type=_PATH, metavar="FILE", help="A record file, in place of your own."
)
_plot = click.option(
    "--plot", type=_PATH, metavar="FILE", callback=_picture, help="Draw the result."
)
_artifact = click.argument("folder", metavar="[DIR]", type=_PATH, required=False)


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples(
        "build --model qwen3.5 --dtype bfloat16 --out kernels", "compare kernels", "bench kernels"
    ),
)
@click.version_option(__version__, prog_name="convsmith")
def main() -> None:
    """Generate, tune and check causal convolution kernels for CPU and CUDA."""


@main.command(
    epilog=_examples(
        "build --model qwen3.5 --target h100 --out kernels",
        "build --fuse 'c * conv(b * x)' --width 3 --target h100 --add --out kernels",
    )
)
@_selects
@_target
@click.option("--tune", "seconds", type=_Seconds(), help="Search for this long first.")
@_records
@click.option(
    "--out", type=_PATH, metavar="DIR", help="Where the artifact goes; by default, the cache."
)
@click.option("--add", is_flag=True, help="Keep the kernels that DIR already has.")
@_reports("artifact")
def build(**options: Any) -> Any:
    """Build kernels into an artifact."""
    return _module("commands.building").build(**options)


@main.command(
    epilog=_examples(
        "tune --model qwen3.5 --op forward --dtype bfloat16 --budget 300",
        "tune --target h100 --op forward --estimate",
    )
)
@_selects
@_target
@click.option("--budget", type=_Seconds(), help="Time for all kernels together.")
@click.option("--trials", type=_COUNT, help="New trials for each kernel; 24 without a budget.")
@_records
@click.option(
    "--rpc", callback=_not_empty, metavar="HOST:PORT", help="Measure on this tracker's workers."
)
@click.option("--estimate", is_flag=True, help="For a GPU: rank by the cost model, with no GPU.")
@_plot
@_reports("tune")
def tune(**options: Any) -> Any:
    """Search for faster schedules, and keep them as records."""
    return _module("commands.tuning").tune(**options)


@main.command(epilog=_examples("compare kernels", "compare --target h100 --op update --emulate"))
@_artifact
@_selects
@_target
@click.option(
    "--input",
    "source",
    type=_PATH,
    metavar="FILE",
    help="Your x, weight and bias, as .safetensors or .npz.",
)
@click.option("--emulate", is_flag=True, help="Run a GPU kernel's PTX on the host.")
@click.option("--scalar", is_flag=True, help="Compare with the unscheduled kernel instead.")
@_plot
@_reports("compare")
def compare(**options: Any) -> Any:
    """Check kernels against the float64 reference."""
    return _module("commands.checking").compare(**options)


@main.command(
    epilog=_examples(
        "bench kernels --model qwen3.5", "bench --suite sweep --op forward --plot sweep.png"
    )
)
@_artifact
@_selects
@_target
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    help="By default all; the longer suites run on one too.",
)
@click.option(
    "--suite",
    type=click.Choice(["quick", "headline", "goals", "full", "sweep"], False),
    default="quick",
    help="quick takes a minute; headline is the README's; goals has every kind of call; "
    "full has every preset; "
    "sweep looks for slow sizes.",
    show_default=True,
)
@click.option("--tvm", is_flag=True, help="Also time the definitions under TVM's own schedules.")
@click.option("--tvm-trials", type=_COUNT, help="The length of TVM's search; 32 with --tvm alone.")
@_plot
@_reports("bench")
def bench(**options: Any) -> Any:
    """Time kernels beside a plain copy, PyTorch and other peers."""
    asked = {"suite": options["suite"], "path": options["folder"] and str(options["folder"])}
    return _module("commands.checking").bench(**options) | asked


@main.command(
    epilog=_examples(
        "inspect kernels --op forward --show definition",
        "inspect gpu-kernels --show cost --call speculative",
    )
)
@click.argument("folder", metavar="DIR", type=_PATH)
@_selects
@click.option(
    "--show",
    type=click.Choice(["definition", "tir", "schedule", "source", "asm", "cost"], False),
    help="TensorIR before or after scheduling, the knobs, the code, or a GPU kernel's counts.",
)
@click.option("--length", type=click.IntRange(1), help="Of the sequences that --show cost counts.")
@click.option(
    "--call", type=click.Choice([*CALLS], False), help="The call that --show cost counts."
)
@_reports("artifact")
def inspect(**options: Any) -> Any:
    """Describe an artifact, or show its kernels' code or cost."""
    return _module("commands.building").inspect(**options)


@main.command(hidden=True)
@click.argument("folder", metavar="DIR", type=_PATH)
@_selects
@_target
@click.option(
    "--show", type=click.Choice(["tir", "source", "asm"], False), default="asm", show_default=True
)
@click.option("--update", is_flag=True, help="Replace the kept listings.")
@_reports(
    lambda r: "\n".join(f"{k['state']}: {k['name']}\n{k['diff']}".rstrip() for k in r["kernels"])
)
def snapshot(**options: Any) -> Any:
    """Keep the generated code in DIR; on a later run, show how it has changed."""
    return _module("commands.building").snapshot(**options)


@main.command(epilog=_examples("wheel kernels --out dist"))
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option("--out", type=_PATH, metavar="FOLDER", required=True, help="Where the wheel goes.")
@click.option("--name", callback=_not_empty, help="[default: convsmith-kernels-TARGET]")
@_reports("Packed {kernels} kernel(s) for {target} into {path}".format_map)
def wheel(**options: Any) -> Any:
    """Pack an artifact as a wheel. Once it is installed, every call finds its kernels."""
    return _module("commands.building").wheel(**options)


@main.group()
def records() -> None:
    """The schedules that `tune` has found."""


_any_target = click.option("--target", callback=_not_empty, help="[default: all]")


@records.command("list", epilog=_examples("records list --op forward"))
@_selects
@_any_target
@_records
@_reports("records")
def records_list(**options: Any) -> Any:
    """List your records."""
    return _module("commands.tuning").records_list(**options)


@records.command("remove", epilog=_examples("records remove --op forward --dtype bfloat16"))
@_selects
@_any_target
@_records
@click.option("--all", "everything", is_flag=True, help="Needed where no flag selects any.")
@_reports("Removed {removed} record(s) from {path}".format_map)
def records_remove(**options: Any) -> Any:
    """Remove records, so that builds go back to the shipped schedules."""
    return _module("commands.tuning").records_remove(**options)


@main.group()
def cache() -> None:
    """The kernels built so far."""


@cache.command("list")
@_reports("cache")
def cache_list() -> Any:
    """List the cached kernels."""
    return _module("commands.building").cache_list()


@cache.command("clear")
@_reports("Removed {removed} kernel(s) from {path}".format_map)
def cache_clear() -> Any:
    """Remove the cached kernels. Tuning records stay."""
    return _module("commands.building").cache_clear()


@main.group()
def kit() -> None:
    """Tune on a machine that has no compiler."""


@kit.command("export", epilog=_examples("kit export --target h100 --wheels 3.12 --out kit"))
@_selects
@_target
@click.option("--out", type=_PATH, metavar="DIR", required=True, help="Where the kit goes.")
@click.option(
    "--candidates",
    "--trials",
    type=_COUNT,
    default=16,
    show_default=True,
    help="For each kernel.",
)
@click.option(
    "--wheels",
    callback=_not_empty,
    metavar="PYTHON",
    help="Add the packages for this version, such as 3.12.",
)
@_reports("Wrote {candidates} candidates ({bytes} bytes) for {target} to {path}".format_map)
def kit_export(**options: Any) -> Any:
    """Compile candidates into a folder."""
    return _module("commands.kits").kit_export(**options)


@kit.command("measure", epilog=_examples("kit measure kit --full"))
@click.argument("folder", metavar="KIT", type=_PATH)
@click.option("--out", type=_PATH, metavar="FILE", help="By default, results.json in the kit.")
@click.option("--budget", type=_Seconds(), default=360, show_default=True, help="For tuning.")
@click.option("--full", is_flag=True, help="Run every stage, and keep a report to resume from.")
@click.option(
    "--stage",
    "stages",
    multiple=True,
    type=click.Choice(["compare", "pytorch", "tune", "bench", "sanitizer"], False),
    help="Run only these stages.",
)
@click.option("--limit", type=_Seconds(), help="For all stages; by default, the budget plus 150.")
@click.option("--restart", is_flag=True, help="Forget the earlier report.")
@_reports(lambda report: _module("commands.kits").summary(report))
def kit_measure(**options: Any) -> Any:
    """Check and time a kit's candidates on this machine."""
    return _module("commands.kits").kit_measure(**options)


@kit.command("import", epilog=_examples("kit import kit"))
@click.argument("source", metavar="KIT_OR_RESULTS", type=_PATH)
@_records
@_reports("Added {imported} record(s) to {records}".format_map)
def kit_import(**options: Any) -> Any:
    """Add a measured kit's results to your records."""
    return _module("commands.kits").kit_import(**options)


@main.command(epilog=_examples("worker --rpc 127.0.0.1:9190 --target cuda"))
@click.option("--rpc", callback=_not_empty, metavar="HOST:PORT", required=True, help="The tracker.")
@click.option(
    "--host",
    callback=_not_empty,
    default="127.0.0.1",
    show_default=True,
    help="Listen here. There is no authentication.",
)
@_target
def worker(**options: Any) -> None:
    """Measure candidates for `tune --rpc`, until stopped."""
    _module("commands.tuning").worker(**options)


@main.command("compile", hidden=True)
@click.argument("request")
def compile_kernel(request: str) -> None:
    """Build one kernel for the environment that names this one in CONVSMITH_COMPILER."""
    click.echo(_module("artifacts.builder").serve_request(request))


if __name__ == "__main__":
    main()
