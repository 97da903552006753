"""What runs in an engine's process. vLLM's worker is in that process too."""

import faulthandler
import os
import random
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import hipfile_rs
import models
import torch

llm: Any = None
_log: TextIO

# A call that takes longer than this leaves every thread's stack in the log.
_STUCK_SECONDS = 15


def prepare(name: str) -> None:
    global _log
    path = Path(os.environ["LOG_FOLDER"], name)
    output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _log = path.open(errors="replace")
    from vllm import LLM  # noqa: F401 - importing takes long, so all engines do it at once.


def watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    faulthandler.dump_traceback_later(_STUCK_SECONDS)
    try:
        return function(*args, **kwargs)
    finally:
        faulthandler.cancel_dump_traceback_later()


def start(folder: Path, options: dict[str, Any]) -> None:
    from vllm import LLM

    global llm
    llm = LLM(str(folder), skip_tokenizer_init=True, max_num_seqs=32, **options)
    generate()


def worker() -> Any:
    return llm.collective_rpc(lambda worker: worker)[0]


def timed(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def call(method: str, *args: Any) -> float:
    """Gives the seconds that this method of `LLM` takes."""
    return timed(lambda: getattr(llm, method)(*args))


def take_log() -> str:
    """The lines of ours since the last call."""
    return "".join(line for line in _log.read().splitlines(True) if "] hipfile " in line)


def bytes_moved() -> tuple[int, int]:
    """Those that hipfile has read, and those that it has written."""
    counts = hipfile_rs.bytes_moved().values()
    return sum(read for read, _ in counts), sum(written for _, written in counts)


class Output(NamedTuple):
    tokens: list[int]
    log_probability: float


def generate(
    lengths: Iterable[int] = (40, 300), count: int = 16, *, at_once: bool = False
) -> list[Output]:
    """A batch's shape changes the rounding, so only prompts that run alone can be compared."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    tokens = [random.Random(it).choices(range(models.VOCABULARY), k=it) for it in lengths]
    prompts = [{"prompt_token_ids": it} for it in tokens]
    batches = [prompts] if at_once else [[prompt] for prompt in prompts]
    found = [
        it.outputs[0] for batch in batches for it in llm.generate(batch, sampling, use_tqdm=False)
    ]
    assert all(len(it.token_ids) == count for it in found), found
    return [Output(list(it.token_ids), it.cumulative_logprob) for it in found]


def forget() -> None:
    """Empties the GPU's prefix cache. Only a step of the engine notices that a store has ended."""
    for _ in range(200):
        if llm.reset_prefix_cache():
            return
        generate([1], 2)
        time.sleep(0.05)
    raise TimeoutError("the stores do not end")


def behaviour() -> tuple[dict[str, str], list[Output]]:
    """Each parameter's SHA-256, and what the model generates."""
    forget()
    return worker().compute_weight_checksums(), generate()


def load_again(load_format: str, **extra: Any) -> float:
    """Clears the parameters, and gives the seconds that a loader takes to fill them."""
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    model, config = worker().model_runner.get_model(), worker().vllm_config
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.cuda.empty_cache()
    loader = get_model_loader(LoadConfig(load_format=load_format, model_loader_extra_config=extra))
    with set_current_vllm_config(config):
        return timed(lambda: loader.load_weights(model, config.model_config))


def reload(folder: Path, seeds: list[int]) -> None:
    """Has vLLM itself take the weights after these steps."""
    state = models.state_of(folder)
    for seed in seeds:
        models.step(state, seed)
    worker().reload_weights(iter(state.items()))
    del state
    torch.cuda.empty_cache()


def sleep_file() -> Path:
    folder = Path(os.environ["HIPFILE_SLEEP_FOLDER"])
    return next(it for it in Path("/proc/self/fd").iterdir() if folder in it.resolve().parents)
