"""The peers of `cargo xtask remote`: Run:ai's model streamer and KvikIO, loading from S3.

That program starts this script with keys and a loopback endpoint, and gives it orders as lines of
JSON. Both peers are told the shards' names, and their memory is allocated inside the timing.
"""

import json
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch

# As in dev/bench/remote/src/content.rs.
MULTIPLIER = 0x5851_F42D_4C95_7F2D
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"

Json = dict[str, Any]


def check_and_erase(data: torch.Tensor, shard: Json, offset: int, size: int) -> int:
    """Fails unless `data` is `size` bytes at `offset` of the shard, and returns `size`."""
    found = data.reshape(-1).view(torch.uint8)
    first = (shard["number"] << 40) + offset // 8
    expected = (torch.arange(size // 8, device=DEVICE) + first) * MULTIPLIER
    if not torch.equal(found, expected.view(torch.uint8)):
        raise ValueError(f"wrong bytes after offset {offset} of {shard['name']}")
    # A later load may be given the same memory.
    found.zero_()
    return size


class Peer(Protocol):
    def run(self) -> None:
        """Loads the model."""

    def check(self) -> int:
        """Checks and drops what was loaded, and returns its size."""


class Runai:
    """Streams every shard to the device. The first load's streamer and connections are kept."""

    def __init__(self, shards: list[Json], urls: list[str]) -> None:
        # The streamer would import its S3 package during the first load.
        import runai_model_streamer_s3  # noqa: F401
        from runai_model_streamer import SafetensorsStreamer

        self.new_streamer = SafetensorsStreamer
        self.shards = shards
        self.urls = urls
        self.streamer: Any = None
        self.tensors: dict[str, torch.Tensor] = {}

    def run(self) -> None:
        if self.streamer is None:
            self.streamer = self.new_streamer().__enter__()
        self.streamer.stream_files(self.urls, device=DEVICE)
        self.tensors = dict(self.streamer.get_tensors())

    def check(self) -> int:
        return sum(
            check_and_erase(self.tensors.pop(entry["name"]), shard, entry["offset"], entry["bytes"])
            for shard in self.shards
            for entry in shard["tensors"]
        )


class Kvikio:
    """Reads all the shards at once, each whole into one buffer. It parses no header."""

    def __init__(self, shards: list[Json], urls: list[str]) -> None:
        import kvikio

        self.open_url = kvikio.RemoteFile.open_s3_url
        self.shards = shards
        self.urls = urls
        self.buffers: list[torch.Tensor] = []

    def run(self) -> None:
        with ThreadPoolExecutor(len(self.urls)) as pool:
            files = list(pool.map(self.open_url, self.urls))
        reads = []
        for file in files:
            buffer = torch.empty(file.nbytes(), dtype=torch.uint8, device=DEVICE)
            self.buffers.append(buffer)
            reads.append(file.pread(buffer if ON_GPU else buffer.numpy()))
        for read in reads:
            read.get()

    def check(self) -> int:
        size = 0
        for shard, buffer in zip(self.shards, self.buffers, strict=True):
            start = shard["tensors"][0]["offset"]
            size += check_and_erase(buffer[start:], shard, start, shard["bytes"] - start)
        self.buffers.clear()
        return size


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def prepare(job: Json) -> Peer:
    # With other settings, a peer would look for keys and servers beyond this machine.
    has_keys = "AWS_ACCESS_KEY_ID" in os.environ and "AWS_SECRET_ACCESS_KEY" in os.environ
    if not has_keys or not os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://127.0.0.1:"):
        raise RuntimeError("the peers need static keys and a loopback endpoint")
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    # The first use of the device starts its driver, which is no part of a load.
    torch.zeros(1, device=DEVICE)
    synchronize()
    shards = job["layout"]["shards"]
    urls = [f"s3://{job['folder']}/{shard['name']}" for shard in shards]
    return Runai(shards, urls) if job["work"] == "Runai" else Kvikio(shards, urls)


def timed_run(peer: Peer) -> Json:
    cpu_before = time.process_time()
    began = time.perf_counter()
    peer.run()
    synchronize()
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "cpu_seconds": time.process_time() - cpu_before}


def checked(peer: Peer) -> Json:
    size = peer.check()
    synchronize()
    # hipfile's rows give their memory back to the driver too.
    torch.cuda.empty_cache()
    return {"bytes": size}


def main() -> None:
    # The peers' native code may print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(outcome: Json) -> None:
        print(json.dumps(outcome), file=answers, flush=True)

    try:
        peer = prepare(json.loads(sys.stdin.readline()))
        answer({"Ok": torch.cuda.get_device_name() if ON_GPU else "the CPU, for the peers"})
        for line in sys.stdin:
            answer({"Ok": timed_run(peer) if json.loads(line) == "Run" else checked(peer)})
    # Whatever stops a peer becomes its row of the table.
    except Exception as error:  # noqa: BLE001
        answer({"Err": f"{type(error).__name__}: {error}"})


if __name__ == "__main__":
    main()
