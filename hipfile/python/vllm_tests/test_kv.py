"""The KV file backend, as vLLM's offloading connector builds and drives it on each rank."""

import json
import os
import threading
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import rank
import torch

LAYERS = 4
BLOCKS = 32
BLOCKS_PER_FILE = 4
PAGE_BYTES = 16 * 2 * 64 * 2


class Cache:
    """One rank's KV cache, with the worker that moves its blocks."""

    def __init__(self, config):
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
            build_offloading_config,
        )
        from vllm.v1 import kv_cache_interface as layout
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_offload import base
        from vllm.v1.kv_offload.factory import OffloadingSpecFactory

        page = layout.AttentionSpec(
            block_size=16, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
        )
        manager = layout.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = layout.KVCacheGroup({f"layer{n}": page for n in range(LAYERS)}, manager, 16)
        stage = layout.KVCacheStage(
            LAYERS * PAGE_BYTES, frozenset(f"layer{n}" for n in range(LAYERS))
        )
        whole = layout.KVCacheConfig(
            BLOCKS, [], [group], global_kv_cache_groups=(group,), pipeline_stages=(stage,)
        )
        offloading = build_offloading_config(config, whole)
        self.spec = OffloadingSpecFactory.create_spec(offloading)
        self.layers = [torch.zeros(BLOCKS, PAGE_BYTES, dtype=torch.int8) for _ in range(LAYERS)]
        self.caches = base.CanonicalKVCaches(
            [base.CanonicalKVCacheTensor(layer, PAGE_BYTES) for layer in self.layers],
            [[base.CanonicalKVCacheRef(n, PAGE_BYTES) for n in range(LAYERS)]],
        )
        self.worker = self.spec.get_worker(self.caches)

    def fill(self):
        for layer, pages in zip(self.layers, contents_of_rank(rank.number), strict=True):
            layer.copy_(pages)

    def key(self, name):
        from vllm.v1.kv_offload.base import make_offload_key

        return make_offload_key(name.encode() * 32, 0)

    def path(self, name):
        return Path(self.spec.file_mapper.get_file_name(self.key(name)))

    def job(self, names, blocks, first=0):
        from vllm.v1.kv_offload.base import GPULoadStoreSpec
        from vllm.v1.kv_offload.fs.common import FSLoadStoreSpec
        from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

        on_device = GPULoadStoreSpec(blocks, group_sizes=[len(blocks)], block_indices=[first])
        files = FSLoadStoreSpec([self.key(name) for name in names])
        return resolve_device_pointers(on_device, self.caches), files

    def store(self, names, blocks, first=0):
        self.worker.submit_store(1, *self.job(names, blocks, first))
        return self.finish()

    def load(self, names, blocks, first=0):
        pointers, files = self.job(names, blocks, first)
        self.worker.submit_load(1, files, pointers)
        return self.finish()

    def finish(self):
        """Polls as vLLM does, and returns whether the job succeeded."""
        while not (finished := self.worker.get_finished()):
            time.sleep(0.001)
        (result,) = finished
        return result.success


@contextmanager
def open_cache(model, folder):
    extra = {
        "spec_name": "FSOffloadingSpec",
        "fs_backend": "hipfile",
        "root_dir": str(folder),
        "blocks_per_chunk": BLOCKS_PER_FILE,
    }
    transfer = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    flags = ["--tensor-parallel-size", str(rank.COUNT), "--block-size", "16"]
    with rank.engine(model, *flags, "--kv-transfer-config", json.dumps(transfer)) as config:
        cache = Cache(config)
        try:
            yield cache
        finally:
            cache.worker.shutdown()


