"""Futures, with `concurrent.futures` and with asyncio."""

import asyncio
import concurrent.futures
import os
import threading
import time

import hipfile_rs
import pytest
import torch
from hipfile_rs import File
from test_exit import locked


@pytest.fixture
def held(web):
    """An open object, and the gate that its reads wait at."""
    web.files["object"] = b"\1" * 4096
    file = File(f"{web.url}/object")
    gate = threading.Event()
    web.on_request = lambda _: gate.wait(60)
    yield file, gate
    gate.set()


def test_concurrent_futures_waits_for_ours_beside_its_own(held):
    file, gate = held
    read = file.read_async(bytearray(4096), 0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = pool.submit(int)
        assert concurrent.futures.wait([read, other], 0.2) == ({other}, {read})
    assert read.running() and not read.cancelled()
    gate.set()
    assert [it.result() for it in concurrent.futures.as_completed([read], 60)] == [4096]
    assert read.exception() is None


def test_a_callback_runs_with_nobody_waiting_and_at_once_if_the_work_has_ended(held):
    file, gate = held
    results = []
    called = threading.Event()
    read = file.read_async(bytearray(4096), 0)
    read.add_done_callback(lambda future: (results.append(future.result()), called.set()))
    gate.set()
    assert called.wait(60)
    read.add_done_callback(results.append)
    assert results == [4096, read]


def test_a_cancelled_future_ends_a_wait_and_says_so(held):
    read = held[0].read_async(bytearray(4096))
    read.cancel()
    assert concurrent.futures.wait([read], 60).done == {read}
    assert read.cancelled() and read.cancel()
    for ask in (read.result, read.exception):
        with pytest.raises(concurrent.futures.CancelledError):
            ask()


async def cancel_before_its_first_step(read):
    task = asyncio.ensure_future(read)
    task.cancel()
    await task


async def cancel_twice_while_it_waits(read):
    task = asyncio.ensure_future(read)
    for _ in range(2):
        await asyncio.sleep(0)
        task.cancel()
    await task


@pytest.mark.parametrize(
    "cancel",
    [
        cancel_before_its_first_step,
        cancel_twice_while_it_waits,
        lambda read: asyncio.wait_for(read, 0),
        lambda read: asyncio.wait_for(read, 0.05),
    ],
)
def test_no_byte_moves_after_a_task_has_been_cancelled(held, cancel):
    file, gate = held
    buffer = bytearray(4096)

    async def main():
        read = file.read_async(buffer)
        with pytest.raises((asyncio.CancelledError, TimeoutError)):
            await cancel(read)
        assert read.cancelled()
        gate.set()
        await file.read_async(bytearray(4096), 0)

    asyncio.run(main())
    assert not any(buffer)


def test_the_loop_runs_while_cancelled_work_has_yet_to_end(held):
    file, gate = held

    async def main():
        read = file.read_async(bytearray(4096), 0)
        # This stands for a piece that has started, and cannot be withdrawn.
        read.cancel = lambda: False
        task = asyncio.ensure_future(read)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0.1)
        assert not task.done()
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert read.done()

    asyncio.run(main())


def test_a_save_that_is_cancelled_with_its_task_is_a_warning(tmp_path):
    async def main():
        save = hipfile_rs.save_async({"w": torch.ones(4)}, tmp_path / "model", shard_bytes=1)
        asyncio.create_task(save)

    with locked(tmp_path / "model"), pytest.warns(RuntimeWarning, match="model.*cancelled"):
        asyncio.run(main())
    assert not any((tmp_path / "model").iterdir())


def test_many_tasks_may_await_one_future(held):
    file, gate = held

    async def main():
        read = file.read_async(bytearray(4096), 0)
        tasks = [asyncio.ensure_future(read) for _ in range(3)]
        await asyncio.sleep(0)
        gate.set()
        assert await asyncio.gather(*tasks) == [4096] * 3

    asyncio.run(main())


def test_ten_thousand_awaits_need_a_handful_of_descriptors(tmp_path):
    (tmp_path / "data").write_bytes(bytes(4096))
    file = File(tmp_path / "data")
    file.read_async(bytearray(64), 0).result()

    async def one():
        return await file.read_async(bytearray(64), 0)

    async def main():
        before = len(os.listdir("/proc/self/fd"))
        tasks = [asyncio.ensure_future(one()) for _ in range(10_000)]
        await asyncio.sleep(0)
        added = len(os.listdir("/proc/self/fd")) - before
        assert await asyncio.gather(*tasks) == [64] * 10_000
        return added

    # The workers that start meanwhile take a few.
    assert asyncio.run(main()) < 50


def test_no_thread_is_left_for_a_program_to_join(tmp_path):
    File(tmp_path / "data", "w").write_async(b"x").result()
    deadline = time.monotonic() + 60
    while "hipfile-notify" in [thread.name for thread in threading.enumerate()]:
        assert time.monotonic() < deadline
        time.sleep(0.05)
