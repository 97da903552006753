"""Makes the archive of vLLM for a machine with no network: bundle.py REQUIREMENT ARCHIVE

That machine has a Hopper GPU, Python 3.12, PyTorch 2.11 or later, Triton and transformers. vLLM's
kernels use PyTorch's stable ABI, so they load there. The archive has what the offline engine needs.
"""

import mmap
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

# What vLLM imports, beyond the packages that come with PyTorch and transformers.
IMPORTS = [
    "annotated-types",
    "blake3",
    "cachetools",
    "cbor2",
    "compressed-tensors==0.20.1",
    "fastapi==0.136.3",
    "httpcore2",
    "httpx2",
    "jiter",
    "loguru",
    "msgspec",
    "openai==3.76.1",
    "orjson",
    "oss-harmony",
    "partial-json-parser",
    "pybase64",
    "pydantic==2.14.4",
    "pydantic-core==2.50.5",
    "pyzmq",
    "setproctitle",
    "sniffio",
    "starlette",
    "truststore",
    "typing-extensions",
    "typing-inspection",
]

# vLLM imports these, and uses them only for structured output or to serve HTTP.
UNUSED_IMPORTS = ["llguidance", "meteorjson", "xgrammar"]

KERNELS = {"_C_stable_libtorch", "_moe_C_stable_libtorch", "_vllm_fa3_C"}
HELPERS = {"cumem_allocator", "fs_io_C", "spinloop"}
UNUSED_FILES = ["vllm-rs", "deep_gemm", "fmha_sm100"]

FAT_BINARY_MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
FAT_BINARY_HEAD = struct.Struct("<8sQ")
IMAGE_HEAD = struct.Struct("<HHIQ12xI")
MACHINE_CODE = 2
HOPPER = 90


def install(site: Path, requirements: list[str]) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    machine = ["--python-version=3.12", "--only-binary=:all:"]
    machine += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_27", "_2_28")]
    subprocess.run([*pip, *machine, f"--target={site}", *requirements], check=True)


def blank_other_gpus(library: Path) -> None:
    """Most of a library is code for other GPUs. As zeros it takes no room in the archive."""
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        position = 0
        while (position := data.find(FAT_BINARY_MAGIC, position)) != -1:
            _, images_size = FAT_BINARY_HEAD.unpack_from(data, position)
            position += FAT_BINARY_HEAD.size
            end = position + images_size
            while position < end:
                kind, _, head_size, size, architecture = IMAGE_HEAD.unpack_from(data, position)
                position += head_size
                if kind != MACHINE_CODE or architecture != HOPPER:
                    data[position : position + size] = bytes(size)
                position += size


def main() -> None:
    requirement, archive = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        install(site, [requirement, *IMPORTS])
        for library in list(site.glob("vllm/**/*.so")):
            module = library.name.partition(".")[0]
            if module in KERNELS:
                blank_other_gpus(library)
                subprocess.run(["strip", library], check=True)
            elif module not in HELPERS:
                library.unlink()
        for module in UNUSED_IMPORTS:
            (site / f"{module}.py").write_text(Path(__file__).with_name("unused.py").read_text())

        excluded = [f"--exclude=./vllm/{name}" for name in UNUSED_FILES]
        excluded += [f"--exclude=./vllm/third_party/{name}" for name in UNUSED_FILES]
        excluded += [f"--exclude=*.{ending}" for ending in ("css", "js", "md", "pyi")]
        excluded += ["--exclude=RECORD"]
        tar = ["tar", "--use-compress-program=xz -7 -T0", *excluded]
        subprocess.run([*tar, "-cf", f"{archive}.part", "-C", site, "."], check=True)
    Path(f"{archive}.part").rename(archive)


if __name__ == "__main__":
    main()
