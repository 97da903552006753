"""Tests of the plug-in, which need vLLM and the installed wheel. Run `cargo xtask vllm`."""

import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from multiprocessing import active_children, get_context
from traceback import format_exception
from uuid import uuid4

import pytest

# The ranks talk over loopback alone, and vLLM reports to nobody.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)

import models
import rank
import transformers

TIMEOUT_SECONDS = 600
GRACE_SECONDS = 10


def failure_of(call):
    return "".join(format_exception(call.exception())) if call.exception() else ""


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """Calls a function in each rank's process at once, and gives their results in order."""
    # vLLM copies the configuration of a model on an object store to this folder.
    os.environ["VLLM_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("assets"))
    store = tmp_path_factory.mktemp("ranks") / "store"
    pools = [
        ProcessPoolExecutor(1, get_context("spawn"), rank.start, (number, store))
        for number in range(rank.COUNT)
    ]

    def call(function, *args, **kwargs):
        calls = [pool.submit(function, *args, **kwargs) for pool in pools]
        wait(calls, TIMEOUT_SECONDS, FIRST_EXCEPTION)
        ended, stuck = wait(calls, GRACE_SECONDS)
        if stuck:
            # They wait in a collective for the one that has failed, and would for ever.
            for child in active_children():
                child.kill()
            pytest.exit(f"some ranks are stuck: {''.join(map(failure_of, ended))}")
        return [call.result() for call in calls]

    yield call
    for pool in pools:
        pool.shutdown()


@pytest.fixture
def prefix():
    """The URL of a new prefix on the S3 server that `cargo xtask vllm` starts."""
    bucket = os.environ.get("HIPFILE_TEST_BUCKET")
    if bucket is None:
        pytest.skip("there is no S3 server; run the tests under `cargo xtask stores --`")
    # Without these, the library would look for keys and for a server beyond this machine.
    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    assert os.environ["AWS_ACCESS_KEY_ID"] and os.environ["AWS_SECRET_ACCESS_KEY"]
    return f"s3://{bucket}/{uuid4().hex}"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.make(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**models.SMALL))


@pytest.fixture(scope="session")
def experts(tmp_path_factory):
    config = transformers.Qwen3MoeConfig(
        **models.SMALL, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=192
    )
    return models.make(tmp_path_factory.mktemp("experts"), config)


@pytest.fixture(scope="session")
def fp8(llama, tmp_path_factory):
    return models.quantize(llama, tmp_path_factory.mktemp("fp8"))


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return download("distilbert/distilgpt2")


def download(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
