"""Other people's bindings for hipFile move real bytes through our library, on the HIP double.

Usage: clients.py NAME FOLDER. Each runs in a process of its own, as its users would run it.
"""

import ctypes
import os
import random
import sys
from pathlib import Path

HIP = ctypes.CDLL("libamdhip64.so")
DATA = random.Random(1).randbytes(3 << 20)


def device_memory():
    pointer = ctypes.c_void_p()
    assert HIP.hipMalloc(ctypes.byref(pointer), ctypes.c_size_t(len(DATA))) == 0
    return pointer


def download(pointer):
    found = ctypes.create_string_buffer(len(DATA))
    assert HIP.hipMemcpy(found, pointer, ctypes.c_size_t(len(DATA)), 2) == 0
    return found.raw


def through_file_handles(module, source, asynchronous):
    memory, copy, size = device_memory(), source.with_name("copy"), len(DATA)
    with (
        module.Driver(),
        module.Buffer.from_ctypes_void_p(memory, size, 0) as buffer,
        module.FileHandle(source, os.O_RDONLY | os.O_DIRECT) as reader,
        module.FileHandle(copy, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_DIRECT) as writer,
    ):
        assert reader.read(buffer, size, 0, 0) == size
        assert download(memory) == DATA
        assert writer.write(buffer, size - 1, 0, 1) == size - 1
        assert copy.read_bytes() == DATA[1:]
        if asynchronous:
            stream = ctypes.c_void_p()
            assert HIP.hipStreamCreateWithPriority(ctypes.byref(stream), 1, 0) == 0
            with module.Stream(stream.value, 7):
                read = reader.read_async(buffer, size - 5, 5, 0, stream.value)
                write = writer.write_async(buffer, size, 0, 0, stream.value)
                assert HIP.hipStreamSynchronize(stream) == 0
            assert (read.bytes_done, write.bytes_done) == (size - 5, size)
            assert copy.read_bytes() == DATA[5:] + DATA[-5:]


def hipfile(source):
    import hipfile

    through_file_handles(hipfile, source, asynchronous=True)


def rocm_bindings(source):
    import rocm.hipfile

    through_file_handles(rocm.hipfile, source, asynchronous=False)


def fastsafetensors(source):
    from fastsafetensors import cpp

    cpp.load_library_functions("libamdhip64.so")
    assert cpp.is_hip_found() and cpp.is_cufile_found() and cpp.init_gds() == 0
    memory, size, part = device_memory(), len(DATA), 1 << 20
    buffer = cpp.gds_device_buffer(memory.value, size, True)
    assert buffer.cufile_register(0, size) == 0
    file, reader = cpp.gds_file_handle(str(source), True, True), cpp.gds_file_reader(4, True, 0)
    reads = [reader.submit_read(file, buffer, at, part, at, size) for at in range(0, size, part)]
    assert all(reader.wait_read(read) >= 0 for read in reads)
    assert download(memory) == DATA


if __name__ == "__main__":
    path = Path(sys.argv[2]) / "data"
    path.write_bytes(DATA)
    globals()[sys.argv[1]](path)
    print(f"OK  {sys.argv[1]} (hip, on the double)")
