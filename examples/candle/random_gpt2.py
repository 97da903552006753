"""Saves a GPT-2 with random weights, for a machine that cannot download the real one.

Prints what transformers makes of the example's prompt. Usage: random_gpt2.py FOLDER
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT = [15496, 11, 616, 1438, 318]


def main() -> None:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config()).eval()
    model.save_pretrained(sys.argv[1])
    with torch.no_grad():
        score, token = model(torch.tensor([PROMPT])).logits[0, -1].max(dim=0)
    print(f"transformers chooses token {token.item()}, with a score of {score.item():.3f}")


if __name__ == "__main__":
    main()
