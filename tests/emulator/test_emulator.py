"""The PTX interpreter, on small kernels whose results follow from the PTX manual."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from convsmith.emulator import driver

LAUNCH = """
import ctypes as c, json, sys
ptx, words, threads, launches = json.load(sys.stdin)
cu, module, kernel, name = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_void_p(), c.c_char_p()
cu.cuCtxSetCurrent(c.c_void_p(1))
if status := cu.cuModuleLoadData(c.byref(module), ptx.encode()):
    cu.cuGetErrorName(status, c.byref(name))
    sys.exit(name.value.decode())
cu.cuModuleGetFunction(c.byref(kernel), module, b"k")
for _ in range(launches):
    address, data = c.c_void_p(), (c.c_uint32 * len(words))(*words)
    cu.cuMemAlloc_v2(c.byref(address), c.c_size_t(c.sizeof(data)))
    c.memmove(address, data, c.sizeof(data))
    parameters = c.byref(c.pointer(address))
    assert not cu.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 64, None, parameters, None)
    c.memmove(data, address, c.sizeof(data))
    print(list(data))
"""
KERNEL = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
.visible .entry k(.param .u64 data) {
  .reg .b32 %r<8>, t, s, u; .reg .b64 mine, w; .reg .b16 h, g; .reg .pred p;
  .shared .align 16 .b8 tile[1024];
  ld.param.u64 mine, [data]; mov.u32 t, %tid.x; mad.wide.u32 mine, t, 32, mine;
  mov.u32 s, tile; mad.lo.u32 s, t, 16, s;
  ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [mine]; ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [mine+16];
  BODY;
  st.global.v4.b32 [mine], {%r0, %r1, %r2, %r3}; st.global.v4.b32 [mine+16], {%r4, %r5, %r6, %r7};
}
"""
LANES = np.arange(32)
UNDEFINED = 0xFFFFFFFF


def launch(body, *columns, threads=32, launches=1):
    """Each thread has its item of the nth column in %rn, and its own 16 bytes of `tile` at s."""
    words = np.zeros((threads, 8), np.uint32)
    for i, column in enumerate(map(np.asarray, columns)):
        words[:, i] = column.astype("f").view("u4") if column.dtype.kind == "f" else column
    return subprocess.run(
        [sys.executable, "-S", "-c", LAUNCH],
        input=json.dumps([KERNEL.replace("BODY", body), words.ravel().tolist(), threads, launches]),
        env=os.environ | driver.environment(),
        capture_output=True,
        text=True,
        check=False,
    )


def registers(body, *columns, **options):
    """By launch, register and thread."""
    done = launch(body, *columns, **options)
    assert done.returncode == 0, done.stderr
    results = np.array([json.loads(line) for line in done.stdout.splitlines()], np.uint32)
    return results.reshape(len(results), -1, 8).mT


