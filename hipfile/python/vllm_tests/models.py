"""Small models with random weights, and how to compare them."""

import hashlib
import json

import rank
import torch
import transformers
from safetensors.torch import load_file, save_file

TENSOR_PARALLEL = ("--tensor-parallel-size", str(rank.COUNT))

SMALL = {
    "hidden_size": 192,
    "intermediate_size": 384,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "num_key_value_heads": 3,
    "vocab_size": 384,
}


def make(folder, config):
    """Saves a model with random weights, in several shards."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder, max_shard_size="500KB")
    return folder


def quantize(model, folder):
    """Saves a copy whose matrices are FP8, with a scale for each block."""
    tensors = tensors_of(model)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand([side // 64 for side in tensors[name].shape])
    save_file(tensors, folder / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
    transformers.AutoConfig.from_pretrained(model).save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    return folder


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def digest(tensor):
    return hashlib.sha256(tensor.detach().reshape(-1).view(torch.uint8).numpy()).hexdigest()
