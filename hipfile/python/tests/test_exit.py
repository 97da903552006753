"""However the interpreter ends, a save becomes durable or the program says that it has not."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import hipfile_rs
import pytest

# It needs no framework, which takes seconds to import. A sharded save waits for its folder's lock.
PRELUDE = """
import atexit, os, signal, sys, warnings
warnings.simplefilter("ignore")
signal.signal(signal.SIGTERM, lambda *_: (print("handled", flush=True), sys.exit(0)))
folder = sys.argv[1]

def start(path=folder):
    from hipfile_rs import Future, _native
    from hipfile_rs._frameworks import SavedTensor
    from hipfile_rs._save import Destination

    tensor = SavedTensor("w", "U8", [4], _native.Memory.of_buffer(b"1234"))
    destination = Destination(path, 1, _native.Hints(), checksums=True, packed=None)
    request = _native.save([tensor], {}, destination, _native.SnapshotPool(None, 0, 1 << 20), 0)
    future = Future(request, int, "the save")
    print("started", flush=True)
    return future

def in_child(method):
    import multiprocessing, hipfile_rs

    if __name__ == "__main__":
        child = multiprocessing.get_context(method).Process(target=start)
        child.start()
        child.join()
"""

ENDINGS = {
    "return": "start()",
    "kept": "future = start()",
    "exception": "start(); 1 / 0",
    "fork": "in_child('fork')",
    "forkserver": "in_child('forkserver')",
    "spawn": "in_child('spawn')",
    "handler before the import": "atexit.register(start); import hipfile_rs",
    "handler after the import": "import hipfile_rs; atexit.register(start)",
    "handler that imports": "atexit.register(start)",
    "thread that outlives main": """
import threading, hipfile_rs
threading.Thread(target=lambda: (threading.main_thread().join(), start())).start()
""",
    "callback": """
import hipfile_rs
hipfile_rs.File(sys.argv[0] + ".out", "w").write_async(b"x").add_done_callback(lambda _: start())
""",
}


@contextmanager
def locked(folder):
    folder.mkdir()
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def launch(tmp_path, code, *arguments):
    script = tmp_path / "script.py"
    script.write_text(PRELUDE + code)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script, *arguments], **pipes)


def is_saved(folder):
    return any(folder.iterdir()) and list(hipfile_rs.Model(folder).tensors) == ["w"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_waits_for_a_save(tmp_path, ending):
    with locked(tmp_path / "model"):
        program = launch(tmp_path, ENDINGS[ending], tmp_path / "model")
        with pytest.raises(subprocess.TimeoutExpired):
            program.wait(1)
    _, errors = program.communicate(timeout=60)
    assert is_saved(tmp_path / "model")
    assert "hipfile_rs" not in errors


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_reports_a_failed_save_once_although_warnings_are_off(tmp_path, ending):
    (tmp_path / "file").touch()
    _, errors = launch(tmp_path, ENDINGS[ending], tmp_path / "file/model").communicate(timeout=60)
    assert errors.count("RuntimeWarning: the save has failed") == 1, errors
    assert "Not a directory" in errors


WAITS = {
    "result": "start().result()",
    "exit": "start()",
    "await": "import asyncio\nasync def main(): await start()\nasyncio.run(main())",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_preempted_job_keeps_its_checkpoint(tmp_path, wait):
    with locked(tmp_path / "model"):
        program = launch(tmp_path, WAITS[wait], tmp_path / "model")
        assert program.stdout.readline() == "started\n"
        for _ in range(1 if wait == "await" else 2):
            time.sleep(0.2)
            program.send_signal(signal.SIGTERM)
            assert program.stdout.readline() == "handled\n"
        time.sleep(0.2)
    assert program.communicate(timeout=60)[1] == ""
    assert is_saved(tmp_path / "model")


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_cancels_a_save_and_is_not_silent(tmp_path, wait):
    restore = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with locked(tmp_path / "model"):
        program = launch(tmp_path, restore + WAITS[wait], tmp_path / "model")
        assert program.stdout.readline() == "started\n"
        time.sleep(0.2)
        program.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in program.communicate(timeout=60)[1]
    assert not is_saved(tmp_path / "model")


def test_sys_exit_in_a_handler_lets_a_blocking_write_end(tmp_path):
    code = """
import hipfile_rs
data = b"x" * (1 << 28)
file = hipfile_rs.File(folder, "w")
file.write(b"x", 0)
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
signal.setitimer(signal.ITIMER_REAL, 0.005)
file.write(data, 0)
signal.pause()
"""
    assert launch(tmp_path, code, tmp_path / "out").wait(60) == 7
    assert (tmp_path / "out").read_bytes().count(b"x") == 1 << 28


def test_each_kind_of_save_ends_in_a_late_handler_or_says_that_it_has_failed(tmp_path):
    code = """
def save():
    hipfile_rs.save_async({"w": torch.ones(4)}, folder + "/one.safetensors")
    hipfile_rs.Run(folder + "/run").save(3, {"w": torch.ones(4)})
atexit.register(save)
import hipfile_rs, hipfile_rs.dcp, torch
import torch.distributed.checkpoint as dcp
dcp.async_save({"w": torch.ones(4)}, storage_writer=hipfile_rs.dcp.Writer(sys.argv[0] + "/dcp"))
"""
    _, errors = launch(tmp_path, code, tmp_path).communicate(timeout=120)
    assert "the save of a distributed checkpoint has failed" in errors
    assert list(hipfile_rs.Model(tmp_path / "one.safetensors").tensors) == ["w"]
    assert hipfile_rs.Run(tmp_path / "run").resume({"w": None}) == 3
