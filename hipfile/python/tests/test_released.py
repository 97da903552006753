"""What the releases offered in Python, and what they stored. `dev/compat` has both."""

import inspect
import pkgutil
import shutil
from pathlib import Path

import hipfile_rs
import pytest

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

from hipfile_rs.dcp import Reader
from hipfile_rs.safetensors.torch import load_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

COMPAT = Path(__file__).parents[3] / "dev/compat"
SAMPLES = COMPAT / "bc9370f"

# Every sample but the KV files holds these.
TENSORS = {
    "weight": torch.arange(24.0).view(4, 6) / 8 - 1,
    "bias": torch.tensor([1.5, -2.0, 0.25], dtype=torch.bfloat16),
    "count": torch.tensor(1 << 40),
    "empty": torch.zeros(0, 2, dtype=torch.uint8),
}
# Those of DCP hold these too.
VALUES = {"step": 7, "run": ("first", 0.5)}


@pytest.mark.parametrize("line", (SAMPLES / "python.txt").read_text().splitlines())
def test_released_name_takes_its_released_arguments(line):
    name, has_signature, parameters = line.removesuffix(")").partition("(")
    found = pkgutil.resolve_name(name)
    if not has_signature:
        return
    released = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    present = inspect.signature(found).parameters
    for place, old in enumerate(released.values()):
        new = present[old.name]
        assert old.default in (old.empty, new.default)
        if old.kind == old.POSITIONAL_OR_KEYWORD:
            assert (new.kind, list(present).index(new.name)) == (old.kind, place)
    for new in (present[name] for name in present.keys() - released):
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)


def assert_tensors(found):
    torch.testing.assert_close(found, TENSORS, rtol=0, atol=0)


def stored(place, sample, request):
    """The sample's folder, or a URL that it has been uploaded to."""
    if place == "disk":
        return SAMPLES / sample
    prefix = request.getfixturevalue("prefix")
    for file in (SAMPLES / sample).iterdir():
        prefix.put(file.name, file.read_bytes())
    return prefix.url


@pytest.mark.parametrize("release", ["b17edb1", "bc9370f"])
def test_released_file_loads(release):
    path = COMPAT / release / "model.safetensors"
    assert_tensors(load_file(path))
    assert hipfile_rs.Model(path).metadata == {"step": "7"}


@pytest.mark.parametrize("place", ["disk", "prefix"])
@pytest.mark.parametrize("sample", ["shards", "ranks"])
def test_released_shards_load(sample, place, request):
    assert_tensors(dict(hipfile_rs.iter_weights(stored(place, sample, request), "cpu")))


@pytest.mark.parametrize("sample", ["shards", "ranks"])
def test_save_replaces_released_shards(sample, tmp_path):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / sample)
    old = set(folder.glob("*.safetensors"))
    hipfile_rs.save_async({"new": torch.ones(1)}, folder, shard_bytes=64).result()
    assert dict(hipfile_rs.iter_weights(folder, "cpu")) == {"new": torch.ones(1)}
    assert old and old.isdisjoint(folder.iterdir())


@pytest.mark.parametrize("place", ["disk", "prefix"])
@pytest.mark.parametrize("sample", ["dcp-one-rank", "dcp-two-ranks", "dcp-prefix"])
def test_released_distributed_checkpoint_loads(sample, place, request):
    tensors = {name: torch.full_like(tensor, 99) for name, tensor in TENSORS.items()}
    state = {"model": tensors, **dict.fromkeys(VALUES)}
    dcp.load(state, storage_reader=Reader(stored(place, sample, request)))
    assert_tensors(state.pop("model"))
    assert state == VALUES


def test_released_kv_files_are_read_and_written_alike(tmp_path):
    # Each file has one block of each of two layers, with a gap between them.
    def transfer(direction, folder, cache):
        def ranges(block):
            return [(cache[layer, block].data_ptr(), 64, 96 * layer) for layer in range(2)]

        files = [(folder / name, ranges(block)) for block, name in enumerate(names)]
        assert hipfile_rs.transfer_raw(direction, files, device="cpu").result() == cache.nbytes

    names = ["0a1/b2/0a1b2c.bin", "3d4/e5/3d4e5f.bin"]
    cache = torch.zeros(2, 2, 16)
    transfer("read", SAMPLES / "kv", cache)
    assert cache.equal(torch.arange(64.0).view(2, 2, 16))
    transfer("write", tmp_path, cache)
    for name in names:
        assert (tmp_path / name).read_bytes() == (SAMPLES / "kv" / name).read_bytes()
