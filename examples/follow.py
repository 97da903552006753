"""Trains a small language model, while a server in another process follows it through a folder.

    python examples/follow.py FOLDER

Each step reaches the server as a delta of a few megabytes at most, and is applied in place. The pipe
between the two carries only a digest, which shows that their weights are equal bit for bit.
"""

import argparse
import hashlib
import multiprocessing
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection

import hipfile_rs
import torch
from resume import train_step
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def digest(state: Mapping[str, torch.Tensor]) -> str:
    hasher = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        hasher.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def serve(folder: str, name: str, trainer: Connection) -> None:
    config = AutoConfig.from_pretrained(name)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)
    follower = hipfile_rs.Follower(folder, DEVICE)
    while trainer.recv():
        # A real server would go on serving during the fetch, and pause only after it.
        if update := follower.fetch():
            paused_at = time.perf_counter()
            how = "in place" if update.apply(model.state_dict()) else "whole"
            pause = time.perf_counter() - paused_at
            print(f"version {update.number}: {how}, in {pause * 1e3:.0f} ms", flush=True)
        trainer.send(digest(model.state_dict()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder or a URL for the versions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    server, its_end = context.Pipe()
    context.Process(
        target=serve, args=(arguments.folder, arguments.model, its_end), daemon=True
    ).start()
    its_end.close()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    publisher = hipfile_rs.Publisher(arguments.folder)
    for step in range(arguments.steps):
        loss = train_step(model.train(), optimizer, step)
        weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
        publisher.publish(weights)

        server.send(True)
        if (ours := digest(weights)) != server.recv():
            raise SystemExit(f"the server's weights differ after step {step}")
        print(f"step {step}: loss {loss:.3f}, and both have {ours}", flush=True)
    server.send(False)


if __name__ == "__main__":
    main()
