"""The options and the reporting that several commands of `cli.py` share."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..core.presets import PRESETS, Model

Command = Callable[..., Any]
# What a command returns: the document that `--json` prints.
Report = dict[str, Any]
STAGES = ("compare", "headline", "pytorch", "tune", "bench", "sanitizer")
# Of candidates for one kernel. So many take hours to compile.
COUNT = click.IntRange(1, 10_000)


class Seconds(click.ParamType):  # type: ignore[type-arg]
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
        not_empty(ctx, param, value)
        try:
            with contextlib.suppress(FileNotFoundError):
                Path(value).stat()
        except OSError as error:
            self.fail(f"{value}: {error.strerror}.", param, ctx)
        return super().convert(value, param, ctx)


PATH = _Path(path_type=Path)


def not_empty(
    ctx: click.Context | None, param: click.Parameter | None, text: str | None
) -> str | None:
    # An unset shell variable gives this. It would pass for no value, or for the current folder.
    if text == "":
        raise click.BadParameter("it is empty.", ctx, param)
    return text


def sizes(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in re.split("[xX,\N{MULTIPLICATION SIGN}]", text)]
    if len(parts) != 3 or not all(part.isdecimal() and int(part) for part in parts):
        raise click.BadParameter(f"{text!r} is not three positive sizes, such as 1x1024x8192.")
    return tuple(map(int, parts))


def examples(*lines: str) -> str:
    """The end of a command's help. The backspace stops click from joining the lines."""
    return "\b\nExamples:\n" + "\n".join(f"  convsmith {line}" for line in lines)


def _read_model(config: Path, settings: dict[str, Any]) -> Model:
    from ..compat._model_layers import read_model

    return read_model(config, settings)


def selects(command: Command) -> Command:
    @click.option(
        "--model",
        callback=not_empty,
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
        from ..core.selection import Selection

        names = "model", "op", "dtype", "width", "layout", "fuse", "spec"
        flags = {name: options.pop(name) for name in names}
        return command(selection=Selection.parse(**flags, read_model=_read_model), **options)

    return selecting


def reports(
    show: str | Callable[[], Callable[[Report], None]],
    draw: Callable[[], Callable[[Report, Path], None]] | None = None,
) -> Callable[[Command], Command]:
    """Add `--json`, and with `draw`, `--plot`. A wrong result exits with 1.

    `show` is a line for the report to fill in. Otherwise it gives the function that prints, as
    `draw` gives the one that draws, so that their modules are imported only when needed.
    """

    def decorate(command: Command) -> Command:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
        @functools.wraps(command)
        def reporting(as_json: bool, plot: Path | None = None, **options: Any) -> None:
            # Before the work, so that a missing Matplotlib does not waste it.
            save = draw() if draw and plot else None
            report = command(**options)
            if as_json:
                click.echo(json.dumps(report, indent=1))
            elif isinstance(show, str):
                click.echo(show.format_map(report))
            else:
                show()(report)
            if save and plot:
                save(report, plot)
            if report.get("ok") is False:
                sys.exit(1)

        return _plot_option(reporting) if draw else reporting

    return decorate


def _picture(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{path} is not a .png, .svg or .pdf file.")
    return path


target_option = click.option(
    "--target",
    default="cpu",
    show_default=True,
    help="cpu, x86-64-v2|v3|v4, aarch64, cuda, sm_75 to sm_121, or a GPU name such as h100.",
)
records_option = click.option(
    "--records", type=PATH, metavar="FILE", help="A record file, in place of your own."
)
_plot_option = click.option(
    "--plot", type=PATH, metavar="FILE", callback=_picture, help="Draw the result."
)
artifact_argument = click.argument("folder", metavar="[DIR]", type=PATH, required=False)
