"""Starts the engines once, for the benchmark and the tests."""

import os
from concurrent.futures import wait
from multiprocessing import active_children

import pytest

# vLLM uses loopback alone, reports to nobody, and needs none of the kernels that the archive lacks.
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HIPFILE_SLEEP_FOLDER=f"{os.environ['WORK_FOLDER']}/sleep",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="4",
    VLLM_CACHE_ROOT=f"{os.environ['WORK_FOLDER']}/cache",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)

import models
from engines import ALONE, TIMEOUT_SECONDS, TOGETHER, WORK, Engine

# Their processes import vLLM while this one does.
_engines = {name: Engine(name) for name in TOGETHER | ALONE}


def pytest_unconfigure():
    for child in active_children():
        child.kill()


@pytest.fixture(scope="session")
def engines():
    """By name. Each test leaves the weights as the model's files have them."""
    models.make_all(WORK)
    for names in (TOGETHER, ALONE):
        wait([_engines[name].start() for name in names], TIMEOUT_SECONDS)
    os.sync()
    return _engines


@pytest.fixture
def folder(request):
    """A new one, on the disk that is measured."""
    return WORK / request.node.name


def pytest_runtest_logreport(report):
    """A failure is shown at once, in case the run is cut short."""
    if report.when == "call" or report.failed or report.duration > 1:
        print(
            f"\n{report.nodeid}: {report.outcome} in {report.duration:.1f} s\n{report.longreprtext}"
        )
