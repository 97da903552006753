"""Models that are loaded from URLs, and saved to them."""

import json
import tempfile
import threading
from pathlib import Path

import hipfile_rs
import pytest
import safetensors.torch as stock
import torch
from hipfile_rs import Model, _pack
from hipfile_rs.safetensors import SafetensorError, safe_open
from hipfile_rs.safetensors import numpy as our_numpy
from hipfile_rs.safetensors.torch import load_file, save_file


def weights(device="cpu"):
    torch.manual_seed(0)
    tensors = {
        "large": torch.randn(2500, 1024),
        "half": torch.randn(300, 70).bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def test_saved_object_opens_in_safetensors(prefix, device):
    save_file(weights(device), prefix / "blocking.safetensors")
    hipfile_rs.save_async(weights(device), prefix / "async.safetensors").result()
    assert prefix.names() == ["async.safetensors", "blocking.safetensors"]
    for name in prefix.names():
        assert_equal(stock.load(prefix.get(name)), weights())


def test_saved_shards_open_in_safetensors_and_by_their_prefix(prefix, device):
    hipfile_rs.save_async(weights(device), prefix.url, shard_bytes=1 << 20).result()
    index = json.loads(prefix.get("model.safetensors.index.json"))["weight_map"]
    assert len(set(index.values())) > 1
    found = {name: stock.load(prefix.get(shard))[name] for name, shard in index.items()}
    assert_equal(found, weights())
    for url in (prefix.url, prefix / "", prefix / "model.safetensors.index.json"):
        assert_equal(dict(hipfile_rs.iter_weights(url, device)), weights())
    assert Model(prefix.url).tensors["half"].path == prefix / index["half"]


def test_strided_tensors_go_through_the_temporary_folder(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(_pack, "SCRATCH_BYTES", 0)
    turned = {"turned": weights()["half"].T}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(FileNotFoundError, match="missing"):
        hipfile_rs.save_async(turned, prefix / "model")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    hipfile_rs.save_async(turned, prefix / "model").result()
    assert_equal(stock.load(prefix.get("model")), turned)


def test_slices_load_into_any_type_and_layout(prefix, device):
    prefix.put("model.safetensors", stock.save(weights()))
    rows = torch.zeros(100, 1024, device=device)
    columns = torch.zeros(2500, 256, device=device)
    converted = torch.zeros(70, 300, device=device).T
    targets = [
        ("large", (slice(200, 300),), rows),
        ("large", (slice(None), slice(128, 256)), columns[:, 128:]),
        ("half", (), converted),
    ]
    hipfile_rs.load_into(prefix.url, targets, progress=True)
    assert_equal(rows, weights()["large"][200:300])
    assert_equal(columns[:, 128:], weights()["large"][:, 128:256])
    assert_equal(converted, weights()["half"].float())


def test_stand_in_for_safetensors_takes_urls(prefix, device):
    prefix.put("model", stock.save(weights(), {"step": "9"}))
    assert_equal(load_file(prefix / "model", device), weights())
    with safe_open(prefix / "model", "pt", device) as file:
        assert file.keys() == sorted(weights())
        assert file.metadata() == {"step": "9"}
        assert_equal(file.get_tensor("half"), weights()["half"])
        assert_equal(file.get_slice("large")[5:9, ::2], weights()["large"][5:9, ::2])

    array = weights()["large"].numpy()
    our_numpy.save_file({"array": array}, prefix / "numpy")
    assert (our_numpy.load_file(prefix / "numpy")["array"] == array).all()
    assert safe_open(prefix / "numpy", "np").metadata() is None


def test_stand_in_raises_the_servers_failures_as_they_are(prefix, monkeypatch):
    prefix.put("text", b"This is not safetensors.")
    with pytest.raises(SafetensorError):
        load_file(prefix / "text")
    with pytest.raises(FileNotFoundError):
        load_file(prefix / "absent")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(PermissionError):
        save_file(weights(), prefix / "model")


def test_signed_url_loads_and_its_signature_is_never_shown(prefix):
    prefix.put("model.safetensors", stock.save(weights()))
    url = prefix.signed("model.safetensors")
    assert_equal(load_file(url), weights())
    model = Model(url)
    assert model.tensors["half"].path == url.partition("?")[0]
    file = safe_open(url, "pt")
    with pytest.raises(SafetensorError, match="model.safetensors") as raised:
        file.get_tensor("absent")
    shown = repr([model, dict(model.tensors), file, file.get_slice("half"), raised.value])
    assert "X-Amz" not in shown


def test_local_tensors_path_is_still_a_path(tmp_path):
    stock.save_file(weights(), tmp_path / "model.safetensors")
    path = Model(str(tmp_path)).tensors["half"].path
    assert isinstance(path, Path)
    assert path == tmp_path / "model.safetensors"


def test_many_tensors_take_few_requests(web):
    tensors = {str(number): torch.randn(1024) for number in range(500)}
    web.files["model.safetensors"] = stock.save(tensors)
    url = f"{web.url}/model.safetensors"

    def by_load_into(url):
        targets = {name: torch.zeros(1024) for name in tensors}
        hipfile_rs.load_into(url, targets)
        return targets

    for load in (load_file, hipfile_rs.iter_weights, by_load_into):
        web.requests.clear()
        assert_equal(dict(load(url)), tensors)
        assert len(web.requests) < 20


def test_several_files_are_opened_at_once(web):
    names = [f"{number}.safetensors" for number in range(6)]
    web.files = {name: stock.save({name: torch.ones(2)}) for name in names}
    all_are_asked_for = threading.Event()
    was_in_time = []

    def wait_for_the_others(_name):
        if set(web.requests) == set(names):
            all_are_asked_for.set()
        was_in_time.append(all_are_asked_for.wait(30))

    web.on_request = wait_for_the_others
    found = dict(hipfile_rs.iter_weights([f"{web.url}/{name}" for name in names]))
    assert list(found) == names
    assert all(was_in_time)


def test_load_with_a_progress_bar_raises_the_servers_timeout(web, monkeypatch):
    web.files["model.safetensors"] = stock.save(weights())
    monkeypatch.setenv("HIPFILE_REMOTE_DEADLINE", "2")
    model = Model(f"{web.url}/model.safetensors")
    web.on_request = web.stall
    with pytest.raises(TimeoutError, match="model.safetensors"):
        hipfile_rs.load_into(model, {"large": torch.zeros(2500, 1024)}, progress=True)


def test_transformers_builds_a_model_from_a_prefix(prefix, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=99)
    saved = transformers.GPT2LMHeadModel(config)
    saved.save_pretrained(tmp_path, max_shard_size="100KB")
    for path in tmp_path.iterdir():
        prefix.put(path.name, path.read_bytes())
    state = dict(hipfile_rs.iter_weights(prefix.url))
    found = transformers.GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=state)
    assert_equal(found.state_dict(), saved.state_dict())
