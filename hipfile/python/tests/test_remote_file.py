"""`File` on URLs, and what every call does with a bad URL or a bad server."""

import errno
import io
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import hipfile_rs
import pytest
import torch
from hipfile_rs import File, Model, dcp
from hipfile_rs.safetensors.torch import load_file, save_file

# This is more than one part of an upload, so the server holds some of it before the end.
LARGE = random.Random(0).randbytes(20 << 20)


def test_object_is_read_in_every_way(prefix):
    prefix.put("a b%20c", LARGE)
    with File(prefix / "a b%20c") as file:
        whole = bytearray(len(LARGE) + 5)
        assert file.read(whole) == len(LARGE)
        assert whole[:-5] == LARGE
        part = bytearray(6)
        assert file.read_async(part, 1001).result() == 6
        assert part == LARGE[1001:1007]
        assert file.read_batch(part, [3, 0], [7, 19 << 20], 3) == 6
        assert part == LARGE[19 << 20 :][:3] + LARGE[7:10]
        with pytest.raises(EOFError):
            file.read_batch(part, [0], [len(LARGE) - 1], 2)
        with pytest.raises(OSError) as raised:
            file.write(b"no")
        assert raised.value.errno == errno.EBADF


def test_upload_appears_whole_when_it_is_closed(prefix):
    prefix.put("object", b"old")
    with File(prefix / "object", "w") as file:
        file.write(LARGE)
        last = file.write_async(b"end", len(LARGE))
        assert prefix.get("object") == b"old"
    assert last.result() == 3
    assert prefix.get("object") == LARGE + b"end"
    file.close()
    File(prefix / "empty", "w").close()
    assert prefix.get("empty") == b""


def raise_inside(url):
    with pytest.raises(ZeroDivisionError), File(url, "w") as file:
        file.write(LARGE)
        raise ZeroDivisionError


def drop(url):
    File(url, "w").write(LARGE)


def leave_a_gap(url):
    file = File(url, "w")
    file.write(LARGE)
    with pytest.raises(ValueError, match="order"):
        file.write(b"late", len(LARGE) + 1)
    with pytest.raises((OSError, ValueError)):
        file.close()


def refuse_a_write(url):
    file = File(url, "w")
    file.write(LARGE)
    with pytest.raises(ValueError, match="not contiguous"):
        file.write(memoryview(LARGE)[::2], len(LARGE))
    with pytest.raises(ValueError, match="not published.*not contiguous"):
        file.close()


def exit_with_it_open(url):
    program = f"import hipfile_rs; f = hipfile_rs.File({url!r}, 'w'); f.write(bytes(20 << 20))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    (warning,) = done.stderr.splitlines()
    assert warning.endswith(b"is lost, since nobody has closed it")


@pytest.mark.parametrize(
    "give_up", [raise_inside, drop, leave_a_gap, refuse_a_write, exit_with_it_open]
)
def test_upload_that_is_not_closed_cleanly_is_aborted(prefix, give_up):
    prefix.put("object", b"old")
    give_up(prefix / "object")
    assert prefix.get("object") == b"old"
    assert prefix.unfinished_uploads() == []


def test_replaced_object_is_an_error_and_not_a_mix(prefix):
    prefix.put("object", LARGE)
    with File(prefix / "object") as file:
        prefix.put("object", LARGE[::-1])
        with pytest.raises(OSError, match="replaced") as raised:
            file.read(bytearray(len(LARGE)))
    assert raised.value.errno == errno.ESTALE


def test_missing_object_and_wrong_key_have_their_own_exceptions(prefix, monkeypatch):
    prefix.put("object", b"here")
    for call in (File, Model):
        with pytest.raises(FileNotFoundError, match="absent"):
            call(prefix / "absent")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(PermissionError) as raised:
        File(prefix / "object")
    assert "not-the-secret" not in repr(raised.value)


def test_stall_and_refusal_have_their_own_exceptions(web, monkeypatch):
    monkeypatch.setenv("HIPFILE_REMOTE_DEADLINE", "0.3")
    web.on_request = web.stall
    with pytest.raises(TimeoutError):
        File(f"{web.url}/object")
    # While this socket has the port and does not listen, nobody can answer on it.
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError):
            File(f"http://127.0.0.1:{deaf.getsockname()[1]}/object")


