"""Files and batches, on each kind of tensor."""

import asyncio
import errno
import gc
import pickle
import weakref
from array import array

import hipfile_rs
import numpy as np
import pytest
import torch
from conftest import bytes_of, freed, needs_gpu, run_in_fork
from hipfile_rs import File

DATA = np.random.default_rng(15).integers(1, 256, 3 << 20, dtype=np.uint8)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "data"
    DATA.tofile(path)
    return path


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def test_a_tensor_makes_the_round_trip(path, tmp_path, device):
    tensor = torch.nn.Parameter(torch.zeros(1000, 1000, dtype=torch.bfloat16, device=device))
    backend = "in place" if device == "cpu" else "staged"
    before = hipfile_rs.bytes_moved()[backend]
    with File(path) as source, File(tmp_path / "copy", "x") as copy:
        assert source.read(tensor, 7) == tensor.nbytes
        assert copy.write(tensor, 3) == tensor.nbytes
        copy.sync()
    assert bytes_of(tensor) == DATA[7 : 7 + tensor.nbytes].tobytes()
    assert (tmp_path / "copy").read_bytes() == bytes(3) + bytes_of(tensor)
    assert hipfile_rs.bytes_moved()[backend] == tuple(count + tensor.nbytes for count in before)


@pytest.mark.parametrize("make", [bytearray, lambda size: np.zeros(size // 4, np.float32)])
def test_any_buffer_is_filled_up_to_the_files_end(path, make):
    buffer = make(400)
    assert File(path).read(buffer, DATA.size - 100) == 100
    assert bytes(buffer) == DATA[-100:].tobytes() + bytes(300)
    assert File(path).read(make(0)) == 0


def test_a_dlpack_tensor_is_filled(path, device):
    tensor = torch.zeros(100, dtype=torch.uint8, device=device)
    assert File(path).read(OnlyDlpack(tensor[10:60])) == 50
    assert bytes_of(tensor) == bytes(10) + DATA[:50].tobytes() + bytes(40)


def test_cupy_is_filled_after_its_current_stream(path):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tensor = cupy.empty(1 << 20, cupy.uint8)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        cupy.cuda.runtime.memsetAsync(tensor.data.ptr, 0, tensor.nbytes, stream.ptr)
        File(path).read(tensor)
        assert tensor.get().tobytes() == DATA[: 1 << 20].tobytes()


@needs_gpu
def test_work_follows_torchs_current_stream(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()), File(tmp_path / "out", "w") as file:
        tensor = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(400_000_000)
        tensor.fill_(9)
        write = file.write_async(tensor)
        assert not write.done()
        write.result()
    assert (tmp_path / "out").read_bytes() == b"\x09" * (1 << 20)


@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        torch.tensor,
        lambda values: np.array(values, np.uint32),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: array("i", values),
    ],
)
def test_a_batch_takes_any_array_of_integers(path, tmp_path, device, make):
    tensor = torch.zeros(10, dtype=torch.uint8, device=device)
    assert File(path).read_batch(tensor, make([6, 0]), make([100, 2000]), make([4, 5])) == 9
    assert File(path).read_batch(tensor, make([]), make([]), make([])) == 0
    assert bytes_of(tensor) == DATA[2000:2005].tobytes() + b"\0" + DATA[100:104].tobytes()
    assert File(tmp_path / "out", "w").write_batch(tensor, make([6, 0]), make([0, 2]), 2) == 4
    assert (tmp_path / "out").read_bytes() == DATA[[100, 101, 2000, 2001]].tobytes()


def test_a_large_batch_arrives_whole(path, device):
    blocks = np.random.default_rng(1).permutation(DATA.size // 64)
    tensor = torch.zeros(DATA.size, dtype=torch.uint8, device=device)
    File(path).read_batch(tensor, np.arange(blocks.size) * 64, blocks * 64, 64)
    assert bytes_of(tensor) == DATA.reshape(-1, 64)[blocks].tobytes()


def test_results_can_be_awaited_together(path):
    buffers = [bytearray(1 << 20) for _ in range(3)]

    async def read_all():
        file = File(path)
        reads = [file.read_async(buffer, index << 20) for index, buffer in enumerate(buffers)]
        with pytest.raises(EOFError):
            await file.read_batch_async(bytearray(9), [0], [DATA.size - 1], 9)
        return await asyncio.gather(*reads)

    assert asyncio.run(read_all()) == [1 << 20] * 3
    assert b"".join(buffers) == DATA.tobytes()


def test_work_keeps_its_tensor_and_then_lets_it_go(tmp_path):
    tensor = DATA.copy()
    is_alive = weakref.ref(tensor)
    write = File(tmp_path / "out", "w").write_async(tensor)
    del tensor
    assert is_alive() is not None
    write.result()
    del write
    assert is_alive() is None
    assert (tmp_path / "out").read_bytes() == DATA.tobytes()


def test_a_failure_that_nobody_waits_for_is_a_warning(path):
    file = File(path)

    def write_and_go_on():
        write = file.write_async(b"x")
        while not write.done():
            pass
        del write
        for _ in range(100):
            file.read_async(bytearray(1), 0).result()
        gc.collect()

    with pytest.warns(RuntimeWarning, match="read-only"):
        write_and_go_on()


def test_errors_are_the_usual_exceptions(path, tmp_path):
    with pytest.raises(FileNotFoundError):
        File(tmp_path / "missing")
    with pytest.raises(FileExistsError):
        File(path, "x")
    with pytest.raises(ValueError, match="not a regular file"):
        File(tmp_path)
    with pytest.raises(OSError, match="open read-only") as failure:
        File(path).write(b"x")
    assert failure.value.errno == errno.EBADF
    with pytest.raises(EOFError, match=str(path)):
        File(path).read_batch(bytearray(9), [0], [DATA.size - 1], 9)
    with File(path) as file:
        pass
    with pytest.raises(ValueError, match="closed"):
        file.read(bytearray(1))


def read_only(_):
    return np.frombuffer(bytes(8), np.uint8)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: bytes(8), "read-only"),
        (read_only, "read-only"),
        (lambda _: OnlyDlpack(read_only(_)), "read-only"),
        (lambda device: freed(torch.zeros(64, device=device)), "freed"),
        (lambda _: torch.zeros(4, device="meta"), "meta"),
        (lambda device: torch.zeros(4, 4, device=device).T, "not contiguous"),
        (lambda device: OnlyDlpack(torch.zeros(8, device=device)[::2]), "not contiguous"),
        (lambda _: np.zeros((4, 4)).T, "not contiguous"),
        (lambda _: np.array([None, None]), "Python objects"),
        (lambda device: torch.zeros(4, dtype=torch.cfloat, device=device).conj(), "conjugate"),
    ],
)
def test_a_bad_tensor_is_refused(path, device, make, words):
    with pytest.raises(ValueError, match=words):
        File(path).read(make(device))


