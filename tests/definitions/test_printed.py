"""Each definition as it prints. Templates do by their own loops what some of these blocks say.

So whoever changes a definition sees the diff here, changes the templates to match, and then runs
`make quick ARGS=--accept-definitions`. `test_definitions.py` compares the two on the edge cases.
"""

import difflib
import re
from pathlib import Path

import pytest

from convsmith.core.spec import DENSE_OPS, OPS, Geometry, Spec
from convsmith.schedules import catalog

GEOMETRY = Geometry.of(4, 6, (2, 3), stride=2, padding=1, dilation=(1, 2), groups=2)
# Every kind of operand, on both sides of the convolution; a sum; and parts.
FORMULA = "p, q = split(conv(x * a * m[t], w[t, h, -k]) * g[d], 8, 16); p * sum(p, 4), q + x"
SPECS = {
    **{op: Spec.of(op, width=3, geometry=GEOMETRY if op in DENSE_OPS else None) for op in OPS},
    "forward-formula": Spec.of("forward", "bfloat16", 3, dilation=2, fuse=FORMULA),
    "backward-formula": Spec.of("backward", width=3, fuse=FORMULA, position_gradients=True),
    "backward-ahead": Spec.of("backward", width=3, dilation=2, fuse="conv(x, ahead=1)"),
}


def printed(spec):
    """Without the lines that follow from the others, and with plain integers."""
    text = catalog.definition(spec).function().script()
    text = re.sub(r"T\.int64\((-?\d+)\)", r"\1", text)
    derived = re.compile(r"\s*(#|$|\w+\.(reads|writes)\(|\w+ = \w+\.(sblock_)?alloc_buffer\()")
    return [f"{line}\n" for line in text.splitlines() if not derived.match(line)]


@pytest.mark.parametrize("name", SPECS)
def test_a_definition_says_what_it_said(name, request):
    path, now = Path(__file__).parent / "printed" / f"{name}.txt", printed(SPECS[name])
    if request.config.getoption("--accept-definitions"):
        path.write_text("".join(now))
    diff = "".join(difflib.unified_diff(path.read_text().splitlines(True), now, path.name, "now"))
    if diff:
        pytest.fail(f"{__doc__}\n{diff}", pytrace=False)
