"""Packed checkpoints, from each way to save and into each way to load."""

import hipfile_rs
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from conftest import run_in_fork
from hipfile_rs.safetensors import safe_open
from hipfile_rs.safetensors.torch import load_file
from test_tool import hipfile
from test_transformers import SIZES, AutoModel, transformers, upload


def weights(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(600, 500, generator=generator) / 50
    state = {"w": values.bfloat16(), "single": values[:200].clone(), "half": values[:9].half()}
    state |= {"eight": (values[:40] * 50).to(torch.float8_e4m3fn), "ids": torch.arange(7)}
    return {name: tensor.to(device) for name, tensor in state.items()}


def assert_same_bits(found, expected):
    def bits(state):
        return {
            name: (it.dtype, it.cpu().contiguous().view(torch.uint8)) for name, it in state.items()
        }

    found, expected = bits(found), bits(expected)
    assert {name: it[0] for name, it in found.items()} == {
        name: it[0] for name, it in expected.items()
    }
    assert all(torch.equal(found[name][1], expected[name][1]) for name in expected)


def is_packed(path):
    return path.read_bytes().startswith(b"\x89HIPACK\n")


@pytest.fixture
def packed(tmp_path):
    hipfile_rs.save_async(weights(), tmp_path / "model.hipack").result()
    return tmp_path / "model.hipack"


def test_each_way_to_load_takes_a_packed_file(tmp_path, device):
    state, path = weights(device), tmp_path / "model.hipack"
    hipfile_rs.save_async(state, path).result()
    assert is_packed(path) and path.stat().st_size < 0.75 * sum(it.nbytes for it in state.values())
    assert_same_bits(load_file(path, device), state)
    assert_same_bits(dict(hipfile_rs.iter_weights(tmp_path, device)), state)

    columns, wide = torch.zeros(600, 9, device=device), torch.zeros(2, 500, device=device).double()
    slices = [("w", (slice(None), slice(3, 12)), columns), ("w", (slice(4, 6),), wide)]
    hipfile_rs.load_into(path, slices)
    assert torch.equal(columns, state["w"][:, 3:12].float())
    assert torch.equal(wide, state["w"][4:6].double())
    with safe_open(path, "pt", device) as file:
        assert torch.equal(file.get_slice("w")[torch.tensor([599, 2])], state["w"][[599, 2]])


def test_a_forked_worker_reads_it(packed):
    def read():
        with safe_open(packed, "pt") as file:
            rows = file.get_slice("w")[torch.tensor([599, 2])]
            assert file.get_tensor("ids").tolist() == list(range(7))
        assert rows.tolist() == expected

    expected = weights()["w"][[599, 2]].tolist()
    run_in_fork(read)


def test_other_readers_refuse_a_packed_file_and_a_packed_folder(packed, tmp_path):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(packed)
    dcp.save(weights(), storage_writer=hipfile_rs.dcp.Writer(tmp_path / "dcp", packed=True))
    with pytest.raises(safetensors.SafetensorError):
        dcp.HuggingFaceStorageReader(str(tmp_path / "dcp")).read_metadata()


def test_dcp_and_a_run_save_packed_and_resume_from_either_kind(tmp_path, device):
    state = weights(device)
    found = {name: torch.zeros_like(it) for name, it in state.items()}
    dcp.async_save(
        state, storage_writer=hipfile_rs.dcp.Writer(tmp_path / "dcp", packed=True)
    ).result()
    assert is_packed(tmp_path / "dcp/model.safetensors")
    dcp.load(found, storage_reader=hipfile_rs.dcp.Reader(tmp_path / "dcp"))
    assert_same_bits(found, state)

    for step, packs in enumerate([False, True]):
        state["w"] += 1
        with hipfile_rs.Run(tmp_path / "run", packed=packs) as run:
            run.save(step, {"model": state, "note": "seen"})
        assert is_packed(tmp_path / f"run/step-{step}/model.safetensors") == packs
    resumed = {"model": found, "note": None}
    assert hipfile_rs.Run(tmp_path / "run").resume(resumed) == 1 and resumed["note"] == "seen"
    assert_same_bits(found, state)


@pytest.fixture(params=["model.safetensors", "model.hipack"])
def llama(tmp_path, request):
    """A packed model's folder, and its weights."""
    model = AutoModel.from_config(transformers.LlamaConfig(**SIZES), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "plain")
    assert hipfile("pack", tmp_path / "plain", tmp_path / "packed").returncode == 0
    (tmp_path / "packed/model.safetensors").rename(tmp_path / "packed" / request.param)
    return tmp_path / "packed", model.state_dict()


def test_from_pretrained_takes_a_packed_folder_only_with_the_hook(llama, device):
    folder, state = llama
    with pytest.raises((OSError, safetensors.SafetensorError)):
        AutoModel.from_pretrained(folder)
    with hipfile_rs.transformers.enable():
        assert_same_bits(AutoModel.from_pretrained(folder, device_map=device).state_dict(), state)


def test_from_pretrained_takes_a_packed_prefix(llama, prefix):
    folder, state = llama
    upload(folder, prefix)
    with hipfile_rs.transformers.enable():
        assert_same_bits(AutoModel.from_pretrained(prefix / "").state_dict(), state)


@pytest.mark.hub
def test_smollm2_is_much_smaller_and_gives_the_same_logits(tmp_path):
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "model.safetensors"]
    plain = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    assert hipfile("pack", plain, tmp_path).returncode == 0
    original, tokens = AutoModel.from_pretrained(plain), torch.arange(5)[None]
    size = sum(it.nbytes for it in original.parameters())
    assert size / (tmp_path / "model.safetensors").stat().st_size >= 1.47
    with hipfile_rs.transformers.enable():
        assert torch.equal(
            AutoModel.from_pretrained(tmp_path)(tokens).logits, original(tokens).logits
        )
