"""Each way to save has checksums or says that it has none, and each way to load checks them."""

import os
import pickle

import hipfile_rs
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from conftest import flip, run_in_fork
from hipfile_rs import ChecksumError
from hipfile_rs.dcp import Reader, Writer
from hipfile_rs.safetensors import safe_open
from hipfile_rs.safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

BLOCK = 256 << 10
ROW = 4 * 1001
WEIGHT = torch.arange(300 * 1001.0).view(300, 1001)


@pytest.fixture
def path(tmp_path, device):
    path = tmp_path / "model.safetensors"
    hipfile_rs.save_async({"w": WEIGHT.to(device)}, path, metadata={"mine": "kept"}).result()
    return path


def test_stock_safetensors_reads_the_file_and_the_users_own_metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"mine": "kept"}
        assert file.get_tensor("w").equal(WEIGHT)


def test_metadata_that_is_copied_to_other_weights_carries_no_checksum(path):
    safetensors.torch.save_file({"w": -WEIGHT}, path, hipfile_rs.Model(path).metadata)
    assert load_file(path)["w"].equal(-WEIGHT)


def test_a_model_and_the_statistics_say_how_much_was_checked(path, tmp_path, device):
    def checked(path):
        def total():
            return sum(stats["checks"]["bytes"] for stats in hipfile_rs.stats().values())

        before, model = total(), hipfile_rs.Model(path)
        hipfile_rs.load_into(model, {"w": torch.empty_like(WEIGHT, device=device)})
        assert total() - before == model.checked_bytes
        return model.checked_bytes

    assert checked(path) == WEIGHT.nbytes
    save_file({"w": WEIGHT}, path)
    assert checked(path) == 0
    hipfile_rs.save_async({"w": WEIGHT}, path, checksums=False).result()
    assert checked(path) == 0
    dcp.save({"w": WEIGHT}, storage_writer=Writer(tmp_path / "dcp", checksums=False))
    assert checked(tmp_path / "dcp") == 0


LOADS = {
    "load_file": lambda path, device, **options: load_file(path, device, **options),
    "iter_weights": lambda path, device, **options: list(
        hipfile_rs.iter_weights(path, device, **options)
    ),
    "load_into": lambda path, device, **options: hipfile_rs.load_into(
        path, {"w": torch.empty_like(WEIGHT, device=device)}, **options
    ),
    "pitched": lambda path, device, **options: hipfile_rs.load_into(
        path, {"w": torch.empty(300, 2000, device=device)[:, :1001]}, **options
    ),
    "converted": lambda path, device, **options: hipfile_rs.load_into(
        path, {"w": torch.empty_like(WEIGHT, dtype=torch.half, device=device)}, **options
    ),
}


@pytest.mark.parametrize("load", LOADS)
def test_a_flipped_bit_fails_each_load_unless_checking_is_off(path, device, load):
    flip(path, "w", 2 * BLOCK + 1)
    with pytest.raises(ChecksumError, match='block 2 of the tensor "w"') as raised:
        LOADS[load](path, device)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.path, error.tensor, error.block) == (str(path), "w", 2)
    LOADS[load](path, device, check="off")


def test_a_tensor_that_is_converted_in_parts_is_checked_across_their_cuts(tmp_path):
    path, weight = tmp_path / "large", torch.ones(4001, 1001)
    hipfile_rs.save_async({"w": weight}, path).result()
    model = hipfile_rs.Model(path)
    hipfile_rs.load_into(model, {"w": weight.half()})
    assert model.checked_bytes == weight.nbytes
    flip(path, "w", 2000 * ROW)
    with pytest.raises(ChecksumError):
        hipfile_rs.load_into(path, {"w": weight.half()})


def check_slices(path):
    with safe_open(path, "pt") as file:
        assert file.get_slice("w")[100:].equal(WEIGHT[100:])
        assert not file.get_slice("w")[:10].equal(WEIGHT[:10])
        with pytest.raises(ChecksumError, match="block 0"):
            file.get_tensor("w")
    with safe_open(path, "pt", check="all") as file:
        assert file.get_slice("w")[100:200, 7:9].equal(WEIGHT[100:200, 7:9])
        with pytest.raises(ChecksumError, match="block 0"):
            file.get_slice("w")[:10]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_option_checks_any_slice_in_a_forked_worker_too(path):
    flip(path, "w", 5 * ROW)
    check_slices(path)
    run_in_fork(check_slices, path)


def test_a_wrong_option_is_refused(path):
    with pytest.raises(ValueError, match="auto, all or off"):
        hipfile_rs.Model(path, check="yes")
    with pytest.raises(TypeError, match="check"):
        hipfile_rs.File(path, check="all")


@pytest.mark.parametrize("name", ["w", "step"])
def test_dcp_checks_tensors_and_pickles(tmp_path, device, name):
    dcp.async_save({"w": WEIGHT.to(device), "step": 7}, storage_writer=Writer(tmp_path)).result()
    flip(tmp_path / "model.safetensors", name, 100)
    state = {"w": torch.empty_like(WEIGHT, device=device), "step": 0}
    with pytest.raises(dcp.CheckpointException, match=f'block 0 of the tensor "{name}"'):
        dcp.load(state, storage_reader=Reader(tmp_path))


def test_a_raw_file_with_zeros_in_place_of_its_bytes_is_an_error(tmp_path, device):
    path, block = tmp_path / "block", WEIGHT.to(device, copy=True)

    def transfer(direction):
        files = [(path, [(block.data_ptr(), block.nbytes, 0)])]
        return hipfile_rs.transfer_raw(direction, files, device=device, checksums=True).result()

    assert transfer("write") == transfer("read") == block.nbytes
    assert path.read_bytes() == WEIGHT.numpy().tobytes()
    if not os.listxattr(path):
        pytest.skip("this file system has no extended attributes")
    path.write_bytes(bytes(block.nbytes))
    with pytest.raises(ChecksumError) as raised:
        transfer("read")
    assert (raised.value.path, raised.value.tensor) == (str(path), None)
