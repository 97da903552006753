"""`hipfile_rs.dcp` on an object store. This file is also each rank's program."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch as stock
import torch
import torch.distributed.checkpoint as dcp
from hipfile_rs.dcp import Reader, Writer
from test_dcp import assert_equal, loaded, training_state
from test_dcp_ranks import DyingWriter, be_a_rank, run_ranks, sharded, whole_tensors, zeros

MANIFEST = ".manifest.json"
TORCH_SHARD = "shard-00001-model-00001-of-00001.safetensors"


def published(prefix, folder=""):
    return json.loads(prefix.get(folder + MANIFEST))["files"]


def test_training_state_round_trips_through_a_url(prefix, device):
    dcp.async_save(training_state(device, 1), storage_writer=Writer(prefix / "step")).result()
    (name,) = published(prefix, "step/")
    assert prefix.names() == [f"step/{MANIFEST}", f"step/{name}"]
    state = training_state(device, 2)
    dcp.load(state, checkpoint_id=prefix / "step", storage_reader=Reader())
    assert_equal(state, training_state(device, 1))


def test_cached_plan_serves_one_url_after_another(prefix):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(3):
        state = {"cached": torch.tensor(step)}
        dcp.save(state, checkpoint_id=prefix / step, storage_writer=Writer(), planner=planner)
        (name,) = published(prefix, f"{step}/")
        assert stock.load(prefix.get(f"{step}/{name}")) == state


def test_many_values_take_few_requests(web, tmp_path):
    saved = {str(number): number for number in range(100)}
    dcp.save(saved, storage_writer=Writer(tmp_path))
    web.files["model.safetensors"] = (tmp_path / "model.safetensors").read_bytes()
    assert loaded(dict.fromkeys(saved), f"{web.url}/model.safetensors") == saved
    assert len(web.requests) < 20
    with pytest.raises(dcp.CheckpointException, match="can only be read"):
        dcp.save(saved, storage_writer=Writer(web.url))


class SteppedSave:
    """A save by two ranks, which the test takes through the writer's calls one at a time."""

    def __init__(self, url, value, **options):
        self._writers = [Writer(url, **options), Writer(url, **options)]
        self._planners = [dcp.DefaultSavePlanner(), dcp.DefaultSavePlanner()]
        for rank, name in enumerate("ab"):
            self._planners[rank].set_up_planner({name: torch.tensor(value)})
            self._writers[rank].set_up_storage_writer(rank == 0, rank=rank)
        plans = [planner.create_local_plan() for planner in self._planners]
        self._plans = self._writers[0].prepare_global_plan(plans)
        self._results = [[], []]

    def write(self, *ranks):
        for rank in ranks:
            written = self._writers[rank].write_data(self._plans[rank], self._planners[rank])
            self._results[rank] = written.value()
        return self

    def finish(self):
        self._writers[0].finish(dcp.Metadata({}), self._results)


def values_at(path):
    state = loaded({"a": torch.tensor(0), "b": torch.tensor(0)}, path)
    return [int(value) for value in state.values()]


def test_checkpoint_is_absent_until_its_save_has_finished(prefix, tmp_path):
    save = SteppedSave(prefix.url, 1)
    with pytest.raises(FileNotFoundError):
        Reader(prefix.url)
    for rank in range(2):
        save.write(rank)
        for place in (prefix.url, prefix.download(tmp_path)):
            with pytest.raises(FileNotFoundError, match="has not finished"):
                Reader(place)
    save.finish()
    assert values_at(prefix.url) == values_at(prefix.download(tmp_path)) == [1, 1]


@pytest.mark.parametrize("early_ranks", [[], [0], [0, 1]])
def test_slower_rival_fails_and_leaves_only_the_checkpoint(prefix, early_ranks):
    slow = SteppedSave(prefix.url, 1).write(*early_ranks)
    SteppedSave(prefix.url, 2).write(0, 1).finish()
    slow.write(*{0, 1}.difference(early_ranks))
    assert values_at(prefix.url) == [2, 2]
    with pytest.raises(FileExistsError, match="another save"):
        slow.finish()
    assert values_at(prefix.url) == [2, 2]
    assert prefix.names() == [MANIFEST, *published(prefix)]


def test_rival_that_starts_meanwhile_does_not_stop_a_save(prefix):
    first = SteppedSave(prefix.url, 1).write(0, 1)
    SteppedSave(prefix.url, 2).write(0, 1)
    first.finish()
    assert values_at(prefix.url) == [1, 1]
    assert prefix.names() == [MANIFEST, *published(prefix)]


@pytest.mark.parametrize("place", ["prefix", "folder", "folder with notes"])
def test_overwriting_leaves_the_old_checkpoint_or_the_new(prefix, tmp_path, place):
    path = prefix.url if place == "prefix" else tmp_path / "step"
    SteppedSave(path, 1).write(0, 1).finish()
    if place == "folder with notes":
        (path / "notes").write_text("mine")
    SteppedSave(path, 9, overwrite=True).write(0)
    slow = SteppedSave(path, 2, overwrite=True).write(0, 1)
    reader = Reader(path)
    assert values_at(path) == [1, 1]
    slow.finish()
    assert values_at(path) == [2, 2]
    state = {"a": torch.tensor(0), "b": torch.tensor(0)}
    dcp.load(state, storage_reader=reader)
    assert state == {"a": 1, "b": 1}
    if place == "prefix":
        assert len(prefix.names()) == 1 + 2 * 2
    else:
        assert list(tmp_path.iterdir()) == [path]
        assert len(list(path.iterdir())) == 3 + (place == "folder with notes")


