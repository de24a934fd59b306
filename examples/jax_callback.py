"""The convolution and its gradient under `jax.jit` and `jax.grad`, through a callback."""

import jax
import jax.numpy as jnp
import numpy as np

import convsmith

kernels = convsmith.load()


def like(*arrays):
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def run_forward(*arrays):
    return (kernels.forward(*map(np.asarray, arrays), activation="silu"),)


def run_backward(*arrays):
    return tuple(kernels.backward(*map(np.asarray, arrays), activation="silu")[:3])


@jax.custom_vjp
def conv_silu(x, weight, bias):
    """x is (B, D, L), weight (D, W) and bias (D,)."""
    return jax.pure_callback(run_forward, like(x), x, weight, bias)[0]


conv_silu.defvjp(
    lambda *inputs: (conv_silu(*inputs), inputs),
    lambda inputs, dout: jax.pure_callback(run_backward, like(*inputs), *inputs, dout),
)


def in_jax(x, weight, bias):
    width, length = weight.shape[1], x.shape[2]
    padded = jnp.pad(x, ((0, 0), (0, 0), (width - 1, 0)))
    taps = (weight[:, k, None] * padded[..., k : k + length] for k in range(width))
    return jax.nn.silu(sum(taps) + bias[:, None])


def loss_and_gradients(layer, inputs):
    step = jax.jit(jax.value_and_grad(lambda *given: (layer(*given) ** 2).mean(), (0, 1, 2)))
    return jax.tree.leaves(step(*inputs))


if __name__ == "__main__":
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in [(2, 64, 100), (64, 4), (64,)]]
    ours, theirs = (loss_and_gradients(layer, inputs) for layer in (conv_silu, in_jax))
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)
    print(f"The loss is {ours[0]:.4f}. It and its three gradients agree with JAX's own.")
