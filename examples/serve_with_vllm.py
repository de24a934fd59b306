"""Serve three small random models with a real vLLM, stock and with the plugin, and compare tokens.

Run it in vLLM's environment, with convsmith-slim installed: `make vllm` does that for a CPU.
"""

import json
import math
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
    "Lfm2": ATTENTION
    | {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
    "Qwen3Next": ATTENTION
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
    }
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_experts": 2}
    | {
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
}
# In bfloat16, rounding decides between two tokens whose log probabilities are so close.
TIE = 0.1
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
    # vLLM has Gated DeltaNet on a CPU in this dtype alone.
    model.to(torch.bfloat16 if family == "Qwen3Next" else torch.float32).save_pretrained(folder)


def serve(folder: str) -> None:
    import vllm

    limits = {"dtype": transformers.AutoConfig.from_pretrained(folder).dtype}
    limits |= {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    engine = vllm.LLM(folder, skip_tokenizer_init=True, enforce_eager=True, **limits)
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=2
    )
    with torch.profiler.profile() as profile:
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling)
    calls = sum("convsmith::" in event.name for event in profile.events())
    answers = [each.outputs[0] for each in outputs]
    steps = [zip(answer.token_ids, answer.logprobs, strict=True) for answer in answers]
    chosen = [[(token, {t: p.logprob for t, p in top.items()}) for token, top in s] for s in steps]
    print("RESULT", json.dumps([calls, chosen]))


def gap(stock: list, ours: list) -> float | None:
    """Where two answers first differ, how much less likely stock found our token than its own."""
    for (theirs, top), (token, _) in zip(stock, ours, strict=True):
        if token != theirs:
            return top[str(theirs)] - top.get(str(token), -math.inf)
    return None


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
        gaps = [each for each in map(gap, stock, ours) if each is not None]
        print(f"\n{family}: {calls} calls of convsmith. Answers that differ from stock, by: {gaps}")
        if not calls or any(each > TIE * (family == "Qwen3Next") for each in gaps):
            sys.exit("They should be the same.")


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
