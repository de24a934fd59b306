"""The calls that engines and trainers really make, by the names that `--call` takes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class NamedCall:
    """`options` are those of a `verify.cases.Case`, besides SiLU and a bias."""

    model: str
    ops: tuple[str, ...]
    batch: int
    channels: int
    length: int
    options: str = ""
    # The channels of the projection that x is a slice of.
    pitch: int | None = None


def _served(requests: int, length: int, options: str, pool: str = "transposed") -> NamedCall:
    """vLLM's pool is transposed, so that its channels are adjacent."""
    usual = f"slots all_live shortest {pool}"
    return NamedCall(
        "qwen3-next", ("serving",), requests, 8192, length, f"{usual} {options}", pitch=12288
    )


def _trained(options: str) -> NamedCall:
    return NamedCall("mamba2-2.7b", ("forward", "backward"), 1, 5376, 2048, options)


CALLS = {
    "decode": _served(128, 1, ""),
    "ragged-decode": _served(128, 1, "ragged even"),
    "speculative": _served(128, 4, "ragged even drafts"),
    # SGLang's, whose pool and windows have each channel's columns adjacent.
    "drafts": _served(32, 4, "tree windows", pool=""),
    "sglang-decode": _served(128, 1, "", pool=""),
    "sglang-mixed": _served(201, 1848, "ragged one_long", pool=""),
    "sglang-prompts": _served(64, 32, "ragged even", pool=""),
    "sglang-chains": _served(32, 4, "windows", pool=""),
    "kimi-drafts": _served(32, 4, "windows"),
    "prefill": _served(1, 2048, "ragged even"),
    # 200 single tokens, and one long request.
    "mixed": _served(201, 1848, "ragged one_long"),
    "plain": _trained(""),
    "packed": _trained("seq_idx regular"),
    "states": _trained("initial final"),
}
