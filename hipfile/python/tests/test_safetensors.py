"""`hipfile_rs.safetensors`, side by side with the package that it stands in for."""

import json
import os
import struct
from pathlib import Path

import hipfile_rs.safetensors as ours
import hipfile_rs.safetensors.numpy as our_numpy
import hipfile_rs.safetensors.torch as our_torch
import numpy as np
import pytest
import safetensors as theirs
import safetensors.numpy as their_numpy
import safetensors.torch as their_torch
import torch
from conftest import bytes_read
from hipfile_rs import _native
from hipfile_rs._frameworks import DTYPE_NAMES


def plain(value):
    """Something that compares equal only for the same types, shapes, devices and bits."""
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, torch.Tensor):
        packed = torch.empty(value.shape, dtype=value.dtype).copy_(value)
        return value.dtype, value.shape, value.device, bytes(packed.untyped_storage())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, value.tobytes()
    return value


def outcome(function, *arguments, **options):
    try:
        return plain(function(*arguments, **options))
    except Exception as failure:  # noqa: BLE001 - its type is the outcome.
        return type(failure)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("safetensors") / "small.safetensors"
    tensors = {
        "cube": torch.arange(4 * 5 * 6, dtype=torch.float32).reshape(4, 5, 6),
        "wide": torch.arange(7),
        "scalar": torch.tensor(3, dtype=torch.int8),
        "empty": torch.zeros(3, 0, dtype=torch.float16),
    }
    their_torch.save_file(tensors, path, {"step": "7"})
    return path


def test_every_type_is_saved_and_loaded_alike(tmp_path, device):
    tensors = {
        name: torch.randint(2, (3, 16), dtype=torch.uint8).to(device).view(getattr(torch, name))
        for name in DTYPE_NAMES.values()
    }
    tensors["parameter"] = torch.nn.Parameter(torch.ones(2))
    their_torch.save_file(tensors, tmp_path / "theirs", {"a": "b"})
    our_torch.save_file(tensors, tmp_path / "ours", {"a": "b"})
    expected = plain(their_torch.load_file(tmp_path / "theirs", device))
    assert plain(their_torch.load_file(tmp_path / "ours", device)) == expected
    assert theirs.safe_open(tmp_path / "ours", "pt").metadata() == {"a": "b"}
    before = bytes_read()
    assert plain(our_torch.load_file(tmp_path / "theirs", device)) == expected
    assert bytes_read() - before == sum(tensor.nbytes for tensor in tensors.values())


def test_a_load_in_several_groups_is_whole(tmp_path, device):
    their_torch.save_file({str(n): torch.randn(n, 50_000) for n in range(30)}, tmp_path / "many")
    loaded = our_torch.load_file(tmp_path / "many", device)
    expected = their_torch.load_file(tmp_path / "many", device)
    assert list(loaded) == list(expected)
    assert all(torch.equal(loaded[name], expected[name]) for name in expected)


def test_arrays_are_saved_with_their_values_whatever_their_layout(tmp_path):
    square = np.arange(9, dtype=np.int32).reshape(3, 3)
    arrays = {
        "transposed": square.T,
        "big-endian": square.astype(">f8"),
        "read-only": np.frombuffer(b"abc", np.uint8),
        "scalar": np.array(True),
        "empty": np.zeros((0, 2)),
    }
    our_numpy.save_file(arrays, tmp_path / "arrays")
    loaded = their_numpy.load_file(tmp_path / "arrays")
    assert all(np.array_equal(loaded[name], arrays[name]) for name in arrays)
    assert plain(our_numpy.load_file(tmp_path / "arrays")) == plain(loaded)


@pytest.mark.parametrize("framework", ["pt", "np"])
def test_an_open_file_answers_alike(path, framework):
    def answers(package):
        with package.safe_open(path, framework=framework) as file:
            cube = file.get_slice("cube")
            calls = [file.keys, file.offset_keys, file.metadata, file.get_tensors]
            calls += [cube.get_shape, cube.get_dtype, lambda: cube[1]]
            for name in ["cube", "scalar", "empty", "nothing"]:
                calls.append(lambda name=name: file.get_tensor(name))
                calls.append(lambda name=name: file.get_slice(name).get_shape())
            while_open = [outcome(call) for call in calls]
        return while_open, [outcome(call) for call in calls]

    assert answers(ours) == answers(theirs)
    assert {name for name in dir(theirs.safe_open) if name[0] != "_"} <= set(dir(ours.safe_open))


