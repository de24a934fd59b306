"""Serve three small random models with a real vLLM, stock and with the plugin, and compare tokens.

Run it in vLLM's environment, with convsmith-slim installed: `make vllm` does that for a CPU.
"""

import json
import os
import subprocess
import sys
import tempfile

import torch
import transformers

SIZES = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2}
ATTENTION = {"intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
CONFIGS = {
    "Mamba2": {"num_heads": 4, "head_dim": 64, "state_size": 32, "n_groups": 1, "chunk_size": 16},
    "Lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "Qwen3Next": ATTENTION
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "mlp_only_layers": [0, 1],
    }
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
# The longest takes several chunks of prefill.
PROMPTS = [[(7 * i + n) % 200 + 3 for i in range(n)] for n in (1, 5, 70)]


def save(family: str, folder: str) -> None:
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        **SIZES, **CONFIGS[family], initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)


def serve(folder: str) -> None:
    import vllm

    limits = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    engine = vllm.LLM(
        folder, dtype="float32", skip_tokenizer_init=True, enforce_eager=True, **limits
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    with torch.profiler.profile() as profile:
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling)
    calls = sum("convsmith::" in event.name for event in profile.events())
    print("RESULT", json.dumps([calls, [[*each.outputs[0].token_ids] for each in outputs]]))


def served(folder: str, plugin: str) -> list:
    variables = {"CONVSMITH_ENGINES": plugin, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, folder]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    if "RESULT" not in done.stdout:
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])
    print(*(line for line in done.stderr.splitlines() if "convsmith " in line), sep="\n", end="")
    return json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])


def main() -> None:
    for family in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            save(family, folder)
            (_, stock), (calls, ours) = served(folder, "0"), served(folder, "1")
        if not calls or ours != stock:
            sys.exit(f"\n{family}: {calls} calls of convsmith gave {ours}, and stock {stock}.")
        print(f"\n{family}: {calls} calls of convsmith, and the same tokens as stock.")


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