@pytest.mark.parametrize(
    ("body", "inputs", "result"),
    [
        ("mul.hi.s32 %r0, %r0, 3", [0x80000000], 0xFFFFFFFE),
        ("mul.hi.u32 %r0, %r0, 3", [0x80000000], 1),
        ("mul.wide.s32 w, %r0, -4; mov.b64 {_, %r0}, w", [1 << 30], 0xFFFFFFFF),
        ("div.s32 %r0, %r0, 2", [2**32 - 7], 2**32 - 3),
        ("rem.s32 %r0, %r0, 4", [2**32 - 7], 2**32 - 3),
        ("shr.s32 %r0, %r0, 40", [0x80000000], 0xFFFFFFFF),
        ("shl.b32 %r0, %r0, 1; shr.u32 %r0, %r0, 1", [0xC0000000], 0x40000000),
        ("min.u32 %r0, %r0, 5", [0xFFFFFFFF], 5),
        ("min.s32 %r0, %r0, 5", [0xFFFFFFFF], 0xFFFFFFFF),
        ("prmt.b32 %r0, %r0, %r1, 0x7B50", [0x83221100, 0x77665544], 0x77FF5500),
        ("shf.r.wrap.b32 %r0, %r0, %r1, 48", [0x33221100, 0x77665544], 0x55443322),
        ("shf.l.clamp.b32 %r0, %r0, %r1, 48", [0x33221100, 0x77665544], 0x33221100),
        ("bfe.s32 %r0, %r0, 4, 4", [0xA0], 0xFFFFFFFA),
        ("bfi.b32 %r0, %r1, %r0, 8, 4", [0xFFFF, 0x12], 0xF2FF),
        ("lop3.b32 %r0, %r0, %r1, %r2, 0xCA", [0xF0, 0xCC, 0xAA], 0xCA),
        ("cvt.s32.s8 %r0, %r0", [0x180], 0xFFFFFF80),
        ("cvt.rzi.s32.f32 %r0, %r0", [-1e20], 0x80000000),
        ("cvt.rmi.f32.f32 %r0, %r0", [-1.5], 0xC0000000),
        ("cvt.rn.bf16x2.f32 %r0, %r0, %r1", [1.0, -2.0], 0x3F80C000),
        ("fma.rn.f32 %r0, %r0, %r0, %r1", [1 + 2.0**-12, -1 - 2.0**-11], 0x33800000),
        ("add.rp.f32 %r0, %r0, %r1", [1.0, 1e-20], 0x3F800001),
        ("fma.rn.bf16x2 %r0, %r0, %r0, %r1", [0x40004040, 0x3F80BF80], 0x40A04100),
        ("mul.f32 %r0, %r0, 0.5", [2.0**-126], 0x00400000),
        ("mul.ftz.f32 %r0, %r0, 0.5", [2.0**-126], 0),
        ("max.f32 %r0, %r0, %r1", [np.nan, 1.0], 0x3F800000),
        ("max.NaN.f32 %r0, %r0, %r1", [np.nan, 1.0], 0x7FFFFFFF),
        ("min.f32 %r0, %r0, %r1", [0.0, -0.0], 0x80000000),
        ("setp.ne.f32 p, %r0, %r0; selp.u32 %r0, 1, 2, p", [np.nan], 2),
        ("setp.geu.f32 p, %r0, %r0; @p mov.u32 %r0, 1; @!p mov.u32 %r0, 2", [np.nan], 1),
        ("ex2.approx.ftz.f32 %r0, %r0", [-130.0], 0),
        ("div.approx.f32 %r0, %r0, %r1", [1.0, 2.0**127], 0),
        ("div.approx.f32 %r0, %r0, %r1", [0x40490FDB, 1.0], 0x40490FDB),
        ("st.shared.b32 [dynamic+60], 7; ld.shared.b32 %r0, [dynamic+60]", [], 7),
        ("ld.shared.b32 %r0, [s]", [], UNDEFINED),
    ],
)
def test_an_instruction(body, inputs, result):
    assert set(registers(body, *inputs)[0, 0].tolist()) == {result}


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_16_bit_floats_round_to_nearest_even(name, dtype):
    # Ties and their neighbours, in every binade.
    rng = np.random.default_rng(0)
    exponents = rng.integers(*((100, 145) if name == "f16" else (0, 255)), 1024)
    dropped = 12 if name == "f16" else 15
    bits = exponents << 23 | rng.integers(0, 2**23, 1024) >> dropped << dropped
    values = (bits + rng.integers(0, 2, 1024)).astype("u4").view("f") * (-1) ** np.arange(1024)
    body = f"cvt.rn.{name}.f32 h, %r0; cvt.f32.{name} %r0, h"
    with np.errstate(over="ignore"):
        want = values.astype(dtype).astype("f")
    assert registers(body, values, threads=1024)[0, 0].tolist() == want.view("u4").tolist()


@pytest.mark.parametrize(
    ("name", "exact", "bound"),
    [("ex2", np.exp2, 2**-22), ("rcp", np.reciprocal, 2**-23), ("tanh", np.tanh, 2**-11)],
)
def test_approximations_err_up_to_their_bounds(name, exact, bound):
    values = np.linspace(0.1, 3, 1024, dtype="f")
    got = registers(f"{name}.approx.f32 %r0, %r0", values, threads=1024)[0, 0].view("f")
    errors = got / exact(values.astype("d")) - 1
    assert -bound <= errors.min() < -0.6 * bound
    assert 0.6 * bound < errors.max() <= bound


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("shfl.sync.up.b32 %r0, t, 3, 0, -1", np.where(LANES < 3, LANES, LANES - 3)),
        ("shfl.sync.down.b32 %r0, t, 1, 0x181F, -1", np.where(LANES % 8 < 7, LANES + 1, LANES)),
        ("shfl.sync.bfly.b32 %r0, t, 5, 31, -1", LANES ^ 5),
        ("shfl.sync.idx.b32 %r0, t, 2, 0x101F, -1", LANES // 16 * 16 + 2),
        ("shfl.sync.up.b32 u|p, t, 3, 0, -1; selp.u32 %r0, 1, 0, p", LANES >= 3),
        ("setp.lt.u32 p, t, 5; vote.sync.ballot.b32 %r0, p, -1", [31] * 32),
        ("setp.lt.u32 p, t, 5; vote.sync.all.pred p, p, -1; selp.u32 %r0, 1, 2, p", [2] * 32),
        ("setp.lt.u32 p, t, 4; @p activemask.b32 %r0", (LANES < 4) * 15),
        ("setp.lt.u32 p, t, 4; @p bra L; mov.u32 u, 0; L: activemask.b32 %r0", [2**32 - 1] * 32),
        # Lanes leave the loop at different times, and meet again.
        (
            "L: add.u32 %r1, %r1, 1; setp.le.u32 p, %r1, t; @p bra L;"
            "shfl.sync.bfly.b32 %r0, %r1, 31, 31, -1",
            32 - LANES,
        ),
    ],
)
def test_lanes_exchange_values(body, result):
    assert registers(body)[0, 0].tolist() == list(result)


