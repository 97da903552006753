"""Buckets' own settings, listing and removing, and keys from a profile."""

import json
import os
import subprocess
import sys

import hipfile_rs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hipfile_rs import remote
from hipfile_rs._vllm.pull import pull_in_child
from hipfile_rs._vllm.remote import find_files
from hipfile_rs.dcp import Reader
from safetensors.torch import save
from web_server import WebServer


def read(url):
    with hipfile_rs.File(url) as file:
        content = bytearray(99)
        return bytes(content[: file.read(content)])


def test_objects_are_listed_and_removed(prefix):
    for name in ["b", "a/deep", "marked/"]:
        prefix.put(name, b"" if name.endswith("/") else name.encode())
    assert list(remote.list_objects(prefix.url).items()) == [("a/deep", 6), ("b", 1)]
    remote.remove(prefix / "a/deep", prefix / "absent")
    assert remote.list_objects(prefix.url) == {"b": 1}
    with pytest.raises(ValueError, match="local path"):
        remote.remove("b")


def test_each_bucket_has_its_own_keys_and_endpoint(web):
    with WebServer() as other:
        web.files["first/a"], other.files["second/a"] = b"by variables", b"registered"
        remote.register_bucket(
            "s3://second", endpoint_url=other.url, access_key_id="OWN", secret_access_key="secret"
        )
        assert [read("s3://first/a"), read("s3://second/a")] == [b"by variables", b"registered"]
        assert (set(web.access_keys), set(other.access_keys)) == ({"test"}, {"OWN"})

        other.files["second/a"] = 503
        remote.register_bucket(
            "s3://second", endpoint_url=other.url, skip_signature=True, deadline=0.2
        )
        with pytest.raises(OSError, match="no progress in 200ms"):
            read("s3://second/a")
    remote.register_bucket("s3://second")
    web.files["second/a"] = b"by variables"
    assert read("s3://second/a") == b"by variables"
    with pytest.raises(ValueError, match="endpiont"):
        remote.register_bucket("s3://second", endpiont="x")


def test_one_object_is_read_with_no_listing(web):
    web.files["bucket/model.safetensors"] = save({"a": torch.ones(2)})
    web.files["bucket"] = 403
    url = "s3://bucket/model.safetensors"
    state = {"a": torch.zeros(2)}
    dcp.load(state, storage_reader=Reader(url))
    assert state["a"].tolist() == [1, 1]
    assert find_files(url, None, None) == [url]
    assert "bucket" not in web.requests
    assert find_files("s3://bucket", None, None) == ["s3://bucket"]


def test_vllm_pulls_a_model_past_markers_and_odd_keys(web, tmp_path):
    sizes = {"m/": 0, "m/original/": 0, "m/logs//a": 1, "m/config.json": 2}
    objects = (f"<Contents><Key>{k}</Key><Size>{n}</Size></Contents>" for k, n in sizes.items())
    web.files["bucket"] = f"<ListBucketResult>{''.join(objects)}</ListBucketResult>".encode()
    web.files["bucket/m/config.json"] = b"{}"
    pull_in_child("s3://bucket/m", str(tmp_path), None, None)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


# It stands for single sign-on. Each call gives new keys, which are soon due for renewal.
KEY_PROCESS = """
import datetime, json, pathlib
calls = pathlib.Path(__file__).with_name("calls")
calls.write_text(calls.read_text() + "x")
expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
keys = {"AccessKeyId": calls.read_text(), "SecretAccessKey": "secret", "SessionToken": "token"}
print(json.dumps({"Version": 1, "Expiration": expiry.isoformat(), **keys}))
"""

READ_TWICE = """
import time, hipfile_rs
with hipfile_rs.File("s3://bucket/a") as file:
    time.sleep(1.1)
    for _ in range(20):
        file.read(bytearray(5))
        time.sleep(0.05)
"""


def run_with_profile(web, folder, profile, program):
    """Runs a program that has no keys in its variables, and can reach only the test's server."""
    (folder / "config").write_text(f"[profile work]\nendpoint_url = {web.url}\n{profile}\n")
    variables = {name: it for name, it in os.environ.items() if not name.startswith("AWS_")}
    variables |= {
        "AWS_PROFILE": "work",
        "AWS_CONFIG_FILE": str(folder / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def test_a_profile_gives_its_endpoint_and_renews_its_keys(web, tmp_path):
    pytest.importorskip("botocore")
    web.files["bucket/a"] = b"bytes"
    (tmp_path / "calls").write_text("")
    (tmp_path / "keys.py").write_text(KEY_PROCESS)
    profile = f"credential_process = {sys.executable} {json.dumps(str(tmp_path / 'keys.py'))}"
    done = run_with_profile(web, tmp_path, profile, READ_TWICE)
    assert done.returncode == 0, done.stderr
    assert len(web.access_keys[-1]) > len(web.access_keys[0])


def test_a_profile_that_cannot_be_used_says_why(web, tmp_path):
    pytest.importorskip("botocore")
    done = run_with_profile(web, tmp_path, "credential_process = false", READ_TWICE)
    assert "CredentialRetrievalError" in done.stderr
    profile = "aws_access_key_id = id\naws_secret_access_key = secret"
    without_botocore = f"import sys; sys.modules['botocore'] = None\n{READ_TWICE}"
    done = run_with_profile(web, tmp_path, profile, without_botocore)
    assert "PermissionError" in done.stderr
    assert "aws configure export-credentials" in done.stderr
    assert not web.requests
