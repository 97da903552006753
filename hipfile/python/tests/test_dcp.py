"""`hipfile_rs.dcp` in one process."""

import fractions
import gc
import threading
import time
import weakref

import hipfile_rs
import pytest

torch = pytest.importorskip("torch")
stock = pytest.importorskip("safetensors.torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

from hipfile_rs.dcp import Reader, Stager, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def training_state(device, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(200, 200, device=device) for _ in range(3)))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * seed, betas=(0.1 * seed, 0.9))
    for _ in range(seed):
        model(torch.randn(4, 200, device=device)).sum().backward()
        optimizer.step()
    tensors = {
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


def bytes_read():
    return sum(read for read, _ in hipfile_rs.bytes_moved().values())


def test_training_state_round_trips(device, tmp_path):
    dcp.save(training_state(device, 1), storage_writer=Writer(tmp_path / "new" / "step"))
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["step"]
    state = training_state(device, 2)
    before = bytes_read()
    dcp.load(state, storage_reader=Reader(tmp_path / "new" / "step"))
    assert bytes_read() - before > 6 * 200 * 200 * 4
    assert_equal(state, training_state(device, 1))


class HeldWriter(Writer):
    """Writes nothing until it is let go."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(60)
        return super().write_data(plan, planner)


ROOMS = {
    "default": {},
    "pinned": {"device_bytes": 0},
    "each": {"device_bytes": 400_000, "pinned_bytes": 400_000},
}


@pytest.mark.parametrize("sizes", ROOMS.values(), ids=ROOMS)
def test_async_saves_keep_their_own_snapshots(device, tmp_path, sizes):
    writer = HeldWriter(**sizes)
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_stager_fills_each_room_in_turn_and_reuses_pinned_memory():
    stager = Stager(device_bytes=1 << 20, pinned_bytes=1 << 20)
    state = {name: torch.randn(1 << 18, device="cuda") for name in "abc"}
    first = stager.stage(state)
    assert [tensor.is_cuda for tensor in first.values()] == [True, False, False]
    pinned = stager._pinned
    assert first["b"].data_ptr() == pinned.address
    del first
    second = stager.stage(state)
    assert stager._pinned is pinned
    assert stager.stage(state)["b"].data_ptr() != second["b"].data_ptr()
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


def test_stager_serves_another_writer(device, tmp_path):
    state = training_state(device, 1)
    dcp.async_save(state, checkpoint_id=tmp_path, async_stager=Stager()).result()
    found = training_state(device, 2)
    dcp.load(found, checkpoint_id=tmp_path)
    assert_equal(found, state)


def test_torch_opens_ours_and_we_open_torchs(device, tmp_path):
    saved = training_state(device, 1)
    dcp.save(saved, storage_writer=Writer(tmp_path / "ours"))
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
        dcp.load(state, storage_reader=Reader(path))
        torch.testing.assert_close(state, saved, rtol=0, atol=0, check_device=False)


def test_plain_model_loads_into_another_type(device, tmp_path):
    saved = torch.randn(30, 40).bfloat16()
    stock.save_file({"weight": saved}, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        state = {"weight": torch.zeros(30, 40, device=device)}
        dcp.load(state, storage_reader=Reader(path))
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


def test_planner_may_cache_its_plan(tmp_path):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(3):
        path = tmp_path / str(step)
        dcp.save({"step": torch.tensor(step)}, storage_writer=Writer(path), planner=planner)
        assert stock.load_file(path / "model.safetensors")["step"] == step


def test_pickle_that_could_run_code_needs_consent(tmp_path):
    dcp.save({"ratio": fractions.Fraction(1, 3)}, storage_writer=Writer(tmp_path))
    state = {"ratio": None}
    with pytest.raises(dcp.CheckpointException, match="weights_only=False"):
        dcp.load(state, storage_reader=Reader(tmp_path))
    dcp.load(state, storage_reader=Reader(tmp_path, weights_only=False))
    assert state == {"ratio": fractions.Fraction(1, 3)}


def test_bad_targets_and_values_are_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    state = {"weight": torch.ones(2)}
    with pytest.raises(dcp.CheckpointException, match="is not empty"):
        dcp.save(state, storage_writer=Writer(tmp_path))
    with pytest.raises(ValueError, match="use_collectives"):
        dcp.save(state, storage_writer=Writer(tmp_path / "a"), use_collectives=False)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
    with pytest.raises(dcp.CheckpointException, match="complex128"):
        dcp.save({"wide": torch.ones(2).cdouble()}, storage_writer=Writer(tmp_path / "a"))
    with pytest.raises(FileNotFoundError):
        Reader(tmp_path / "a")
