"""`Model`, `load_into` and `iter_weights`."""

import pickle
import weakref

import hipfile_rs
import numpy as np
import pytest
import torch
from conftest import bytes_read, freed
from hipfile_rs import _frameworks, _scratch
from safetensors.torch import save_file


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    return {
        "matrix": torch.randn(96, 256),
        "cube": torch.randn(5, 6, 128).half(),
        "counts": torch.arange(7),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }


@pytest.fixture(scope="module")
def path(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_file(weights, path, {"step": "7"})
    return path


@pytest.fixture
def allocations(monkeypatch):
    """A weak reference to each tensor that the package allocates, with its size."""
    made = []
    empty = _frameworks.Torch.empty

    def record(self, dtype, shape):
        tensor, memory = empty(self, dtype, shape)
        made.append((weakref.ref(tensor), tensor.nbytes))
        return tensor, memory

    monkeypatch.setattr(_frameworks.Torch, "empty", record)
    return made


def test_model_says_where_each_tensor_lies(path, weights):
    model = hipfile_rs.Model(path.parent)
    info = model.tensors["cube"]
    assert (info.dtype, info.shape, info.path) == ("F16", (5, 6, 128), path)
    assert path.read_bytes()[info.offset :][: info.nbytes] == weights["cube"].numpy().tobytes()
    assert model.metadata == {"step": "7"}


def test_parameters_are_filled_with_no_scratch(path, weights, device, allocations):
    targets = {
        name: torch.nn.Parameter(
            torch.zeros_like(tensor, device=device), tensor.is_floating_point()
        )
        for name, tensor in weights.items()
    }
    hipfile_rs.load_into(path, targets)
    assert all(torch.equal(targets[name].cpu(), weights[name]) for name in weights)
    assert not allocations


def test_slices_interleave_in_one_tensor_and_only_they_are_read(path, weights, device, allocations):
    fused = torch.zeros(10, 200, device=device)
    left = (slice(3, 13), slice(None, 64))
    right = (slice(-10, None), slice(100, 228))
    before = bytes_read()
    hipfile_rs.load_into(path, [("matrix", left, fused[:, :64]), ("matrix", right, fused[:, 72:])])
    matrix = weights["matrix"]
    assert torch.equal(fused.cpu(), torch.cat([matrix[left], torch.zeros(10, 8), matrix[right]], 1))
    assert bytes_read() - before == 10 * 192 * 4
    assert not allocations


LAYOUTS = {
    "packed": lambda zeros: zeros(5, 6, 128),
    "pitched": lambda zeros: zeros(5, 6, 130)[..., 1:129],
    "uneven rows": lambda zeros: zeros(5, 7, 130)[:, :6, :128],
    "transposed": lambda zeros: zeros(128, 6, 5).permute(2, 1, 0),
    "outer axes swapped": lambda zeros: zeros(6, 5, 128).transpose(0, 1),
    "every other": lambda zeros: zeros(5, 6, 256)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_any_layout_and_type_is_filled_within_the_scratch(
    path, weights, device, layout, dtype, allocations, monkeypatch
):
    monkeypatch.setattr(_scratch, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(_scratch, "PART_BYTES", 200)
    target = layout(lambda *shape: torch.zeros(shape, dtype=dtype, device=device))
    hipfile_rs.load_into(path, {"cube": target})
    assert torch.equal(target.cpu(), weights["cube"].to(dtype))
    whole = target if target._base is None else target._base
    assert whole.count_nonzero() == target.count_nonzero()
    assert sum(size for _, size in allocations) <= 2048


FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("stored", FLOATS)
def test_the_engine_casts_to_the_same_bits_as_pytorch(stored, device, tmp_path, allocations):
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    if stored == torch.float32:
        # These low halves are the ties of either narrow type, and their neighbours.
        lows = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, -0x8000, -0x7FFF, -1]
        patterns = torch.cartesian_prod(torch.tensor(lows, dtype=torch.int16), patterns)
    values = patterns.flatten().view(stored)
    save_file({"w": values}, tmp_path / "model.safetensors")
    for dtype in FLOATS:
        target = torch.zeros_like(values, dtype=dtype, device=device)
        hipfile_rs.load_into(tmp_path, {"w": target})
        found, expected = target.cpu(), values.to(dtype)
        assert torch.equal(found.isnan(), expected.isnan())
        found, expected = (it[~it.isnan()].view(torch.uint8) for it in (found, expected))
        assert torch.equal(found, expected)
    assert not allocations


def test_numpy_gets_floats_of_a_type_that_it_lacks(tmp_path):
    values = torch.randn(5, 7).bfloat16()
    save_file({"w": values}, tmp_path / "model.safetensors")
    target = np.zeros((2, 7), np.float32)
    hipfile_rs.load_into(tmp_path, [("w", (slice(3, 5),), target)])
    assert target.tolist() == values[3:].tolist()


def test_one_call_fills_several_frameworks_and_devices(path, weights, device):
    with torch.inference_mode():
        scalar = torch.zeros((), dtype=torch.bfloat16, device=device)
    targets = {
        "matrix": np.zeros((256, 96), np.float64).T,
        "cube": np.zeros((5, 6, 128), np.float16),
        "counts": torch.zeros(7, dtype=torch.int32),
        "scalar": scalar,
        "empty": torch.zeros(0, 3, dtype=torch.int8, device=device),
    }
    hipfile_rs.load_into(hipfile_rs.Model(path), targets)
    assert all(targets[name].tolist() == weights[name].tolist() for name in weights)


def test_cupy_arrays_are_filled(path, weights):
    cupy = pytest.importorskip("cupy")
    targets = {
        "matrix": cupy.zeros((96, 256), "float32"),
        "cube": cupy.zeros((5, 6, 128), "float32"),
    }
    hipfile_rs.load_into(path, targets)
    assert all(targets[name].tolist() == weights[name].tolist() for name in targets)


BAD_TARGETS = {
    "no tensor 'nothing'": lambda device: ("nothing", (), torch.zeros(7)),
    "shape is": lambda device: ("counts", (), torch.zeros(1, 7, device=device)),
    "out of bounds": lambda device: ("counts", (slice(0, 8),), torch.zeros(7)),
    "step must be 1": lambda device: ("counts", (slice(0, 7, 2),), torch.zeros(4)),
    "tuple of slices": lambda device: ("counts", (3,), torch.zeros(())),
    "has 2 slices": lambda device: ("counts", (slice(7), slice(1)), torch.zeros(7)),
    "read-only": lambda device: ("counts", (), np.frombuffer(bytes(56), np.int64)),
    "freed": lambda device: ("counts", (), freed(torch.zeros(7, device=device).long())),
    "no storage": lambda device: ("counts", (), freed(torch.zeros(7, device=device).char())),
    "expanded": lambda device: ("counts", (), torch.zeros(1, device=device).expand(7)),
    "device meta": lambda device: ("counts", (), torch.zeros(7, device="meta")),
    "sparse": lambda device: ("counts", (), torch.zeros(7).to_sparse()),
    "not a tensor": lambda device: ("counts", (), [0] * 7),
}


@pytest.mark.parametrize("message", BAD_TARGETS)
def test_a_bad_target_is_refused_before_any_byte_moves(path, device, message):
    good = torch.zeros(96, 256, device=device)
    before = bytes_read()
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        hipfile_rs.load_into(path, [("matrix", (), good), BAD_TARGETS[message](device)])
    assert bytes_read() == before
    assert not good.any()


def test_autograd_sees_that_a_parameter_was_filled(path):
    parameter = torch.nn.Parameter(torch.ones(96, 256))
    loss = parameter.square().sum()
    hipfile_rs.load_into(path, {"matrix": parameter})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weights_come_in_disk_order_and_own_their_memory(path, weights, device):
    loaded = dict(hipfile_rs.iter_weights(path, device))
    assert list(loaded) == list(hipfile_rs.Model(path).tensors)
    for name, tensor in loaded.items():
        assert tensor.device.type == device
        assert torch.equal(tensor.cpu(), weights[name])
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_weights_are_read_ahead_within_the_budget(tmp_path, device, allocations):
    paths = [tmp_path / f"{file}.safetensors" for file in range(2)]
    for file, path in enumerate(paths):
        save_file({f"{file}.{n:02}": torch.full((250,), 20.0 * file + n) for n in range(20)}, path)
    held = []
    for number, (_, tensor) in enumerate(hipfile_rs.iter_weights(paths, device, budget=6000)):
        assert tensor.eq(number).all()
        held.append(sum(size for alive, size in allocations if alive() is not None))
    assert len(held) == 40
    assert max(held) == 6000


def test_names_pick_weights_and_one_may_pass_the_budget(path, weights):
    picked = dict(hipfile_rs.iter_weights(path, names=["matrix", "scalar"], budget=1))
    assert picked.keys() == {"matrix", "scalar"}
    assert torch.equal(picked["matrix"], weights["matrix"])
    with pytest.raises(KeyError, match="nothing"):
        hipfile_rs.iter_weights(path, names=["nothing"])


def test_closing_the_iterator_frees_what_was_read_ahead(path, device, allocations):
    weights = hipfile_rs.iter_weights(path, device, budget=200_000)
    next(weights)
    weights.close()
    assert len(allocations) > 1
    assert all(alive() is None for alive, _ in allocations)


def test_progress_is_drawn_only_on_request(path, tmp_path, capsys):
    pytest.importorskip("tqdm")
    targets = {"matrix": torch.zeros(96, 256), "cube": torch.zeros(5, 6, 128)}
    hipfile_rs.load_into(path, targets)
    assert capsys.readouterr() == ("", "")
    hipfile_rs.load_into(path, targets, progress=True)
    assert "100%" in capsys.readouterr().err
    hipfile_rs.save_async(targets, tmp_path / "checked.safetensors").result()
    for model in (path, tmp_path / "checked.safetensors"):
        list(hipfile_rs.iter_weights(model, progress=True))
        assert "100%" in capsys.readouterr().err


FILLS = {
    "read": lambda path, it: hipfile_rs.File(path).read(it),
    "read_async": lambda path, it: hipfile_rs.File(path).read_async(it).result(),
    "read_batch": lambda path, it: hipfile_rs.File(path).read_batch(it, [0], [0], 4),
    "read_rows": lambda path, it: hipfile_rs.Model(path).table("w").read_rows(it, [0, 1]),
    "load_into": lambda path, it: hipfile_rs.load_into(path, {"w": it}),
}


@pytest.mark.parametrize("fill", FILLS)
def test_autograd_refuses_a_backward_pass_after_any_fill(tmp_path, device, fill):
    hipfile_rs.save_async({"w": torch.ones(2, 3)}, tmp_path / "model").result()
    weight = torch.zeros(2, 3, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    FILLS[fill](tmp_path / "model", weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        inference_tensor = torch.zeros(2, 3, device=device)
    FILLS[fill](tmp_path / "model", inference_tensor)
    assert inference_tensor.any()


@pytest.mark.filterwarnings("error")
def test_loading_floats_into_integers_warns(tmp_path):
    saved = {"w": torch.full((3,), 1.75), "n": torch.arange(3)}
    hipfile_rs.save_async(saved, tmp_path / "model").result()
    hipfile_rs.load_into(
        tmp_path / "model", {"w": torch.zeros(3).half(), "n": torch.zeros(3).int()}
    )
    for target in (torch.zeros(3, dtype=torch.int8), np.zeros(3, np.int8)):
        with pytest.warns(RuntimeWarning, match="'w' is F32, and its target is .*int8"):
            hipfile_rs.load_into(tmp_path / "model", {"w": target})
        assert target.tolist() == [1, 1, 1]


def test_a_pickled_model_opens_its_path_again_with_its_options(tmp_path, monkeypatch):
    hipfile_rs.save_async({"w": torch.ones(3)}, tmp_path / "model").result()
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(hipfile_rs.Model("model", check="off"))
    monkeypatch.chdir("/")
    model, target = pickle.loads(pickled), torch.zeros(3)
    hipfile_rs.load_into(model, {"w": target})
    assert target.all() and model.checked_bytes == 0
