"""What the benchmarks of PyTorch and of transformers share: the model, the clock and the rows."""

import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from job import synchronize
from transformers import AutoModelForCausalLM, LlamaConfig

ROUNDS = 3

# With these, the model has 4.45 GB.
LAYERS = 9


def llama(layers: int, device: str) -> Any:
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the GPU has done what `work` queued, and its result."""
    gc.collect()
    # Lent pages are released, and freed memory is cleared, in the pause.
    time.sleep(0.1)
    synchronize()
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start, result


def medians(**ways: Callable[[], float]) -> dict[str, float]:
    """They take turns, and the first round warms each of them up."""
    rounds = [{name: way() for name, way in ways.items()} for _ in range(1 + ROUNDS)]
    return {name: median(times[name] for times in rounds[1:]) for name in ways}


def report(workload: str, seconds: float, beside: dict[str, float]) -> None:
    print(f"{workload:52}{seconds * 1e3:9.3f} ms", flush=True)
    for name, theirs in beside.items():
        print(f"  {name:50}{theirs * 1e3:9.3f} ms; we are {theirs / seconds:.2f} x as fast")
