"""What the tests share."""

import multiprocessing
import os
from uuid import uuid4

import hipfile_rs
import pytest
import torch
from s3_client import Prefix
from web_server import WebServer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def bytes_read():
    return sum(read for read, _ in hipfile_rs.bytes_moved().values())


def bytes_written():
    return sum(written for _, written in hipfile_rs.bytes_moved().values())


def bytes_of(tensor):
    return tensor.detach().cpu().view(torch.uint8).numpy().tobytes()


def flip(path, name, byte):
    """Changes one bit in this byte of a tensor in a file."""
    with open(path, "r+b") as file:
        offset = hipfile_rs.Model(path).tensors[name].offset + byte
        (old,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([old ^ 16]), offset)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def run_in_fork(function, *arguments):
    worker = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each PyTorch device in turn. On ROCm, a GPU is called "cuda" too."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def prefix():
    """A new prefix on the S3 server that `cargo xtask stores` starts."""
    bucket = os.environ.get("HIPFILE_TEST_BUCKET")
    if bucket is None:
        pytest.skip("there is no S3 server; run the tests under `cargo xtask stores --`")
    # Without these, the library would look for keys and for a server beyond this machine.
    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    assert os.environ["AWS_ACCESS_KEY_ID"] and os.environ["AWS_SECRET_ACCESS_KEY"]
    return Prefix(bucket, uuid4().hex)


@pytest.fixture
def web(monkeypatch):
    """A web server on loopback. It is S3's endpoint too, so no URL of a test can lead elsewhere."""
    with WebServer() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        yield server