def contents_of_rank(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(1, 128, (LAYERS, BLOCKS, PAGE_BYTES), generator=generator).to(torch.int8)


STORED = [9, 3, 30, 4, 17, 5, 6, 1]


def store_two_files(model, folder):
    with open_cache(model, folder) as cache:
        cache.fill()
        _, before = rank.bytes_moved()
        assert cache.store("ab", STORED)
        return [cache.path(name) for name in "ab"], rank.bytes_moved()[1] - before


def load_all_but_the_first_block(model, folder):
    with open_cache(model, folder) as cache:
        before, _ = rank.bytes_moved()
        assert cache.load("ab", list(range(10, 17)), first=1)
        return torch.stack(cache.layers).numpy(), rank.bytes_moved()[0] - before


def test_each_ranks_blocks_go_to_its_files_and_come_back_to_a_new_worker(
    on_ranks, smollm, tmp_path
):
    stores = on_ranks(store_two_files, smollm, tmp_path)
    loads = on_ranks(load_all_but_the_first_block, smollm, tmp_path)
    for number, ((paths, written), (found, read)) in enumerate(zip(stores, loads, strict=True)):
        pages = contents_of_rank(number)
        assert paths[0].read_bytes() == pages[:, STORED[:4]].numpy().tobytes()
        assert paths[1].read_bytes() == pages[:, STORED[4:]].numpy().tobytes()
        wanted = torch.zeros_like(pages)
        wanted[:, 10:17] = pages[:, STORED[1:]]
        assert torch.equal(torch.from_numpy(found), wanted)
        assert (written, read) == (8 * LAYERS * PAGE_BYTES, 7 * LAYERS * PAGE_BYTES)
    assert not list(tmp_path.rglob("*.tmp"))


def store_one_block_over_a_whole_file(model, folder):
    with open_cache(model, folder) as cache:
        cache.fill()
        assert cache.store("a", STORED[:4])
        whole = cache.path("a").read_bytes()
        assert cache.store("a", STORED[3:4], first=3)
        return cache.path("a").read_bytes() == whole


def test_a_file_that_exists_is_kept(on_ranks, smollm, tmp_path):
    assert all(on_ranks(store_one_block_over_a_whole_file, smollm, tmp_path))


def fail_in_each_way(model, folder):
    with open_cache(model, folder) as cache:
        blocks = STORED[:4]
        outcomes = {"missing": cache.load("a", blocks), "store": cache.store("a", blocks)}
        outcomes["load"] = cache.load("a", blocks)
        cache.path("a").write_bytes(b"short")
        outcomes["short"] = cache.load("a", blocks)
        cache.path("b").parent.parent.touch()
        outcomes["no folder"] = cache.store("b", blocks)
        return outcomes


def test_a_job_that_fails_is_reported_and_the_worker_goes_on(on_ranks, smollm, tmp_path):
    wanted = {"missing": False, "store": True, "load": True, "short": False, "no folder": False}
    assert on_ranks(fail_in_each_way, smollm, tmp_path) == [wanted] * rank.COUNT


def load_damaged_files(model, folder):
    with open_cache(model, folder) as cache:
        cache.fill()
        names, blocks = "abcdef", list(range(24))
        assert cache.store(names, blocks)
        cache.path("a").write_bytes(bytes(4 * LAYERS * PAGE_BYTES))
        os.truncate(cache.path("c"), PAGE_BYTES)
        os.removexattr(cache.path("d"), "user.hipfile.crc32c")
        os.truncate(cache.path("d"), 0)
        os.setxattr(cache.path("f"), "user.hipfile.crc32c", b"?")
        assert not cache.load(names, blocks)
        assert [name for name in names if cache.path(name).exists()] == ["b", "e"]
        cache.fill()
        assert cache.store(names, blocks) and cache.load(names, blocks)


def test_each_file_that_is_zeroed_or_short_becomes_a_miss(on_ranks, smollm, tmp_path):
    on_ranks(load_damaged_files, smollm, tmp_path)


def store_on_a_mount_that_hangs(model, folder):
    with open_cache(model, folder) as cache:
        job = cache.job("a", STORED[:4])
        has_recovered = threading.Event()
        with mock.patch("os.path.exists", lambda _: not has_recovered.wait(60)):
            cache.worker.submit_store(1, *job)
            finished_early = cache.worker.get_finished()
            has_recovered.set()
            cache.worker.wait({1})
        return finished_early, cache.path("a").exists(), cache.finish()


def test_a_slow_mount_does_not_hold_vllms_thread(on_ranks, smollm, tmp_path):
    assert (
        on_ranks(store_on_a_mount_that_hangs, smollm, tmp_path) == [([], True, True)] * rank.COUNT
    )


def open_at_a_url(model, url, folder):
    with chdir(folder), open_cache(model, url):
        pass


def test_a_url_is_refused_at_start_up(on_ranks, smollm, prefix, tmp_path):
    with pytest.raises(ValueError, match="only local paths"):
        on_ranks(open_at_a_url, smollm, prefix, tmp_path)
    assert list(tmp_path.iterdir()) == []
