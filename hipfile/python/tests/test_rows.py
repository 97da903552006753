"""Rows by their indices."""

import asyncio
import os

import numpy
import pytest
import safetensors
import torch
from conftest import bytes_read, run_in_fork
from hipfile_rs import File, Model
from hipfile_rs.safetensors import safe_open
from safetensors.torch import save_file

TABLE = torch.arange(5000 * 6 * 4, dtype=torch.float32).reshape(5000, 6, 4)
ROW_BYTES = TABLE[0].nbytes


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"before": torch.ones(3), "table": TABLE, "scalar": torch.tensor(1.0)}, path)
    return path


def table_of_file(path):
    offset = Model(path).tensors["table"].offset
    return File(path).table(ROW_BYTES, offset=offset, rows=len(TABLE))


@pytest.mark.parametrize("count", [0, 1, 16, 20_000])
@pytest.mark.parametrize("open_table", [table_of_file, lambda path: Model(path).table("table")])
def test_rows_come_in_any_order_blocking_and_in_the_background(path, device, open_table, count):
    table = open_table(path)
    assert (len(table), table.row_bytes) == (5000, ROW_BYTES)
    indices = torch.randint(-5000, 5000, (count,))

    async def awaited(rows, indices):
        return await table.read_rows_async(rows, indices, priority="high")

    for read, given in [
        (table.read_rows, indices.tolist()),
        (table.read_rows, indices.to(device)),
        (lambda *arguments: asyncio.run(awaited(*arguments)), indices.numpy().astype("int16")),
    ]:
        rows = torch.zeros(count, 6, 4, device=device)
        assert read(rows, given) == count * ROW_BYTES
        assert torch.equal(rows.cpu(), TABLE[indices])


def test_a_table_is_the_rest_of_its_file_only_if_that_is_whole_rows(tmp_path):
    numpy.save(tmp_path / "tokens.npy", numpy.arange(40, dtype="uint16").reshape(10, 4))
    file = File(tmp_path / "tokens.npy")
    rows = numpy.zeros((2, 4), "uint16")
    file.table(8, offset=128).read_rows(rows, [-1, 0])
    assert rows.tolist() == [[36, 37, 38, 39], [0, 1, 2, 3]]
    for arguments in [{"offset": 127}, {"offset": 4096}, {"offset": -8}, {"rows": -1}]:
        with pytest.raises(ValueError, match="rows"):
            file.table(8, **arguments)


def test_bad_input_is_refused_before_any_byte_moves(path):
    model = Model(path)
    table, rows = model.table("table"), torch.zeros(2, 6, 4)
    for index in (5000, -5001):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            table.read_rows(rows, [0, index])
    with pytest.raises(ValueError, match="not 3 rows"):
        table.read_rows(rows, [0, 1, 2])
    with pytest.raises(TypeError, match="integers"):
        table.read_rows(rows, numpy.zeros(2))
    with pytest.raises(ValueError, match="scalar"):
        model.table("scalar")
    with pytest.raises(KeyError):
        model.table("other")
    assert not rows.any()


def test_a_file_that_is_cut_short_is_an_error(path, device):
    table, rows = Model(path).table("table"), torch.zeros(5000, 6, 4, device=device)
    table.read_rows(rows, range(5000))
    os.truncate(path, 10_000)
    with pytest.raises(EOFError):
        table.read_rows(rows, range(5000))


@pytest.mark.parametrize(
    "index",
    [
        [3, 7, 3, -1],
        [],
        torch.tensor([[4999, 0], [2, 2]]),
        torch.tensor(9),
        numpy.arange(30)[::-3],
        torch.arange(5000) % 1000 == 0,
        ([3, 7], slice(1, 5, 2)),
        ([3, 7], ..., [0, 3]),
        (torch.tensor([1, 2], dtype=torch.int32), None, 5),
    ],
    ids=lambda index: " ".join(repr(index).split())[:40],
)
def test_get_slice_reads_only_the_rows_that_an_index_chooses(path, device, index):
    with safe_open(path, "pt", device) as file:
        before = bytes_read()
        found = file.get_slice("table")[index]
        assert bytes_read() - before <= 10 * ROW_BYTES
    assert found.device.type == device
    assert torch.equal(found.cpu(), TABLE[index.copy() if hasattr(index, "flags") else index])


def test_get_slice_refuses_a_row_that_the_stock_one_refuses(path):
    for opener in (safe_open, safetensors.safe_open):
        with opener(path, "pt") as file, pytest.raises(IndexError):
            file.get_slice("table")[[0, 5000]]


def read_in_worker(table, path):
    rows = numpy.zeros((3, 6, 4), "float32")
    table.read_rows(rows, [7, -1, 7])
    assert numpy.array_equal(rows, TABLE.numpy()[[7, -1, 7]])
    with pytest.raises(IndexError):
        table.read_rows(rows, [0, 0, 5000])
    with safe_open(path, "pt") as file:
        assert numpy.array_equal(file.get_slice("table")[[7, -1, 7]].numpy(), rows)


def test_a_forked_worker_reads_rows_too(path):
    table = table_of_file(path)
    table.read_rows(torch.zeros(20, 6, 4), range(20))
    run_in_fork(read_in_worker, table, path)


def test_rows_of_an_object(prefix, path):
    prefix.put("model.safetensors", path.read_bytes())
    with safe_open(prefix / "model.safetensors", "pt") as file:
        assert torch.equal(file.get_slice("table")[[4999, 0, 0]], TABLE[[4999, 0, 0]])
