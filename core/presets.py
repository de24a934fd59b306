"""Which model: the named presets, and the convolution that a Hugging Face config describes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .documents import read_json
from .errors import InvalidValueError
from .spec import MAX_WIDTH, whole


class Layer(NamedTuple):
    """A kind of convolution that a patched model calls. With per-token taps, its x is float32."""

    width: int
    dilation: int = 1
    fuse: str | None = None


@dataclass(frozen=True)
class Model:
    """`row` is the channel-last row length, where x is a slice of a wider projection."""

    name: str
    channels: int
    width: int = 4
    silu: bool = True
    bias: bool = True
    row: int | None = None
    # mamba_ssm passes this model's x channel-first.
    channel_first: bool = False
    # All its convolutions, unless it has only the plain one of that width.
    layers: tuple[Layer, ...] = ()


# Describes the model of a config.json whose family has no row here.
ReadModel = Callable[[Path, dict[str, Any]], Model]


PRESETS = {
    model.name: model
    for model in (
        Model("mamba-130m", 1536, row=3072, channel_first=True),
        Model("mamba-2.8b", 5120, row=10240, channel_first=True),
        Model("mamba2-130m", 1792, row=3352),
        Model("mamba2-2.7b", 5376, row=10576),
        Model("jamba", 8192, row=16384),
        Model("nemotron-h", 10240, row=18560),
        Model("granite-4-h", 1792, row=3376),
        Model("lfm2", 2048, width=3, silu=False, bias=False),
        Model("qwen3.5", 6144, bias=False),
        Model("qwen3-next", 8192, bias=False),
    )
}

# Reads a size from the config, or gives the default that transformers has for it.
_Size = Callable[[str, int], int]


@dataclass(frozen=True)
class _Family:
    channels: Callable[[_Size], int]
    width: tuple[str, int]
    bias: tuple[str, bool]
    # The key that names it, or whether it is always SiLU.
    activation: str | bool = "hidden_act"
    # Each legacy key, and the one that it overrides.
    legacy: tuple[tuple[str, str], ...] = ()


def _mamba(size: _Size) -> int:
    return size("intermediate_size", size("expand", 2) * size("hidden_size", 768))


def _mamba2(size: _Size) -> int:
    return size("expand", 2) * size("hidden_size", 4096) + 2 * size("n_groups", 8) * size(
        "state_size", 128
    )


def _jamba(size: _Size) -> int:
    return size("mamba_expand", 2) * size("hidden_size", 4096)


def _bamba(size: _Size) -> int:
    return _jamba(size) + 2 * size("mamba_n_groups", 1) * size("mamba_d_state", 256)


def _zamba2(size: _Size) -> int:
    inner = size("mamba_expand", 2) * size("hidden_size", 2560)
    return inner + 2 * size("mamba_ngroups", 1) * size("mamba_d_state", 64)


def _nemotron(size: _Size) -> int:
    groups = size("n_groups", 8)
    return size("mamba_num_heads", 128) * size("mamba_head_dim", 64) + 2 * groups * size(
        "ssm_state_size", 128
    )


def _qwen(size: _Size) -> int:
    keys = size("linear_num_key_heads", 16) * size("linear_key_head_dim", 128)
    return 2 * keys + size("linear_num_value_heads", 32) * size("linear_value_head_dim", 128)


def _mamba_ssm(size: _Size) -> int:
    return size("expand", 2) * size("d_model", 2560)


def _mamba2_ssm(size: _Size) -> int:
    return size("d_ssm", _mamba_ssm(size)) + 2 * size("ngroups", 1) * size("d_state", 128)


_SSM = ("d_conv", 4), ("conv_bias", True)
_PLAIN = ("conv_kernel", 4), ("use_conv_bias", True)
_HYBRID = ("mamba_d_conv", 4), ("mamba_conv_bias", True)
_LFM2 = ("conv_L_cache", 3), ("conv_bias", False)
_NEMOTRON_LEGACY = (
    ("mamba_n_groups", "n_groups"),
    ("mamba_d_conv", "conv_kernel"),
    ("mamba_conv_bias", "use_conv_bias"),
)
# These need no transformers, which takes seconds to import and may not be installed.
_FAMILIES = {
    **dict.fromkeys(("mamba", "falcon_mamba"), _Family(_mamba, *_PLAIN)),
    "mamba2": _Family(_mamba2, *_PLAIN),
    "mamba_ssm Mamba1": _Family(_mamba_ssm, *_SSM),
    "mamba_ssm Mamba2": _Family(_mamba2_ssm, *_SSM),
    "jamba": _Family(_jamba, *_HYBRID),
    **dict.fromkeys(("bamba", "granitemoehybrid"), _Family(_bamba, *_HYBRID)),
    "nemotron_h": _Family(_nemotron, *_PLAIN, "mamba_hidden_act", _NEMOTRON_LEGACY),
    "zamba2": _Family(_zamba2, _HYBRID[0], ("", True), activation=True),
    "lfm2": _Family(lambda size: size("hidden_size", 2560), *_LFM2, activation=False),
    "lfm2_moe": _Family(lambda size: size("hidden_size", 2048), *_LFM2, activation=False),
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        _Family(_qwen, ("linear_conv_kernel_dim", 4), ("", False)),
    ),
}


def _from_config(path: Path, read_model: ReadModel | None) -> Model:
    outer = read_json(path, "model config")
    if not isinstance(outer, dict):
        raise InvalidValueError(f"{path} holds a {type(outer).__name__}; expected a JSON object.")
    nested = outer.get("text_config")
    config: Mapping[str, Any] = outer | nested if isinstance(nested, dict) else outer
    kind = config.get("model_type")
    if kind is None and "d_model" in config and isinstance(ssm := config.get("ssm_cfg", {}), dict):
        config = {key: value for key, value in {**config, **ssm}.items() if value is not None}
        kind = f"mamba_ssm {ssm.get('layer', 'Mamba1')}"
    elif isinstance(kind, str) and kind not in _FAMILIES and read_model:
        return read_model(path, outer)
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise InvalidValueError(
            f"{path} has model_type {kind!r}; expected one of {', '.join(_FAMILIES)}."
        )
    family = _FAMILIES[kind]
    config = {**config, **{new: config[old] for old, new in family.legacy if old in config}}
    silu = family.activation
    if isinstance(silu, str):
        silu = str(config.get(silu, "silu")).strip().lower() in ("silu", "swish")

    def size(key: str, default: int, high: int | None = None) -> int:
        value = config.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return whole(f"{key} in {path}", value, 1, high)

    return Model(
        kind,
        family.channels(size),
        size(*family.width, MAX_WIDTH),
        silu,
        bool(config.get(*family.bias)),
        channel_first=kind == "mamba_ssm Mamba1",
    )


def find_model(name: str, read_model: ReadModel | None = None) -> Model:
    """A preset, a config.json, or the folder that holds one."""
    if preset := PRESETS.get(name.lower().replace("_", "-")):
        return preset
    path = Path(os.path.expanduser(name))
    # Unlike pathlib's, these two do not raise on an unknown user or an overlong name.
    if not (name and os.path.exists(path)):
        raise InvalidValueError(
            f"model is {name!r}; expected a config.json, its folder, or one of "
            f"{', '.join(PRESETS)}."
        )
    return _from_config(path / "config.json" if path.is_dir() else path, read_model)
