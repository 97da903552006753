"""The `hipfile` command that the wheel brings."""

import json
import subprocess
import sys

import hipfile_rs
import torch
from conftest import flip


def hipfile(*arguments):
    command = [sys.executable, "-m", "hipfile_rs", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_it_verifies_and_gives_the_tools_exit_status(tmp_path):
    hipfile_rs.save_async({"w": torch.ones(4)}, tmp_path / "model").result()
    verified = hipfile("verify", "--json", tmp_path / "model")
    assert (verified.returncode, json.loads(verified.stdout)["status"]) == (0, "verified")
    flip(tmp_path / "model", "w", 0)
    assert hipfile("verify", tmp_path / "model").returncode == 1
    assert hipfile("verify", "--nothing").returncode == 2
    assert hipfile("--version").stdout == f"hipfile {hipfile_rs.__version__}\n"


def test_the_benchmark_can_start_its_own_processes(tmp_path):
    ended = hipfile("bench", tmp_path, "--only", "checks", "--size", "8MiB", "--rounds", "1")
    assert ended.returncode == 0 and "first load" in ended.stdout, ended.stderr