@pytest.mark.parametrize("metadata", [None, {}])
def test_absent_metadata_differs_from_empty(tmp_path, metadata):
    their_torch.save_file({"a": torch.ones(1)}, tmp_path / "file", metadata)
    expected = theirs.safe_open(tmp_path / "file", "pt").metadata()
    assert ours.safe_open(tmp_path / "file", "pt").metadata() == expected


S = np.s_
INDEXES = [
    *(S[...], S[:], (), 0, 3, 4, -1, -4, -5, np.int64(2), True, None, 1.5, [], [0, 2], [9]),
    *(S[1:3], S[:2], S[2:], S[2:2], S[4:], S[1:9], S[-2:], S[:-1], S[::2], S[1::5], S[::-1]),
    *(S[::0], S[1.0:], S[:, 1], S[:, 1:4], S[1, 2], S[1, 2, 3], S[1, 2, 3, 0], S[1, :, 2:5]),
    *(S[..., 2], S[..., 1:5:3], S[1, ..., -1], S[1:3, 2:4, 3:5], S[::3, ::2, ::4], S[:, 2:2]),
    *(S[None, 1], S[:, None, ..., 2], S[..., ...], S[:, [1, 0]], S[:, :, :, ...], S[1:2, 3:4, 1:3]),
    torch.tensor([1, 0]),
]


def sliced(package, path, *arguments, **options):
    with package.safe_open(path, *arguments, **options) as file:
        return {
            f"{name}[{index}]": outcome(file.get_slice(name).__getitem__, index)
            for name in file.offset_keys()
            for index in INDEXES
        }


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_tensors_are_sliced_alike(path, device, backend):
    expected = sliced(theirs, path, "pt", device, backend=backend)
    assert sliced(ours, path, "pt", device, backend=backend) == expected


def test_arrays_are_sliced_alike(path):
    assert sliced(ours, path, "np") == sliced(theirs, path, "np")


def test_only_a_slice_is_read(path, device):
    cube = ours.safe_open(path, "pt", device).get_slice("cube")
    before = bytes_read()
    assert cube[1:3, :, 2].shape == (2, 5)
    assert bytes_read() - before == 2 * 5 * 4


@pytest.mark.parametrize(
    "options",
    [
        {"framework": "other"},
        {"framework": "np", "device": "cuda"},
        {"framework": "pt", "device": "other"},
        {"framework": "pt", "device": -1},
        {"framework": "pt", "device": torch.device("cpu")},
        {"framework": "pt", "backend": "other"},
    ],
)
def test_bad_options_are_refused_alike(path, options):
    for package in (theirs, ours):
        with pytest.raises(theirs.SafetensorError):
            package.safe_open(path, **options)


def file_of(header, data_bytes=4):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


