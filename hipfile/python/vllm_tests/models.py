"""Small models with random weights, and how to compare them."""

import hashlib

import rank
import torch
import transformers
from safetensors.torch import load_file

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


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def digest(tensor):
    return hashlib.sha256(tensor.detach().reshape(-1).view(torch.uint8).numpy()).hexdigest()
