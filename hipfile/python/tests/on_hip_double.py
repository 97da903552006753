"""Cases for the HIP test double, whose streams can be held: on_hip_double.py CASE FILE."""

import asyncio
import ctypes
import signal
import sys
import threading
from concurrent.futures import CancelledError
from ctypes import c_size_t, c_uint64, c_void_p
from pathlib import Path

import hipfile_rs
import numpy as np
from hipfile_rs import File

HIP = ctypes.CDLL("libamdhip64.so.7")
DLPACK_ROCM = 10
SIZE = 1 << 20


def call(name, *arguments):
    assert getattr(HIP, name)(*arguments) == 0, name


class RocmTensor:
    """Bytes on a GPU. Its DLPack capsule is NumPy's, with another address and device."""

    def __init__(self, index=0, claimed_index=None):
        self.address = c_void_p()
        self.index = index if claimed_index is None else claimed_index
        call("hipSetDevice", index)
        call("hipMalloc", ctypes.byref(self.address), c_size_t(SIZE))
        call("hipSetDevice", 0)

    def __dlpack_device__(self):
        return DLPACK_ROCM, self.index

    def __dlpack__(self, stream):
        assert stream == 0
        capsule = np.empty(SIZE, np.uint8).__dlpack__()
        pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype = c_void_p
        pointer_of.argtypes = [ctypes.py_object, ctypes.c_char_p]
        header = pointer_of(capsule, b"dltensor")
        c_void_p.from_address(header).value = self.address.value
        (ctypes.c_int32 * 2).from_address(header + 8)[:] = self.__dlpack_device__()
        return capsule

    def fill_on_stream(self, byte):
        call("hipMemsetAsync", self.address, byte, c_size_t(SIZE), None)

    def bytes(self):
        found = ctypes.create_string_buffer(SIZE)
        call("hipSetDevice", self.index)
        call("hipMemcpy", found, self.address, c_size_t(SIZE), 2)
        call("hipSetDevice", 0)
        return found.raw


class Gate:
    """Holds the default stream, as a long kernel would."""

    def __init__(self):
        self.word = c_uint64(0)
        view = c_void_p()
        call("hipHostRegister", ctypes.byref(self.word), c_size_t(8), 0)
        call("hipHostGetDevicePointer", ctypes.byref(view), ctypes.byref(self.word), 0)
        call("hipStreamWaitValue64", None, view, c_uint64(1), 0, c_uint64(2**64 - 1))

    def open(self):
        self.word.value = 1


def raises(kind, words, work):
    try:
        work()
    except kind as failure:
        assert words in str(failure), failure
    else:
        raise AssertionError(f"there was no {kind}")


def round_trip(path):
    for index in [0, 2]:
        tensor = RocmTensor(index)
        assert File(path).read(tensor) == SIZE
        assert tensor.bytes() == path.read_bytes()
    assert hipfile_rs.bytes_moved()["staged"][0] == 2 * SIZE


def stream_order(path):
    tensor, gate = RocmTensor(), Gate()
    tensor.fill_on_stream(7)
    write = File(path, "w").write_async(tensor)
    raises(TimeoutError, "not ended", lambda: write.result(0.05))
    # The timer can only run if the wait has released the GIL.
    threading.Timer(0.05, gate.open).start()
    assert write.result() == SIZE
    assert path.read_bytes() == b"\x07" * SIZE


def interruption(path):
    tensor, gate = RocmTensor(), Gate()
    tensor.fill_on_stream(0)
    file = File(path)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    raises(KeyboardInterrupt, "", lambda: file.read(tensor))

    cancelled = file.read_async(tensor, 0)
    cancelled.cancel()
    raises(CancelledError, "cancelled", cancelled.result)

    timed_out = file.read_async(tensor, 0)
    raises(TimeoutError, "", lambda: asyncio.run(asyncio.wait_for(timed_out, 0.05)))
    assert timed_out.done()
    gate.open()
    call("hipDeviceSynchronize")
    assert tensor.bytes() == bytes(SIZE)


def bad_tensors(path):
    raises(ValueError, "is on device 1", lambda: File(path).read(RocmTensor(1, claimed_index=0)))
    freed = RocmTensor()
    call("hipFree", freed.address)
    raises(ValueError, "not device memory", lambda: File(path).read(freed))


def exit_with_work_in_flight(path):
    tensor, gate = RocmTensor(), Gate()
    tensor.fill_on_stream(7)
    File(path).read_async(RocmTensor())
    File(path.with_name("out"), "w").write_async(tensor)
    opener = threading.Timer(0.3, gate.open)
    opener.daemon = True
    opener.start()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