def test_exactly_one_of_many_saves_at_once_succeeds(prefix):
    def try_to_save(value):
        try:
            SteppedSave(prefix.url, value).write(0, 1).finish()
        except FileExistsError:
            return None
        return value

    # Each further rival makes seaweedfs wait longer for its lock on the manifest.
    with ThreadPoolExecutor(3) as threads:
        (winner,) = filter(None, threads.map(try_to_save, [1, 2, 3]))
    assert values_at(prefix.url) == [winner, winner]
    assert prefix.names() == [MANIFEST, *published(prefix)]


def test_save_that_has_lost_a_file_publishes_nothing(prefix):
    save = SteppedSave(prefix.url, 1).write(0, 1)
    prefix.delete(prefix.names()[0])
    with pytest.raises(FileNotFoundError, match="is missing"):
        save.finish()
    assert MANIFEST not in prefix.names()


def test_first_version_of_the_manifest_opens(prefix):
    name = f"shard-00001-model-00001-of-00001.{'0' * 32}.safetensors"
    prefix.put(name, stock.save({"a": torch.tensor(3), "b": torch.tensor(4)}))
    prefix.put(MANIFEST, f'{{"version": 1, "files": ["{name}"]}}'.encode())
    assert values_at(prefix.url) == [3, 4]


def test_ranks_that_have_opened_different_saves_do_not_load(prefix):
    plans = []
    for value in (1, 2):
        for name in prefix.names():
            prefix.delete(name)
        SteppedSave(prefix.url, value).write(0, 1).finish()
        reader = Reader(prefix.url)
        plans.append(reader.prepare_local_plan(dcp.LoadPlan([])))
    with pytest.raises(ValueError, match="different saves"):
        reader.prepare_global_plan(plans)


def test_damaged_checkpoint_is_refused(prefix, tmp_path):
    for place in (prefix.url, tmp_path):
        SteppedSave(place, 1).write(0, 1).finish()
    prefix.delete(published(prefix)[0])
    max(tmp_path.glob("*.safetensors")).unlink()
    for place in (prefix.url, tmp_path):
        with pytest.raises(ValueError, match="a file is missing"):
            Reader(place)
    for manifest, reason in [
        ([], "damaged"),
        ({"version": 1, "files": [1]}, "damaged"),
        ({"version": 1, "files": ["../other"]}, "outside"),
        ({"version": 2}, "later hipfile"),
    ]:
        prefix.put(MANIFEST, json.dumps(manifest).encode())
        with pytest.raises(ValueError, match=reason):
            Reader(prefix.url)


def test_save_removes_nothing_but_an_unfinished_saves_shards(prefix):
    SteppedSave(prefix / "finished", 1).write(0, 1).finish()
    prefix.put("notes/notes", b"mine")
    prefix.put(f"text/{TORCH_SHARD}", b"mine")
    prefix.put(f"torch/{TORCH_SHARD}", stock.save({"a": torch.tensor(3), "b": torch.tensor(4)}))
    before = prefix.names()
    for name in ("finished", "notes", "text", "torch"):
        with pytest.raises(dcp.CheckpointException, match="is not empty"):
            dcp.save({"a": torch.ones(1)}, storage_writer=Writer(prefix / name))
    assert prefix.names() == before
    assert values_at(prefix / "torch") == [3, 4]


def die_midway(url, _folder):
    dcp.save({"model": sharded(zeros())}, storage_writer=DyingWriter(url))


def save(url, _folder):
    state = {"model": sharded(whole_tensors()), "step": 12}
    dcp.async_save(state, storage_writer=Writer(url)).result()


def load(url, _folder):
    state = loaded({"model": sharded(zeros()), "step": 0}, url)
    for name, expected in sharded(whole_tensors()).items():
        assert state["model"][name].to_local().equal(expected.to_local())
    assert state["step"] == 12


def test_killed_save_to_a_url_is_absent_and_two_ranks_save_what_three_load(prefix, tmp_path):
    assert run_ranks(die_midway, 3, prefix.url, tmp_path)[0] == -signal.SIGKILL
    assert len(prefix.names()) == 3
    with pytest.raises(FileNotFoundError, match="has not finished"):
        Reader(prefix.url)

    assert run_ranks(save, 2, prefix.url, tmp_path) == [0, 0]
    assert prefix.names() == [MANIFEST, *published(prefix)]
    assert len(published(prefix)) == 2
    assert run_ranks(load, 3, prefix.url, tmp_path) == [0, 0, 0]

    copy = prefix.download(tmp_path / "copy")
    state = {"model": zeros()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(copy)))
    torch.testing.assert_close(state["model"], whole_tensors(), rtol=0, atol=0)


if __name__ == "__main__":
    be_a_rank(globals())
