"""Fine-tunes a small language model, and goes on from its last checkpoint however it was stopped.

    python examples/resume.py FOLDER

Kill it whenever you like, and start it again: it ends with the loss of a run that was never stopped.
`hipfile export FOLDER MODEL` then gives a model for `from_pretrained`.
"""

import argparse
from pathlib import Path

import hipfile_rs
import torch
from transformers import AutoModelForCausalLM

# The model learns this file, a byte to a token.
TEXT = torch.tensor(list(Path(__file__).read_bytes()))


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    # The batch and the dropout follow from the step, so they need no state of their own.
    torch.manual_seed(step)
    starts = torch.randint(len(TEXT) - 32, (4, 1))
    tokens = TEXT[starts + torch.arange(32)].to(next(model.parameters()).device)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder or a URL for the checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)

    run = hipfile_rs.Run(arguments.folder, keep=2)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loss": None}
    last = run.resume(state)
    for step in range(0 if last is None else last + 1, arguments.steps):
        state["loss"] = train_step(model, optimizer, step)
        schedule.step()
        run.save(step, state)
        print(f"step {step}: loss {state['loss']}", flush=True)
    run.wait()
    print(f"final loss {state['loss']}")


if __name__ == "__main__":
    main()
