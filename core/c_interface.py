"""The plain C interface: each library's function, and the header that declares an artifact's."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from .backends import Backend
from .signatures import FLAGS, INDEX, NUMBER, Argument, signature
from .spec import STEP_OPS, Spec

HEADER = "convsmith.h"
BANNER = "/* Written by `convsmith build`: the C interface of the libraries in this folder."

# The launcher is compiled with this too. Programs have it built in, so it can never change.
CONTEXT = """\
typedef enum {
  CONVSMITH_OK = 0,
  /* Nothing ran. Call again with a workspace of `workspace_needed` bytes. */
  CONVSMITH_NEEDS_WORKSPACE = 1,
  /* An argument is wrong, and nothing was written. */
  CONVSMITH_INVALID_ARGUMENT = 2,
  /* The driver, the GPU or memory failed. */
  CONVSMITH_MACHINE_ERROR = 3
} ConvsmithStatus;

/* Start from all zeros. Calls that run at the same time need one each. */
typedef struct {
  /* For a GPU: a CUstream or cudaStream_t, and scratch memory on the tensors' device. */
  void *stream, *workspace;
  int64_t workspace_bytes;
  /* Every call sets these two. The error is empty unless the status is 2 or 3. */
  int64_t workspace_needed;
  char error[512];
} ConvsmithContext;
"""

_COMMON = f"""\
#ifndef CONVSMITH_TYPES
#define CONVSMITH_TYPES
#include <stdint.h>

/* These follow DLPack's ABI. To use dlpack.h instead, include it first. */
#ifndef DLPACK_DLPACK_H_
typedef enum {{ kDLCPU = 1, kDLCUDA = 2 }} DLDeviceType;
enum {{ kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 }};
typedef struct {{ DLDeviceType device_type; int32_t device_id; }} DLDevice;
typedef struct {{ uint8_t code, bits; uint16_t lanes; }} DLDataType;
typedef struct {{
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  /* Strides count elements. Null strides mean row-major. */
  int64_t *shape, *strides;
  uint64_t byte_offset;
}} DLTensor;
#endif

{CONTEXT}#endif
"""
_KINDS = {INDEX: "int32 or int64", FLAGS: "bool, int32 or int64"}


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _readable(spec: Spec, backend: Backend) -> str:
    # A step takes any strides, so its layout says nothing.
    stepping = spec.op in STEP_OPS
    name = spec.name.replace(f"-{spec.layout}", "") if stepping else spec.name
    return f"convsmith_{backend.name}_{name.replace('-', '_')}"


def symbol(spec: Spec, backend: Backend) -> str:
    """It changes with the arguments, so that a program and a library that disagree do not link."""
    facts = sorted(spec.tuned_as.to_json().items()), [a.name for a in signature(spec)]
    return f"{_readable(spec, backend)}_{_hash(facts)}"


def soname(spec: Spec, backend: Backend) -> str:
    """The name by which a linked program finds the library. A new build keeps it."""
    return f"lib{symbol(spec, backend)}.so"


def _short_names(specs: Iterable[Spec], backend: Backend) -> dict[str, str]:
    """By symbol, for each kernel whose short name no other wants."""
    names = {symbol(spec, backend): _readable(spec, backend) for spec in specs}
    wanted = Counter(names.values())
    return {name: short for name, short in names.items() if wanted[short] == 1}


def links(libraries: Mapping[Spec, str], backend: Backend) -> dict[str, str]:
    """The stable names of an artifact's libraries, each with its file."""
    short_names, found = _short_names(libraries, backend), {}
    for spec, file in libraries.items():
        found[soname(spec, backend)] = file
        if short := short_names.get(symbol(spec, backend)):
            found[f"lib{short}.so"] = file
    return found


def _comment(text: str) -> str:
    """A formula is the user's text, and must not end the comment or open another."""
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", json.dumps(text)[1:-1]) + " */"


def _member(argument: Argument) -> str:
    if argument.kind == NUMBER:
        return f"  int64_t {argument.name};"
    shape = f"({', '.join(map(str, argument.axes))})"
    notes = [argument.label, shape, _KINDS.get(argument.kind, argument.kind)]
    notes += ["written" * argument.written, "required" * (not argument.optional)]
    return f"  const DLTensor *{argument.name}; {_comment('; '.join(filter(None, notes)))}"


def header(libraries: Mapping[Spec, str], backend: Backend) -> str:
    """`libraries` has each kernel's file. A kernel gets a short name too, if no other wants it."""
    distinct = {symbol(spec, backend): (spec, file) for spec, file in libraries.items()}
    short_names = _short_names(libraries, backend)
    guard = f"CONVSMITH_{_hash(sorted(distinct)).upper()}"
    lines = [BANNER, "   An argument that is left at zero is absent. */", _COMMON]
    lines += [f"#ifndef {guard}", f"#define {guard}", '#ifdef __cplusplus\nextern "C" {\n#endif']
    for name, (spec, file) in distinct.items():
        lines += [
            "",
            _comment(f"Link with -l{short_names.get(name, name)}, which is {file}"),
            _comment(str(spec.to_json())),
        ]
        lines += ["typedef struct {", *map(_member, signature(spec)), f"}} {name}_args;"]
        lines += [f"ConvsmithStatus {name}(\n    const {name}_args *, ConvsmithContext *);"]
        if short := short_names.get(name):
            lines += [f"#define {short} {name}", f"#define {short}_args {name}_args"]
    return "\n".join([*lines, "", "#ifdef __cplusplus\n}\n#endif", "#endif", ""])
