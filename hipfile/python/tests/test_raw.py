"""Transfers between files by path and memory by address."""

import gc
from array import array

import hipfile_rs
import numpy as np
import pytest
import torch
from conftest import bytes_of, needs_gpu
from hipfile_rs import transfer_raw

# About a third of a second of a GPU's clock.
SLOW_CYCLES = 500_000_000


def random_bytes(*shape, device):
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=device)


def whole(tensor, offset=0):
    return [(tensor.data_ptr(), tensor.nbytes, offset)]


def totals():
    """The bytes that the engine has read, and those that it has written."""
    return np.sum(list(hipfile_rs.bytes_moved().values()), axis=0)


def test_thousands_of_pages_of_many_tensors_go_to_their_files_and_back(device, tmp_path):
    layers, pages, page_bytes = 12, 300, 4099
    sources = [random_bytes(pages, page_bytes, device=device) for _ in range(layers)]
    targets = [torch.zeros_like(source) for source in sources]
    paths = [tmp_path / f"{page % 7}" / "new" / f"{page}.bin" for page in range(pages)]

    def ranges(cache, page):
        return [
            (layer[page].data_ptr(), page_bytes, number * page_bytes)
            for number, layer in enumerate(cache)
        ]

    size = layers * pages * page_bytes
    before = totals()
    stores = [(path, ranges(sources, page)) for page, path in enumerate(paths)]
    assert transfer_raw("write", stores, device=device).result() == size
    for page, path in enumerate(paths):
        assert path.read_bytes() == b"".join(bytes_of(source[page]) for source in sources)

    loads = [(path, ranges(targets, pages - 1 - page)) for page, path in enumerate(paths)]
    assert transfer_raw("read", loads, device=device).result() == size
    for source, target in zip(sources, targets, strict=True):
        assert torch.equal(target, source.flip(0))
    assert list(totals() - before) == [size, size]


@pytest.mark.parametrize(
    "form",
    [
        iter,
        lambda ranges: [list(triple) for triple in ranges],
        lambda ranges: np.array(ranges, np.uint64),
        lambda ranges: np.asfortranarray(np.array(ranges, np.int64)),
        torch.tensor,
    ],
    ids=["iterator", "lists", "unsigned", "columns", "tensor"],
)
def test_ranges_come_as_lists_or_arrays(device, tmp_path, form):
    path = tmp_path / "file"
    path.write_bytes(b"abcdef")
    target = torch.zeros(6, dtype=torch.uint8, device=device)
    address = target.data_ptr()
    ranges = form([(address + 3, 2, 0), (0, 0, 99), (address, 1, 5)])
    assert transfer_raw("read", [(path, ranges)], device=target.device).result() == 3
    assert bytes_of(target) == b"f\0\0ab\0"


def test_a_write_replaces_the_file_and_leaves_zeros_in_its_gaps(device, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"x" * 100)
    source = random_bytes(4, device=device)
    transfer_raw("write", [(path, whole(source, 2) + whole(source, 9))], device=device).result()
    assert path.read_bytes() == bytes(2) + bytes_of(source) + bytes(3) + bytes_of(source)
    assert list(tmp_path.iterdir()) == [path]


def test_no_ranges_move_nothing(device, tmp_path):
    assert transfer_raw("write", [], device=device).result() == 0
    assert transfer_raw("read", [(tmp_path / "missing", [])], device=device).result() == 0
    with pytest.raises(ValueError, match="no bytes to write"):
        transfer_raw("write", [(tmp_path / "empty", [])], device=device)


def test_a_missing_file_is_named_and_the_others_are_read(device, tmp_path):
    (tmp_path / "hit").write_bytes(b"abcd")
    missed, hit = torch.zeros(2, 4, dtype=torch.uint8, device=device)
    files = [(tmp_path / "miss", whole(missed)), (tmp_path / "hit", whole(hit))]
    with pytest.raises(FileNotFoundError, match="miss"):
        transfer_raw("read", files, device=device).result()
    assert bytes_of(hit) == b"abcd"


