"""`hipfile_rs.dcp` in one process."""

import fractions
import gc
import io
import json
import pickle
import threading
import time
import weakref
from dataclasses import replace

import pytest
import safetensors.torch as stock
import torch
import torch.distributed.checkpoint as dcp
from conftest import bytes_read
from hipfile_rs.dcp import Reader, Stager, Writer, _stager
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.utils._pytree import tree_map_only


class Boxed(torch.Tensor):
    """A subclass that wraps one tensor, as a float8 training weight does."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Boxed(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, operation, _, args, kwargs=None):
        args = tree_map_only(Boxed, lambda it: it.inner, args)
        return tree_map_only(torch.Tensor, cls, operation(*args, **kwargs or {}))


class Opaque(Boxed):
    def __tensor_flatten__(self):
        return [], None


def training_state(device, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(200, 200, device=device) for _ in range(3)))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * seed, betas=(0.1 * seed, 0.9))
    for _ in range(seed):
        model(torch.randn(4, 200, device=device)).sum().backward()
        optimizer.step()
    fused = torch.randn(6, 100, device=device)
    tensors = {
        "views": [fused[:2], fused, fused[1:], fused[:, 70:]],
        "model": model.state_dict(),
        "moments": optimizer.state_dict()["state"],
        "strided": torch.randn(50, 90, device=device).bfloat16().T,
        "listed": [torch.randn((), device=device), torch.empty(0, 3, device=device)],
        "generator": torch.get_rng_state(),
    }
    values = {"step": seed, "names": ["run", str(seed)], "nothing": None, "raw": bytes([seed])}
    return {
        "tensors": tensors,
        "values": values | {"groups": optimizer.state_dict()["param_groups"]},
    }


def assert_equal(found, expected):
    torch.testing.assert_close(found["tensors"], expected["tensors"], rtol=0, atol=0)
    assert found.get("values") == expected.get("values")


def save(state, path, **options):
    return dcp.save(state, storage_writer=Writer(path), **options)


def loaded(state, path, **options):
    dcp.load(state, storage_reader=Reader(path, **options))
    return state


def test_training_state_round_trips(device, tmp_path):
    save(training_state(device, 1), tmp_path / "new" / "step")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["step"]
    before = bytes_read()
    state = loaded(training_state(device, 2), tmp_path / "new" / "step")
    assert bytes_read() - before > 6 * 200 * 200 * 4
    assert_equal(state, training_state(device, 1))


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
@pytest.mark.parametrize("state", [{}, {"net": {"a.b": [torch.ones(1)]}, "step": 7}])
def test_state_loads_with_no_template_from_either_writer(tmp_path, writer, state):
    saved = dcp.save(state, storage_writer=writer(tmp_path))
    reader = Reader(tmp_path)
    found = reader.read_metadata().storage_meta
    assert found.save_id and found.load_id == reader.load_id
    if writer is Writer:
        assert found == replace(saved.storage_meta, load_id=reader.load_id)
    assert _load_state_dict_from_keys(storage_reader=reader) == state
    assert _load_state_dict_from_keys({"net"}, storage_reader=reader).get("net") == state.get("net")


def test_subclass_is_saved_as_the_tensor_that_it_wraps(device, tmp_path):
    saved = Boxed(torch.ones(4, device=device))
    writer = HeldWriter(path=tmp_path)
    future = dcp.async_save({"a": saved, "b": saved}, storage_writer=writer)
    saved.zero_()
    writer.go.set()
    future.result()
    state = loaded({"a": saved, "b": Opaque(torch.zeros(4, device=device))}, tmp_path)
    assert [it.inner.tolist() for it in state.values()] == [[1] * 4] * 2


def test_gaps_are_kept_and_a_lost_or_overlapping_chunk_is_refused(tmp_path):
    pytest.importorskip("torch.distributed.checkpoint.protocol")

    def padded(tensor):
        tensor.global_shape, tensor.global_offsets = (9,), ((0,), (4,))
        tensor.local_offsets, tensor.local_sizes = ((0,), (2,)), ((2,), (2,))
        return tensor

    save({"a": padded(torch.arange(1, 5))}, tmp_path)
    assert loaded({"a": torch.zeros(9)}, tmp_path)["a"].tolist() == [1, 2, 0, 0, 3, 4, 0, 0, 0]
    second = sorted(tmp_path.glob("*.safetensors"))[1]
    for length, offset, reason in [(0, 4, "a file is missing"), (2, 1, "overlap")]:
        metadata = {"DCP_SHARDING_INFO": json.dumps({"a": {"saved_offsets": [offset]}})}
        stock.save_file({"a": torch.arange(length)}, second, metadata)
        with pytest.raises(ValueError, match=reason):
            Reader(tmp_path)


class HeldWriter(Writer):
    """Writes nothing until it is let go."""

    def __init__(self, **options):
        super().__init__(**options)
        self.go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(60)
        return super().write_data(plan, planner)


@pytest.fixture
def pinning(monkeypatch):
    """Host tensors go to pinned memory too, so that it is tested with no GPU."""
    monkeypatch.setattr(_stager, "_gains_from_pinning", lambda source: source.nbytes > 0)


@pytest.mark.parametrize("device_bytes", [None, 0, 400_000])
def test_async_saves_keep_their_own_snapshots(device, tmp_path, pinning, device_bytes):
    writer = HeldWriter(device_bytes=device_bytes, pinned_bytes=device_bytes or None)
    futures = {}
    for seed in (1, 2):
        state = training_state(device, seed)
        futures[seed] = dcp.async_save(
            state, checkpoint_id=tmp_path / str(seed), storage_writer=writer
        )
        for tensor in [*state["tensors"]["model"].values(), state["tensors"]["generator"]]:
            tensor.zero_()
        state["values"]["names"].clear()
    writer.go.set()
    for seed, future in futures.items():
        future.result()
        state = training_state(device, 3)
        dcp.load(state, checkpoint_id=tmp_path / str(seed), storage_reader=Reader())
        assert_equal(state, training_state(device, seed))


@pytest.mark.parametrize("kind", [Stager, Writer])
def test_stager_fills_each_tier_in_turn_and_reuses_pinned_memory(device, pinning, kind):
    stager = kind(device_bytes=1 << 20, pinned_bytes=2 << 20)
    state = {name: torch.randn(1 << 18, device=device) for name in "abcd"}
    first = stager.stage(state)
    stays_on_gpu = kind is Writer and device == "cuda"
    assert [tensor.is_cuda for tensor in first.values()] == [stays_on_gpu, False, False, False]
    pinned = stager._pinned
    assert first["b" if stays_on_gpu else "a"].data_ptr() == pinned.address
    del first
    second = stager.stage(state)
    assert stager._pinned is pinned
    assert stager.stage(state)["b"].data_ptr() != second["b"].data_ptr()
    stager.close()
    del pinned
    torch.testing.assert_close(second, state, rtol=0, atol=0, check_device=False)


def test_snapshot_is_freed_when_its_save_ends(device, tmp_path):
    storages = []

    class Watched(Writer):
        def stage(self, state_dict):
            staged = super().stage(state_dict)
            storages.append(weakref.ref(staged["weight"].untyped_storage()))
            return staged

    writer = Watched(tmp_path)
    gc.disable()
    try:
        future = dcp.async_save({"weight": torch.ones(9, device=device)}, storage_writer=writer)
        future.result()
        # The save's thread lets go of its arguments just after it has set the result.
        deadline = time.monotonic() + 10
        while storages[0]() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        assert storages[0]() is None
    finally:
        gc.enable()


def test_stager_serves_torchs_writer_and_we_load_its_folder(device, tmp_path):
    state = training_state(device, 1)
    dcp.async_save(state, checkpoint_id=tmp_path, async_stager=Stager()).result()
    assert_equal(loaded(training_state(device, 2), tmp_path), state)


def test_torch_opens_ours_and_we_open_torchs(device, tmp_path):
    saved = training_state(device, 1)
    save(saved, tmp_path / "ours")
    state = {"tensors": training_state(device, 2)["tensors"]}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "ours")))
    assert_equal(state, {"tensors": saved["tensors"]})

    saved = {"a": torch.randn(5, 7), "b": torch.randn(3)}
    for number, options in enumerate(
        [
            {},
            {"fqn_to_index_mapping": {"a": 1, "b": 2}},
            {"save_distributed": True},
            {"save_distributed": True, "enable_consolidation": True},
        ]
    ):
        path = str(tmp_path / str(number))
        dcp.save(saved, storage_writer=dcp.HuggingFaceStorageWriter(path, **options))
        state = {name: torch.zeros_like(it, device=device) for name, it in saved.items()}
        torch.testing.assert_close(loaded(state, path), saved, rtol=0, atol=0, check_device=False)


def test_plain_model_loads_into_another_type(device, tmp_path):
    saved = torch.randn(30, 40).bfloat16()
    stock.save_file({"weight": saved}, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        state = loaded({"weight": torch.zeros(30, 40, device=device)}, path)
        assert state["weight"].cpu().equal(saved.float())


def test_planner_may_reuse_its_temporary_tensor(tmp_path):
    class Doubling(dcp.DefaultLoadPlanner):
        temporary = torch.empty(4)

        def resolve_tensor(self, item):
            return self.temporary

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(2 * tensor)

    dcp.save({"a": torch.ones(4), "b": -torch.ones(4)}, storage_writer=Writer(tmp_path))
    state = {"a": torch.zeros(4), "b": torch.zeros(4)}
    dcp.load(state, storage_reader=Reader(tmp_path), planner=Doubling())
    assert [tensor.tolist() for tensor in state.values()] == [[2] * 4, [-2] * 4]


def test_planner_may_cache_its_plan_and_keep_data_of_its_own(tmp_path):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, replace(metadata, planner_data=self.note)

    planner = Noting(enable_plan_caching=True)
    for step, planner.note in enumerate([None, {"epoch": [3]}, None]):
        path = tmp_path / str(step)
        save({"clock": {"step": torch.tensor(step)}}, path, planner=planner)
        assert loaded({"clock.step": torch.tensor(9)}, path) == {"clock.step": step}
        expected = planner.note or {"clock.step": ("clock", "step")}
        assert Reader(path).read_metadata().planner_data == expected
    planner.note = b"not JSON"
    with pytest.raises(dcp.CheckpointException, match="planner_data is saved as JSON"):
        save({"clock": {"step": torch.tensor(3)}}, tmp_path / "3", planner=planner)


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_pickle_that_could_run_code_needs_consent(tmp_path, writer):
    ratio = fractions.Fraction(1, 3)
    dcp.save({"ratio": ratio, "raw": io.BytesIO(b"raw")}, storage_writer=writer(tmp_path))
    assert loaded({"raw": None}, tmp_path)["raw"].read() == b"raw"
    with pytest.raises(dcp.CheckpointException, match="weights_only=False"):
        loaded({"ratio": None}, tmp_path)
    assert loaded({"ratio": None}, tmp_path, weights_only=False) == {"ratio": ratio}


def test_torchs_metadata_that_could_run_code_needs_consent(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(dcp.Metadata({}, planner_data=print)))
    with pytest.raises(ValueError, match="builtins.print.*weights_only=False"):
        Reader(tmp_path)
    assert Reader(tmp_path, weights_only=False).read_metadata().planner_data is print


def test_bad_targets_and_values_are_refused(tmp_path):
    class Cutting(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return super().resolve_data(item)[1:]

    (tmp_path / "notes").write_text("mine")
    with pytest.raises(dcp.CheckpointException, match="is not empty"):
        save({"weight": torch.ones(2)}, tmp_path)
    with pytest.raises(ValueError, match="use_collectives"):
        save({"weight": torch.ones(2)}, tmp_path / "a", use_collectives=False)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
    for value, planner, reason in [
        (torch.ones(2).cdouble(), None, "complex128"),
        (Opaque(torch.ones(2)), None, "names one tensor"),
        (torch.ones(2), Cutting(), "could not be loaded again"),
    ]:
        with pytest.raises(dcp.CheckpointException, match=reason):
            save({"value": value}, tmp_path / "a", planner=planner)
    with pytest.raises(FileNotFoundError):
        Reader(tmp_path / "a")
