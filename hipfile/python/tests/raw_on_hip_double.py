"""Raw transfers on the HIP test double, with a stand-in for PyTorch: raw_on_hip_double.py FILE."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

from hipfile_rs import transfer_raw
from on_hip_double import SIZE, Gate, RocmTensor, call, raises

PAGE = 1024


def gpu(index):
    return SimpleNamespace(type="cuda", index=index)


class Event:
    """An event behind the default stream's work."""

    device = gpu(0)

    def __init__(self):
        self.handle = ctypes.c_void_p()
        call("hipEventCreateWithFlags", ctypes.byref(self.handle), 0)
        call("hipEventRecord", self.handle, None)
        self.event_id = self.handle.value

    def __del__(self):
        call("hipEventDestroy", self.handle)


def whole(tensor):
    return [(tensor.address.value, SIZE, 0)]


def pages_of_several_allocations(path):
    tensors = [RocmTensor(index=2) for _ in range(5)]
    pages = range(0, SIZE, PAGE)
    ranges = [(t.address.value + at, PAGE, at) for at in reversed(pages) for t in tensors]
    assert transfer_raw("read", [(path, ranges)], device=gpu(2)).result() == 5 * SIZE
    assert all(tensor.bytes() == path.read_bytes() for tensor in tensors)


def wrong_addresses(path):
    good, freed, elsewhere = RocmTensor(), RocmTensor(), RocmTensor(index=1)
    on_host = ctypes.create_string_buffer(SIZE)
    call("hipFree", freed.address)

    def write(ranges):
        return lambda: transfer_raw("write", [(path, whole(good) + ranges)], device=gpu(0))

    raises(ValueError, "not device memory", write(whole(freed)))
    raises(ValueError, "not device memory", write([(ctypes.addressof(on_host), SIZE, SIZE)]))
    raises(ValueError, "is on device 1", write(whole(elsewhere)))
    raises(ValueError, "allocation ends", write([(good.address.value + 1, SIZE, SIZE)]))
    raises(
        ValueError, "event is on", lambda: transfer_raw("read", [], device=gpu(1), after=Event())
    )
    assert not path.exists()


def order(path, new_event):
    tensor, gate = RocmTensor(), Gate()
    tensor.fill_on_stream(7)
    write = transfer_raw("write", [(path, whole(tensor))], device=gpu(0), after=new_event())
    raises(TimeoutError, "not ended", lambda: write.result(0.05))
    gate.open()
    assert write.result() == SIZE
    assert path.read_bytes() == b"\x07" * SIZE
    call("hipHostUnregister", ctypes.byref(gate.word))


def later_work_is_not_waited_for(path):
    tensor = RocmTensor()
    tensor.fill_on_stream(7)
    event = Event()
    gate = Gate()
    transfer_raw("write", [(path, whole(tensor))], device=gpu(0), after=event).result(30)
    gate.open()
    call("hipDeviceSynchronize")
    assert path.read_bytes() == b"\x07" * SIZE


if __name__ == "__main__":
    sys.modules["torch"] = SimpleNamespace(
        Event=Event,
        cuda=SimpleNamespace(
            Event=Event,
            is_initialized=lambda: True,
            current_stream=lambda _: SimpleNamespace(cuda_stream=0),
        ),
        device=lambda device: device,
        version=SimpleNamespace(hip="7.0"),
    )
    data = Path(sys.argv[1])
    pages_of_several_allocations(data)
    wrong_addresses(data.with_name("refused"))
    order(data.with_name("after the stream"), lambda: None)
    order(data.with_name("after an event"), Event)
    later_work_is_not_waited_for(data.with_name("before later work"))