@pytest.mark.parametrize(
    ("ranges", "kind", "words"),
    [
        (([0, 8], [0, 0], 3), ValueError, "range 1 is out of bounds"),
        (([-1], [0], 1), ValueError, "out of bounds"),
        (([0], [-1], 1), ValueError, "out of bounds"),
        (([0], [1 << 63], 1), ValueError, "out of bounds"),
        (([0], [(1 << 63) - 1], 2), ValueError, "overflows"),
        (([0, 2], [0, 0], 3), ValueError, "overlap"),
        (([0, 4], [0], 1), ValueError, "lengths differ"),
        ((np.zeros(1), [0], 1), TypeError, "integers"),
    ],
)
def test_a_bad_batch_moves_nothing(path, ranges, kind, words):
    buffer = bytearray(10)
    with pytest.raises(kind, match=words):
        File(path).read_batch(buffer, *ranges)
    assert buffer == bytes(10)


def work_after_fork(inherited, path):
    for file in [inherited, File(path)]:
        tensor = torch.zeros(20, dtype=torch.uint8)
        assert file.read(tensor, DATA.size - 8) == 8
        assert file.read_batch(tensor, np.array([15, 10]), [0, 50], 5) == 10
        expected = [DATA[-8:], bytes(2), DATA[50:55], DATA[:5]]
        assert bytes_of(tensor) == b"".join(map(bytes, expected))
        with pytest.raises(ValueError, match="out of bounds"):
            file.read_batch(tensor, [18], [0], 5)
        for call in [file.read_async, file.write]:
            with pytest.raises(RuntimeError, match="forked"):
                call(tensor)


def test_a_forked_worker_reads_into_cpu_memory_and_says_what_it_cannot_do(path):
    file = File(path)
    pending = file.read_async(bytearray(DATA.size))
    run_in_fork(work_after_fork, file, path)
    assert pending.result() == DATA.size


@pytest.mark.filterwarnings("error")
def test_using_a_file_as_if_it_had_a_position_warns(tmp_path):
    with File(tmp_path / "out", "w") as file:
        with pytest.warns(RuntimeWarning, match="no position, so this write starts at 0"):
            np.save(file, np.arange(100))
        file.write(b"ab", 0)
        file.write(b"cd", offset=0)
        found = bytearray(2)
        file.read(found)
        with pytest.warns(RuntimeWarning, match="this read") as warned:
            file.read_async(found).result()
    assert found == b"cd" and warned[0].filename == __file__


def test_a_pickled_file_opens_its_path_again_and_is_not_emptied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with File("out", "w") as file:
        file.write_async(b"hello")
        assert file.size == 5
        pickled = pickle.dumps(file)
    monkeypatch.chdir("/")
    pickle.loads(pickled).write(b"!", 5)
    assert (tmp_path / "out").read_bytes() == b"hello!"
    with pytest.raises(OSError, match="read-only"):
        pickle.loads(pickle.dumps(File(tmp_path / "out"))).write(b"x")
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(file)
