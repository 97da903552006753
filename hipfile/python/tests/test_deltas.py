"""Deltas, and a feed of them."""

import pickle
import subprocess
import sys

import hipfile_rs
import pytest
import torch
from hipfile_rs import Delta, Follower, Publisher, Tracker, version_of
from test_packing import assert_same_bits, weights
from test_run import EXAMPLE
from test_transformers import SIZES, AutoModel, transformers


def stepped(state, seed=1):
    generator = torch.Generator().manual_seed(seed)
    new = {name: tensor.clone() for name, tensor in state.items()}
    for tensor in new.values():
        raw = tensor.view(torch.uint8)
        raw += (torch.rand(raw.shape, generator=generator) < 0.005).to(raw.device)
    return new


def test_a_delta_goes_through_a_file_into_live_tensors_or_over_a_model(tmp_path, device):
    old = weights(device)
    new = stepped(old)
    hipfile_rs.save_async(old, tmp_path / "base").result()
    Delta.between(old, new, metadata={"step": "1"}).save(tmp_path / "step.hipack")
    delta = Delta(tmp_path / "step.hipack", device)
    assert (delta.base, delta.result) == (
        hipfile_rs.Model(tmp_path / "base").version,
        version_of(new),
    )
    assert delta.nbytes == (tmp_path / "step.hipack").stat().st_size < 20_000

    before = old["w"]._version
    delta.apply(old)
    assert_same_bits(old, new)
    assert old["w"]._version > before
    with pytest.raises(ValueError, match="for other weights"):
        delta.apply(old)
    assert_same_bits(old, new)

    model = hipfile_rs.Model(tmp_path / "base", deltas=[tmp_path / "step.hipack"])
    model = pickle.loads(pickle.dumps(model))
    assert (model.version, model.metadata) == (delta.result, {"step": "1"})
    assert_same_bits(dict(hipfile_rs.iter_weights(model, device)), new)


def test_slices_need_their_version_and_must_fit(device):
    old = weights(device)
    new = stepped(old)
    delta, index = Delta.between(old, new), (slice(-300, None), slice(10, 110))
    mine = old["w"][index].contiguous()
    for targets, words in [
        ([("w", index, mine)], "must be known to be"),
        ([("w", index[:1], mine)], r"has the shape \[300, 500\]"),
        ([("w", index, old["w"][index])], "'w': the tensor is not contiguous"),
        ([("w", index, mine.half())], "of BF16"),
    ]:
        with pytest.raises(ValueError, match=words):
            delta.apply(targets)
    delta.apply([("w", index, mine)], version=delta.base)
    assert_same_bits({"w": mine}, {"w": new["w"][index]})


@pytest.mark.parametrize("pinned", [False, True])
def test_a_tracker_sees_the_work_that_was_queued_before_it(device, pinned):
    state, served, tracker = weights(device), weights(device), Tracker(pinned=pinned)
    state["turned"], served["turned"] = state["w"].T, served["w"].T.contiguous()
    assert tracker.update(state) is None
    for _ in range(2):
        state["w"][::7] *= 1.01
        tracker.update(state).apply(served)
        assert_same_bits(served, state)


def test_a_server_with_tied_weights_follows_from_what_it_has(tmp_path, device):
    config = transformers.LlamaConfig(**SIZES | {"tie_word_embeddings": True})
    trained, served = (AutoModel.from_config(config).to(device) for _ in range(2))
    publisher, follower = (
        Publisher(tmp_path / "feed", whole_every=2),
        Follower(tmp_path / "feed", device),
    )
    assert follower.fetch() is None
    for number in range(3):
        trained.lm_head.weight.data[number] += 1
        assert publisher.publish(trained.state_dict()) == number
        update = follower.fetch()
        assert update.apply(served.state_dict()) == (number > 0)
        assert (update.number, follower.version) == (number, version_of(trained.state_dict()))
        assert_same_bits(served.state_dict(), trained.state_dict())
    assert follower.fetch() is None

    # Something else has changed the server's weights, so the next delta does not fit them.
    served.lm_head.weight.data[9] = 0
    trained.lm_head.weight.data[5] += 1
    publisher.publish(trained.state_dict())
    update = follower.fetch()
    assert update.apply(served.state_dict()) is False
    assert_same_bits(served.state_dict(), trained.state_dict())
    assert_same_bits(dict(hipfile_rs.iter_weights(update.model(), device)), trained.state_dict())


def test_the_example_keeps_two_processes_equal(tmp_path):
    AutoModel.from_config(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path / "model")
    command = [sys.executable, EXAMPLE.with_name("follow.py"), tmp_path / "feed", "--steps", "3"]
    command += ["--model", tmp_path / "model"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
    assert said.count("both have") == 3 and said.count("in place") == 2