FLOAT = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
BAD_FILES = [
    b"",
    b"version https://git-lfs.github.com/spec/v1",
    b'{"weight_map": {}}',
    file_of([]),
    file_of({"a": FLOAT}, 3),
    file_of({"a": FLOAT}, 5),
    file_of({"a": FLOAT, "b": FLOAT}),
    file_of({"a": FLOAT, "__metadata__": {"a": 1}}),
    file_of({"a": FLOAT | {"shape": [2]}}),
    file_of({"a": FLOAT | {"shape": [-1, -1]}}),
    file_of({"a": FLOAT | {"dtype": "F33"}}),
    file_of({"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, 3),
]


def in_worker(function):
    """What `function` returns in a forked worker of a `DataLoader`."""
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: function(), multiprocessing_context="fork"
    )
    (result,) = loader
    return result


def test_bad_files_are_refused_alike_here_and_in_a_worker(tmp_path, path):
    for number, content in enumerate(BAD_FILES):
        (tmp_path / str(number)).write_bytes(content)

    def refusals(module):
        paths = [tmp_path / str(number) for number in range(len(BAD_FILES) + 1)]
        return [outcome(module.load_file, path) for path in paths]

    expected = [theirs.SafetensorError] * len(BAD_FILES) + [FileNotFoundError]
    assert refusals(their_torch) == expected
    assert refusals(our_torch) == expected
    our_torch.load_file(path)
    assert in_worker(lambda: refusals(our_torch) == expected)
    with pytest.raises(IsADirectoryError):
        ours.safe_open(tmp_path, "pt")


def test_a_worker_reads_a_file_opened_before_or_after_the_fork(path):
    before = ours.safe_open(path, "pt")
    expected = plain(before.get_tensors())

    def work():
        assert _native.is_forked()
        assert plain(before.get_tensors()) == expected
        assert plain(our_torch.load_file(path)) == expected
        assert sliced(ours, path, "pt") == sliced(theirs, path, "pt")
        assert sliced(ours, path, "np") == sliced(theirs, path, "np")
        return os.getpid()

    assert in_worker(work) != os.getpid()


def test_an_open_file_outlives_its_replacement(tmp_path):
    our_torch.save_file({"a": torch.ones(3)}, tmp_path / "file")
    file = ours.safe_open(tmp_path / "file", "pt")
    our_torch.save_file({"a": torch.zeros(9)}, tmp_path / "file")
    assert file.get_tensor("a").tolist() == [1, 1, 1]
    assert in_worker(lambda: file.get_tensor("a").tolist()) == [1, 1, 1]


def test_open_files_share_a_few_descriptors_and_none_reads_a_replacement(tmp_path):
    def descriptors():
        return sum(link.resolve().parent == tmp_path for link in Path("/proc/self/fd").iterdir())

    paths = [tmp_path / str(number) for number in range(200)]
    for number, path in enumerate(paths):
        their_torch.save_file({"a": torch.tensor(number)}, path)
    files = [ours.safe_open(path, "pt") for path in paths]
    assert 0 < descriptors() <= 64
    assert in_worker(lambda: [int(file.get_tensor("a")) for file in files] == list(range(200)))
    assert files[0].get_tensor("a") == 0
    for path in paths[:2]:
        # The new file has the old one's size and date, and would get its inode if that were free.
        old = path.stat()
        path.unlink()
        path.write_bytes(their_torch.save({"a": torch.tensor(-1)}))
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert files[0].get_tensor("a") == 0
    with pytest.raises(ValueError, match="has changed"):
        files[1].get_tensor("a")
    files.clear()
    assert descriptors() == 0


SAVES = {
    "tied": (lambda x: {"a": x, "b": x}, RuntimeError),
    "overlapping": (lambda x: {"a": x[:3], "b": x[2:]}, RuntimeError),
    "tied and transposed": (lambda x: {"a": x, "b": x.T}, RuntimeError),
    "parts of one storage": (lambda x: {"a": x[:2], "b": x[2:]}, None),
    "not contiguous": (lambda x: {"a": x.T}, ValueError),
    "sparse": (lambda x: {"a": x.to_sparse()}, ValueError),
    "meta": (lambda x: {"a": x.to("meta")}, NotImplementedError),
    "not a tensor": (lambda x: {"a": 1}, ValueError),
    "not a dict": (lambda x: [x], ValueError),
    "not a name": (lambda x: {1: x}, TypeError),
    "nothing": (lambda x: {}, None),
}


@pytest.mark.parametrize(("make", "refusal"), SAVES.values(), ids=SAVES)
def test_saves_are_refused_alike(tmp_path, device, make, refusal):
    tensors = make(torch.ones(4, 4, device=device))
    assert outcome(their_torch.save_file, tensors, tmp_path / "theirs") == refusal
    assert outcome(our_torch.save_file, tensors, tmp_path / "ours") == refusal
    assert (tmp_path / "ours").exists() == (refusal is None)


@pytest.mark.parametrize("module", [their_numpy, our_numpy])
def test_bad_metadata_types_and_paths_are_refused_alike(tmp_path, module):
    save = module.save_file
    assert outcome(save, {"a": np.ones(1)}, tmp_path / "file", {"a": 1}) is TypeError
    assert outcome(save, {"a": np.array([None])}, tmp_path / "file") is theirs.SafetensorError
    assert outcome(save, {"a": np.ones(1)}, tmp_path / "no" / "file") is theirs.SafetensorError
