"""The peers of `cargo xtask remote`: Run:ai's model streamer and KvikIO, loading from S3.

That program starts this script with keys and a loopback endpoint. dev/bench/src/remote/client.rs
has its questions. Both peers are told the shards' names, and allocate their memory on the clock.
"""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from child import Json, serve
from job import Clock, open_device, synchronize, words

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"


class Runai:
    """Streams every shard to the device. The first load's streamer and connections are kept."""

    def __init__(self) -> None:
        # The streamer would import its S3 package during the first load.
        import runai_model_streamer_s3  # noqa: F401
        from runai_model_streamer import SafetensorsStreamer

        self.new_streamer = SafetensorsStreamer
        self.streamer: Any = None
        self.loaded: dict[str, torch.Tensor] = {}

    def load(self, urls: list[str]) -> None:
        if self.streamer is None:
            self.streamer = self.new_streamer().__enter__()
        self.streamer.stream_files(urls, device=DEVICE)
        self.loaded = dict(self.streamer.get_tensors())

    def find(self, url: str, name: str, place: slice) -> torch.Tensor:
        return self.loaded[name].reshape(-1).view(torch.uint8)


class Kvikio:
    """Reads all the shards at once, each whole into one buffer. It parses no header."""

    def __init__(self) -> None:
        import kvikio

        self.open_url = kvikio.RemoteFile.open_s3_url
        self.loaded: dict[str, torch.Tensor] = {}

    def load(self, urls: list[str]) -> None:
        with ThreadPoolExecutor(len(urls)) as pool:
            files = list(pool.map(self.open_url, urls))
        reads = []
        for url, file in zip(urls, files, strict=True):
            buffer = self.loaded[url] = torch.empty(file.nbytes(), dtype=torch.uint8, device=DEVICE)
            reads.append(file.pread(buffer if ON_GPU else buffer.numpy()))
        for read in reads:
            read.get()

    def find(self, url: str, name: str, place: slice) -> torch.Tensor:
        return self.loaded[url][place]


class Client(Clock):
    def start(self, job: Json) -> str:
        # With other settings, a peer would look for keys and servers beyond this machine.
        has_keys = "AWS_ACCESS_KEY_ID" in os.environ and "AWS_SECRET_ACCESS_KEY" in os.environ
        is_loopback = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://127.0.0.1:")
        if not has_keys or not is_loopback:
            raise RuntimeError("the peers need static keys and a loopback endpoint")
        _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
        open_device(DEVICE)
        self.shards = {f"s3://{job['folder']}/{shard['path']}": shard for shard in job["shards"]}
        self.peer = Runai() if job["work"] == "Runai" else Kvikio()
        return torch.cuda.get_device_name() if ON_GPU else "the CPU"

    def check_and_erase(self, url: str, tensor: Json) -> int:
        """Returns the tensor's size. A later load may be given the same memory."""
        rows, columns = tensor["shape"]
        offset, size = tensor["offset"], 2 * rows * columns
        found = self.peer.find(url, tensor["name"], slice(offset, offset + size))
        if not torch.equal(found, words(self.shards[url]["base"] + offset, size, DEVICE)):
            raise ValueError(f"wrong bytes in {tensor['name']}")
        found.zero_()
        return len(found)

    def answer(self, question: Json) -> Json | None:
        if question["ask"] == "run":
            with self.clock():
                self.peer.load(list(self.shards))
            return None
        size = 0
        for url, shard in self.shards.items():
            size += sum(self.check_and_erase(url, tensor) for tensor in shard["tensors"])
        # hipfile's rows give their memory back to the driver too.
        self.peer.loaded.clear()
        synchronize()
        torch.cuda.empty_cache()
        return {"run": self.run(size)}


if __name__ == "__main__":
    client = Client()
    serve(client.start, client.answer)
