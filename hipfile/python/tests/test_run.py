"""`Run` in one process. dev/conformance/suite/runs.rs tests which steps are kept."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import flip
from hipfile_rs import Run

EXAMPLE = Path(__file__).parents[3] / "examples/resume.py"


def training(seed, device="cpu"):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)]
    model = torch.nn.Sequential(*layers).to(device)
    # It gets no gradient, and so no moments.
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "app": {"optimizers": [optimizer], "schedule": schedule, "seen": 0}}


def train(state, steps):
    model, (optimizer,) = state["model"], state["app"]["optimizers"]
    for _ in range(steps):
        batch = torch.arange(12.0).view(3, 4).sin() + state["app"]["seen"]
        model(batch.to(model[0].weight.device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state["app"]["schedule"].step()
        state["app"]["seen"] += 1


def assert_same(first, second):
    torch.testing.assert_close(
        first["model"].state_dict(), second["model"].state_dict(), rtol=0, atol=0
    )
    assert first["app"]["seen"] == second["app"]["seen"]
    assert first["app"]["schedule"].state_dict() == second["app"]["schedule"].state_dict()


def steps_in(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def saved(folder, steps, keep=None):
    with Run(folder, keep) as run:
        for step in steps:
            run.save(step, {"w": torch.full((100,), float(step)), "step": step})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["disk", "prefix"])
@pytest.mark.parametrize("trained", [0, 3])
def test_a_new_model_optimizer_and_schedule_go_on_as_the_old_ones_do(
    tmp_path, device, place, trained, request
):
    folder = tmp_path / "run" if place == "disk" else request.getfixturevalue("prefix").url
    old, new = training(0, device), training(1, device)
    run = Run(folder, keep=2)
    assert run.resume(old) is None
    train(old, trained)
    run.save(trained, old)
    # The snapshot has been taken, so this does not reach the checkpoint.
    train(old, 3)
    run.wait()
    train(new, 1)
    for state in (new, training(2, device)):
        assert Run(folder).resume(state) == trained
        train(state, 3)
        assert_same(old, state)


def test_what_was_empty_gets_whatever_was_saved(tmp_path):
    state = {"best": torch.ones(2), "log": [{"loss": 2.0}], "by_name": {"a": 1}, "none": {}}
    Run(tmp_path).save(1, state | {"unwanted": 3}).result()
    resumed = {"best": None, "log": [], "by_name": {}, "none": {}}
    Run(tmp_path).resume(resumed)
    assert resumed.pop("best").equal(state.pop("best"))
    assert resumed == state


def test_a_damaged_step_is_passed_over_with_a_warning_and_does_not_count(tmp_path):
    saved(tmp_path, [1, 2, 3])
    flip(tmp_path / "step-3/model.safetensors", "w", 5)
    os.truncate(tmp_path / "step-2/model.safetensors", 100)
    state = {"w": torch.zeros(100), "step": None}
    with pytest.warns(RuntimeWarning) as warned:
        assert Run(tmp_path).resume(state) == 1
    first, second = (str(warning.message) for warning in warned)
    assert "step 3 is damaged" in first and "checksum" in first
    assert "step 2 is damaged" in second and "cut short" in second
    assert state["step"] == 1 and state["w"].eq(1).all()
    saved(tmp_path, [4], keep=2)
    assert steps_in(tmp_path) == ["step-1", "step-2", "step-3", "step-4"]
    saved(tmp_path, [5], keep=2)
    assert steps_in(tmp_path) == ["step-4", "step-5"]


def test_a_run_whose_steps_are_all_damaged_never_starts_afresh(tmp_path):
    saved(tmp_path, [1])
    flip(tmp_path / "step-1/model.safetensors", "step", 5)
    state = {"w": torch.zeros(100), "step": None}
    with pytest.raises(ValueError, match="every step is damaged.*step 1: .*checksum"):
        Run(tmp_path).resume(state)
    assert state["step"] is None


@pytest.mark.parametrize(
    ("state", "error", "words"),
    [
        ({"w": torch.zeros(99)}, ValueError, "Size mismatch"),
        ({"other": torch.zeros(1)}, KeyError, "step 2 has no tensor 'other'"),
        ({"other": 0}, KeyError, "step 2 has no value 'other'"),
        (training(0)["app"], KeyError, "step 2 has no optimizer 'optimizers.0'"),
    ],
)
def test_a_state_that_does_not_fit_is_no_reason_to_go_back(tmp_path, state, error, words):
    saved(tmp_path, [1, 2])
    with pytest.raises(error, match=words):
        Run(tmp_path).resume(state)
    assert Run(tmp_path).resume({"step": 0}) == 2


def test_a_failed_save_is_raised_once_by_its_future_or_by_the_next_call(tmp_path):
    saved(tmp_path, [5])
    run = Run(tmp_path)
    with pytest.raises(ValueError, match="1 is before 5"):
        run.save(1, {"a": 1}).result()
    run.save(2, {"a": 1})
    with pytest.raises(ValueError, match="2 is before 5"):
        run.save(6, {"a": 1})
    with pytest.raises(ValueError, match="complex128"):
        run.save(6, {"a": torch.ones(1, dtype=torch.cdouble)}).result()
    assert sorted(os.listdir(tmp_path)) == [".run.json", "step-5"]
    run.save(6, {"a": 1})
    run.wait()
    assert steps_in(tmp_path) == ["step-5", "step-6"]


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at least one step"):
        Run(tmp_path, keep=0)
    with pytest.raises(ValueError, match="cannot be -1"):
        Run(tmp_path).save(-1, {})
    with pytest.raises(TypeError):
        Run(tmp_path).save(1.5, {})


def test_exit_waits_for_a_save_and_reports_one_that_has_failed(tmp_path):
    script = (
        "import sys, hipfile_rs\n"
        "run = hipfile_rs.Run(sys.argv[1] + '/good')\n"
        "run.save(7, {'a': 1})\n"
        "hipfile_rs.Run(sys.argv[1] + '/file/bad').save(8, {'a': 1})\n"
    )
    (tmp_path / "file").touch()
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, check=True
    )
    assert b"the save of step 8 has failed, and nobody has looked" in ended.stderr
    assert Run(tmp_path / "good").resume({"a": None}) == 7


def test_the_example_ends_with_the_same_loss_however_it_is_killed(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=48, n_layer=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")

    def start(folder):
        command = [sys.executable, EXAMPLE, tmp_path / folder, "--model", tmp_path / "tiny"]
        return subprocess.Popen([*command, "--steps", "30"], stdout=subprocess.PIPE, text=True)

    def lines_of(process):
        lines = process.communicate()[0].splitlines()
        assert process.returncode == 0
        return lines

    unbroken = start("unbroken")
    for _ in range(3):
        with start("broken") as process:
            for _ in range(random.randint(2, 5)):
                process.stdout.readline()
            time.sleep(random.uniform(0, 0.05))
            process.kill()
    rest, whole = lines_of(start("broken")), lines_of(unbroken)
    assert len(rest) < len(whole) and rest == whole[-len(rest) :]
    assert sorted(os.listdir(tmp_path / "broken")) == [".run.json", "step-28", "step-29"]
