"""What each rank's process does to be one of vLLM's workers."""

import os
from contextlib import contextmanager

COUNT = 3

# It is set in the ranks' processes.
_store = None
number = None


def start(own_number, store):
    global number, _store
    number = own_number
    _store = store
    os.environ["HF_HUB_OFFLINE"] = "1"
    # vLLM's CPU worker starts with this, which gives it stand-ins for events and streams.
    import vllm.v1.worker.cpu.shm  # noqa: F401


@contextmanager
def engine(model, *flags):
    """Gives vLLM's configuration for a command line, with this rank's groups set up."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # This is where vLLM finds our entry point. No test imports the plug-in before it.
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    common = ["--model", str(model), "--enforce-eager", "--skip-tokenizer-init"]
    arguments = parser.parse_args([*common, "--max-model-len", "64", *flags])
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    parallel = config.parallel_config
    parallel.rank = number
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(COUNT, number, f"file://{_store}", number, "gloo")
        distributed.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
        try:
            yield config
        finally:
            distributed.destroy_model_parallel()


def bytes_moved():
    """The bytes that hipfile has read in this process, and those that it has written."""
    import hipfile_rs

    reads, writes = zip(*hipfile_rs.bytes_moved().values(), strict=True)
    return sum(reads), sum(writes)
