"""Models with random weights, and steps of training on them."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

State = dict[str, torch.Tensor]

VOCABULARY = 32000
_COMMON = {"vocab_size": VOCABULARY, "head_dim": 128, "max_position_embeddings": 8192}
_DENSE = _COMMON | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
}
_EXPERTS = _COMMON | {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts": 64,
    "num_experts_per_tok": 4,
}


def make_all(folder: Path) -> None:
    """The first two have 4 GB each."""
    transformers.logging.disable_progress_bar()
    _save(transformers.LlamaConfig(**_DENSE, num_hidden_layers=18), folder / "dense")
    _save(transformers.Qwen3MoeConfig(**_EXPERTS, num_hidden_layers=6), folder / "experts")
    small = transformers.LlamaConfig(**_DENSE, num_hidden_layers=2, tie_word_embeddings=True)
    _save(small, folder / "fp8")
    _quantize(folder / "fp8")
    torch.cuda.empty_cache()


def _save(config: transformers.PretrainedConfig, folder: Path) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")


def _quantize(folder: Path) -> None:
    state = state_of(folder)
    for name in [name for name in state if name.endswith("_proj.weight")]:
        scale = state[name].float().abs().max() / torch.finfo(torch.float8_e4m3fn).max
        state[name] = (state[name].float() / scale).to(torch.float8_e4m3fn)
        state[f"{name}_scale"] = scale
    save_file(state, folder / "model.safetensors")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config.save_pretrained(folder)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def state_of(folder: Path) -> State:
    files = folder.glob("*.safetensors")
    return dict(sorted(item for file in files for item in load_file(file, "cuda").items()))


def step(state: State, seed: int) -> None:
    """Changes a hundredth of each matrix: to a neighbouring value, or for FP8 in its sign."""
    generator = torch.Generator("cuda").manual_seed(seed)
    for tensor in (tensor for tensor in state.values() if tensor.dim() == 2):
        is_changed = torch.rand(tensor.shape, device="cuda", generator=generator) < 0.01
        bits, mask = (torch.int16, 1) if tensor.element_size() == 2 else (torch.uint8, 0x80)
        tensor.view(bits).bitwise_xor_(is_changed.to(bits) * mask)