def test_a_short_file_is_an_error(device, tmp_path):
    (tmp_path / "short").write_bytes(b"abc")
    target = torch.zeros(4, dtype=torch.uint8, device=device)
    with pytest.raises(EOFError, match="short"):
        transfer_raw("read", [(tmp_path / "short", whole(target))], device=device).result()


def test_destinations_that_overlap_are_refused(device, tmp_path):
    (tmp_path / "file").write_bytes(b"abcd")
    target = torch.zeros(6, dtype=torch.uint8, device=device)
    files = [(tmp_path / "file", whole(target[:4])), (tmp_path / "file", whole(target[2:]))]
    with pytest.raises(ValueError, match="overlap"):
        transfer_raw("read", files, device=device)
    assert not target.any()


@pytest.mark.parametrize(
    "bad", [(0, 1, 0), (-8, 1, 0), (8, -1, 0), (8, 1, -1), (2**63 - 1, 2, 0), (8, 1, 2**63)]
)
def test_a_range_out_of_bounds_stops_the_whole_call(device, tmp_path, bad):
    source = random_bytes(4, device=device)
    files = [(tmp_path / "good", whole(source)), (tmp_path / "bad", [bad])]
    with pytest.raises(ValueError, match="out of bounds"):
        transfer_raw("write", files, device=device)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "ranges",
    [
        [(8, 1), (8, 1, 0, 0)],
        [(8.0, 1, 0)],
        array("q", [8, 1, 0]),
        np.ones((1, 3)),
        np.ones(3, int),
    ],
)
def test_ranges_that_are_not_three_integers_are_refused(tmp_path, ranges):
    with pytest.raises(TypeError, match="three integers"):
        transfer_raw("read", [(tmp_path / "file", ranges)], device="cpu")


def test_a_bad_direction_device_or_event_is_refused(device):
    with pytest.raises(ValueError, match="direction"):
        transfer_raw("store", [], device=device)
    with pytest.raises(ValueError, match="neither a CPU nor a GPU"):
        transfer_raw("read", [], device="meta")
    with pytest.raises(TypeError, match="not a PyTorch event"):
        transfer_raw("read", [], device=device, after=1234)
    with pytest.raises(ValueError, match="never been recorded"):
        transfer_raw("read", [], device=device, after=torch.Event(device))


@needs_gpu
def test_the_driver_checks_a_gpus_addresses(tmp_path):
    on_gpu = random_bytes(4, device="cuda")
    on_host = on_gpu.cpu()
    path = tmp_path / "file"
    with pytest.raises(ValueError, match="is not device memory"):
        transfer_raw("write", [(path, whole(on_gpu) + whole(on_host, 4))], device="cuda")
    with pytest.raises(ValueError, match="its allocation ends"):
        transfer_raw("write", [(path, [(on_gpu.data_ptr(), 1 << 45, 0)])], device="cuda")
    assert not path.exists()


@needs_gpu
def test_it_starts_after_the_current_stream(tmp_path):
    source = torch.zeros(4096, dtype=torch.uint8, device="cuda").fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        source.fill_(7)
        future = transfer_raw("write", [(tmp_path / "file", whole(source))], device="cuda")
    future.result()
    assert (tmp_path / "file").read_bytes() == b"\7" * 4096


@needs_gpu
@pytest.mark.parametrize("new_event", [torch.Event, torch.cuda.Event])
def test_it_starts_after_an_event_that_the_caller_has_dropped(device, tmp_path, new_event):
    sevens = torch.full((4096,), 7, dtype=torch.uint8, device="cuda")
    source = torch.zeros(4096, dtype=torch.uint8, device=device, pin_memory=device == "cpu")
    torch.cuda.synchronize()
    event = new_event()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        source.copy_(sevens, non_blocking=True)
        event.record()
    files = [(tmp_path / "file", whole(source))]
    future = transfer_raw("write", files, device=device, after=event)
    del event
    gc.collect()
    future.result()
    assert (tmp_path / "file").read_bytes() == b"\7" * 4096
