"""The runtime on arrays that are neither NumPy's nor PyTorch's."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tvm_ffi
from support import build_defaults, python

import convsmith
from convsmith.core.spec import Spec
from convsmith.runtime import dlpack
from convsmith.runtime.arrays import library_of
from convsmith.runtime.kernels import kernels

random = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return random.standard_normal(shape).astype(dtype)


def on_cpu(array):
    return jax.device_put(array, jax.devices("cpu")[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_give_jax_arrays(dtype):
    def results(x, weight, bias):
        y, final = kernels.forward(x, weight, bias, activation="silu", return_final_states=True)
        return y, final, *kernels.backward(x, weight, bias, y, initial_states=final)

    arguments = [normal(*shape, dtype=dtype) for shape in [(2, 8, 5), (8, 4), (8,)]]
    for got, want in zip(results(*map(on_cpu, arguments)), results(*arguments), strict=True):
        assert isinstance(got, jax.Array)
        assert got.dtype == want.dtype
        assert np.array_equal(got + 0, want)


def test_a_jax_step_with_a_state_that_can_be_written():
    x, weight, state = on_cpu(normal(2, 8)), on_cpu(normal(8, 4)), normal(2, 8, 3)
    frozen, spare = on_cpu(state.copy()), np.zeros_like(state)
    steps = (
        kernels.update(x, state, weight),
        kernels.update(x, frozen, weight, final_state_out=spare),
    )
    assert all(isinstance(step, jax.Array) for step in steps)
    assert np.array_equal(*steps)
    assert np.array_equal(state[..., -1], x)
    assert np.array_equal(state, spare)


class Foreign:
    """A library of which nothing is known but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def read_only(array):
    array.flags.writeable = False
    return Foreign(array)


@pytest.mark.parametrize("freeze", [on_cpu, read_only])
def test_an_immutable_array_is_read_and_never_written(freeze):
    x, weight = np.ones((1, 8, 3), "f"), np.ones((8, 4), "f")
    frozen = freeze(np.zeros((1, 8, 3), "f"))
    for name, call in {
        "conv_state": lambda: kernels.update(x, frozen, weight),
        "conv_states": lambda: kernels.serving(x, frozen, weight),
        "out": lambda: kernels.forward(x, weight, out=frozen),
        "final_states_out": lambda: kernels.forward(x, weight, final_states_out=frozen),
        "dx": lambda: kernels.backward(x, weight, None, x, out=frozen),
    }.items():
        with pytest.raises(convsmith.Error, match=f"{name} is an immutable"):
            call()
    assert kernels.forward(x, weight, initial_states=frozen)[0, 0].tolist() == [1, 2, 3]


def test_a_traced_jax_value_is_refused():
    with pytest.raises(convsmith.Error, match=r"x is .*Tracer"):
        jax.jit(lambda x: kernels.forward(x, np.ones((8, 4), "f")))(jnp.ones((1, 8, 3)))


def test_tvm_ffi_tensors_give_tvm_ffi_tensors():
    x, weight = normal(2, 5, 8).mT, normal(8, 4)
    y = kernels.forward(tvm_ffi.from_dlpack(x), tvm_ffi.from_dlpack(weight))
    assert isinstance(y, tvm_ffi.Tensor)
    assert np.array_equal(np.from_dlpack(y), kernels.forward(x, weight))


def test_gpu_arrays_of_cupy_and_of_other_libraries(tmp_path):
    """On the emulated driver, with a stand-in that has CuPy's interface over host memory."""
    specs = (Spec.of(op, "bfloat16", 4, "last") for op in ("forward", "backward"))
    build_defaults(tmp_path, "h100", *specs)
    program = """
        import ctypes, sys, types
        import ml_dtypes, numpy as np, convsmith
        from convsmith.runtime.dlpack import describe
        from convsmith.emulator import driver

        driver, current = driver.activate(), [0]

        class Device:
            def __init__(self, id): self.id = id
            def __enter__(self): current.append(self.id)
            def __exit__(self, *_): current.pop()

        class ndarray:
            __module__ = "cupy"
            def __init__(self, host, gpu): self.host, self.device = host, Device(gpu)
            def transpose(self, axes): return ndarray(self.host.transpose(axes), self.device.id)
            def __dlpack_device__(self): return 2, self.device.id
            def __dlpack__(self, stream=None):
                assert stream == -1, "another stream would have to wait"
                return describe(self.host, gpu=self.device.id).__dlpack__()

        streams = {0: 0x10, 1: 0x11}
        sys.modules["cupy"] = types.SimpleNamespace(
            empty=lambda shape, dtype: ndarray(np.empty(shape, dtype), current[-1]),
            cuda=types.SimpleNamespace(
                Device=Device, get_current_stream=lambda: types.SimpleNamespace(ptr=streams[current[-1]])
            ),
        )
        kernels = convsmith.load(sys.argv[1])
        hosts = np.ones((1, 5, 8), "bfloat16").mT, np.ones((8, 4), "bfloat16")
        x, weight = (ndarray(host, 1) for host in hosts)
        for streams[1] in (0x11, 0x12):
            y, dweight = kernels.forward(x, weight), kernels.backward(x, weight, None, x).dweight
            used = (ctypes.c_int.in_dll(driver, f"emulator_{n}").value for n in ("stream", "device"))
            print(y.host[0, 0].tolist(), dweight.host[0].tolist(), y.device.id, *used)
        try:
            kernels.forward(*(describe(host, gpu=1) for host in hosts))
        except convsmith.Error as error:
            print(error)
    """
    first, second, refusal = python(program, tmp_path).splitlines()
    assert first == f"[1.0, 2.0, 3.0, 4.0, 4.0] [2.0, 3.0, 4.0, 5.0] 1 {0x11} 1"
    assert second == first.replace(str(0x11), str(0x12))
    assert refusal.startswith("x is a Tensor on a GPU, whose library cannot allocate")


class Exporter:
    """Gives a versioned DLPack capsule of a NumPy array, with these flags and this device."""

    def __init__(self, array, flags=0, device=1):
        self.array, self.flags, self.device, self.streams = array, flags, device, []

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, max_version, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        struct = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(struct + 24).value = self.flags
        ctypes.c_int32.from_address(struct + 40).value = self.device
        return capsule


def test_a_state_that_is_exported_as_a_copy_is_refused(artifact):
    x, state, weight = np.ones((1, 2), "f"), np.zeros((1, 2, 3), "f"), np.ones((2, 4), "f")
    update = convsmith.load(artifact).update
    with pytest.raises(convsmith.Error, match="conv_state is a Exporter that exports a copy"):
        update(x, Exporter(state, flags=2), weight)
    update(Exporter(x, flags=2), Exporter(state), weight)
    assert state[0, 0].tolist() == [0, 0, 1]


def test_managed_memory_is_on_the_gpu_and_its_producer_is_told_the_stream():
    managed = Exporter(np.ones(2, "f"), device=13)
    library = library_of("x", managed)
    assert library.facts("x", managed).device == "cuda:0"
    library.export("x", managed, False, 0x1234)
    assert managed.streams[-1] == 0x1234
