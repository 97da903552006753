"""ROCm tensors, on the HIP test double. Each case runs in a process that has loaded it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SIZE = 1 << 20


@pytest.fixture
def run(tmp_path):
    library = os.environ.get("HIP_DOUBLE_LIBRARY")
    if library is None:
        pytest.skip("HIP_DOUBLE_LIBRARY does not name the test double")
    (tmp_path / "libamdhip64.so.7").symlink_to(library)
    (tmp_path / "data").write_bytes(os.urandom(SIZE))
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "HIP_DOUBLE": "no-hip-ais"}

    def run(script, *arguments):
        command = [sys.executable, Path(__file__).with_name(script), *arguments, tmp_path / "data"]
        ended = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=60, check=False
        )
        assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", ""), ended.stderr

    return run


@pytest.mark.parametrize("case", ["round_trip", "stream_order", "interruption", "bad_tensors"])
def test_case(run, case):
    run("on_hip_double.py", case)


def test_raw_addresses_and_order(run):
    run("raw_on_hip_double.py")


def test_exit_finishes_a_write_and_gives_up_a_read(run, tmp_path):
    run("on_hip_double.py", "exit_with_work_in_flight")
    assert (tmp_path / "out").read_bytes() == b"\x07" * SIZE