def test_a_matrix_product_through_shared_memory():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, (16, n)).astype("f2") for n in (16, 8))
    # Thread t stages one row of an 8 by 8 matrix: four matrices of A, then two of B.
    rows = np.concatenate([a[:, :8], a[:, 8:], b, b])
    body = """
        cp.async.cg.shared.global [s], [mine], 16; cp.async.wait_all; bar.sync 0;
        setp.ge.u32 p, t, 32; @p ret;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [s];
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r4, %r5}, [s+512];
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
            {%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r7, %r7, %r7, %r7}"""
    got = registers(body, *rows.view("u4").T, 0, 0, 0, 0.5, threads=64)[0, :4, :32].view("f")
    want = a.astype("f") @ b.astype("f") + 0.5
    for r in range(4):
        assert got[r].tolist() == want[LANES // 4 + r // 2 * 8, LANES % 4 * 2 + r % 2].tolist()


def test_a_copy_lands_only_when_its_group_is_awaited():
    body = """
        cp.async.ca.shared.global [s], [mine], 8, 4; cp.async.commit_group;
        cp.async.ca.shared.global [s+8], [mine], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [s];
        cp.async.wait_group 0; ld.shared.b32 %r3, [s+8]"""
    assert registers(body, 5, 6)[0, :4, 9].tolist() == [5, 0, UNDEFINED, 5]


@pytest.mark.parametrize(("distance", "barrier"), [(1, "bar.warp.sync -1"), (32, "bar.sync 0")])
def test_a_missing_barrier_spoils_one_of_the_two_orders(distance, barrier):
    body = (
        "st.shared.b32 [s], t; {}; and.b32 u, t, {d}; setp.eq.u32 p, u, 0;"
        "@p ld.shared.b32 %r0, [s+{offset}]"
    )
    for between, seen in ((barrier, {distance}), ("", {distance, UNDEFINED})):
        text = body.format(between, d=distance, offset=16 * distance)
        assert set(registers(text, threads=64, launches=2)[:, 0, 0].tolist()) == seen


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r0, [mine+32]", "outside every tensor, at line 12"),
        ("ld.global.v2.b32 {%r0, %r1}, [mine+4]", "misaligned"),
        ("st.shared.b32 [tile+1024], t", "outside its shared"),
        ("ld.shared.b32 %r0, [tile+-4]", "outside its shared"),
        ("ld.shared.b32 %r0, [dynamic+64]", "outside its shared"),
        ("div.u32 %r0, 1, t", "divided by zero"),
        ("setp.lt.u32 p, t, 32; @p bar.sync 0", "Only some threads of a block"),
        ("setp.lt.u32 p, t, 5; @p bar.sync 0; @!p bar.sync 0", "Only some threads of a warp"),
        (
            "setp.lt.u32 p, t, 5; @p ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [s]",
            "Only some lanes",
        ),
        ("shfl.sync.bfly.b32 %r0, t, 1, 31, 0xFFFF", "missing from its own member mask"),
        ("atom.global.add.u32 %r0, [mine], 1", "does not know: this instruction (atom"),
        ("add.sat.s32 %r0, %r0, 1", "does not know: the modifier sat"),
        ("mov.u32 %r0, %clock", "does not know: the name '%clock'"),
    ],
)
def test_a_fault_is_named(body, message):
    done = launch(body, threads=64)
    assert done.returncode
    assert message in done.stderr