@pytest.mark.parametrize("answer", [403, 404, 418, b"This is not safetensors."])
def test_no_failure_shows_a_signature(web, answer):
    web.files["object"] = answer
    with pytest.raises(ValueError if isinstance(answer, bytes) else OSError) as raised:
        Model(f"{web.url}/object?signature=SECRET")
    assert "object" in str(raised.value)
    assert "SECRET" not in repr(raised.value)


@pytest.mark.parametrize("call", ["open", "open a model", "read", "read_async"])
def test_ctrl_c_ends_a_wait_for_a_server(web, call):
    web.files["object"] = LARGE
    url = f"{web.url}/object"
    file = File(url)
    first = threading.Lock()

    def interrupt(name):
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        web.stall(name)

    web.on_request = interrupt
    calls = {
        "open": lambda: File(url),
        "open a model": lambda: Model(url),
        "read": lambda: file.read(bytearray(9), 10 << 20),
        "read_async": lambda: file.read_async(bytearray(9), 10 << 20).result(),
    }
    with pytest.raises(KeyboardInterrupt) as raised:
        calls[call]()
    # Had the call waited for its deadline, the interrupt would have come on top of that failure.
    assert raised.value.__context__ is None


FORK = """
import os, sys, hipfile_rs
reading = hipfile_rs.File(sys.argv[1])
writing = hipfile_rs.File(sys.argv[1], "w")
writing.write(bytes(20 << 20))
if os.fork() == 0:
    for call in (lambda: reading.read(bytearray(1)), lambda: hipfile_rs.File(sys.argv[1]), writing.close):
        try:
            call()
        except RuntimeError as error:
            print("fork" in str(error), flush=True)
    os._exit(0)
os.wait()
writing.close()
"""


def test_forked_process_is_refused_and_leaves_its_parents_upload_alone(prefix):
    prefix.put("object", b"old")
    command = [sys.executable, "-c", FORK, prefix / "object"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True)
    assert done.stdout.split() == ["True"] * 3
    assert prefix.get("object") == bytes(20 << 20)


def test_what_an_object_cannot_do_is_refused(web):
    web.files["object"] = b"here"
    url = f"{web.url}/object?signature=SECRET"
    for mode in ("r+", "x"):
        with pytest.raises(ValueError, match="takes the mode"):
            File(url, mode)
    with pytest.raises(OSError, match="http"):
        File(url, "w")
    with File(url) as file:
        for call in (file.fileno, file.sync):
            with pytest.raises(io.UnsupportedOperation, match="an object"):
                call()
    with pytest.raises(ValueError, match="only local paths") as raised:
        hipfile_rs.transfer_raw("read", [(url, [])], device="cpu")
    assert "SECRET" not in str(raised.value)


def calls_that_take_a_path():
    tensors = {"a": torch.ones(1)}
    return [
        Model,
        dcp.Reader,
        dcp.Writer,
        hipfile_rs.iter_weights,
        load_file,
        lambda path: File(path, "w"),
        lambda path: hipfile_rs.load_into(path, tensors),
        lambda path: hipfile_rs.save_async(tensors, path, shard_bytes=1),
        lambda path: hipfile_rs.transfer_raw("write", [(path, [])], device="cpu"),
        lambda path: save_file(tensors, path),
    ]


@pytest.mark.parametrize(
    ("path", "reason"),
    [(Path("s3://id:SECRET@bucket/key"), "as a str"), ("ftp://id:SECRET@127.0.0.1/key", "ftp://")],
)
def test_mangled_or_unknown_url_makes_no_local_folder(web, tmp_path, monkeypatch, path, reason):
    monkeypatch.chdir(tmp_path)
    for call in calls_that_take_a_path():
        with pytest.raises(ValueError, match=reason) as raised:
            call(path)
        assert "SECRET" not in str(raised.value)
    assert list(tmp_path.iterdir()) == []
    assert web.requests == []


def test_local_name_with_a_colon_is_still_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (Path("run:"), tmp_path / "s3:"):
        folder.mkdir()
        with File(folder / "file", "w") as file:
            file.write(b"local")
        assert (folder / "file").read_bytes() == b"local"
