"""`Trainer`, with its checkpoints in the background. This file is also each rank's program."""

import os
import sys
import threading
import zipfile

import hipfile_rs
import pytest
import torch
from conftest import bytes_read, bytes_written, flip
from hipfile_rs import _torch_file
from hipfile_rs.transformers import enable_trainer
from test_dcp_ranks import be_a_rank, run_ranks
from test_transformers import SIZES, AutoModel, transformers

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def new_trainer(folder, *callbacks, wrap=lambda model: model, **options):
    torch.manual_seed(0)
    rows = [{"input_ids": it, "labels": it} for it in torch.randint(512, (64, 8))]
    model = AutoModel.from_config(transformers.LlamaConfig(**SIZES, attention_dropout=0.1))
    defaults = {"max_steps": 6, "save_steps": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **defaults | options)
    return transformers.Trainer(
        wrap(model), arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=list(callbacks)
    )


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def at_step(step, action):
    class Callback(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == step:
                action()

    return Callback()


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    trainer = new_trainer(folder)
    trainer.train()
    return folder, trainer.model.state_dict()


@pytest.fixture
def gate(monkeypatch):
    """Each checkpoint's optimizer is written only once this is set."""
    gate, save = threading.Event(), _torch_file.save
    monkeypatch.setattr(_torch_file, "save", lambda *it: gate.wait(60) and save(*it))
    yield gate
    gate.set()


def test_training_goes_on_during_a_save_and_the_checkpoints_are_stocks(tmp_path, stock, gate):
    def look_and_let_it_end():
        assert os.listdir(tmp_path) == [".hipfile-drafts"]
        gate.set()

    trainer, before = new_trainer(tmp_path, at_step(3, look_and_let_it_end)), bytes_written()
    with enable_trainer(trainer):
        trainer.train()
    assert "train" not in vars(trainer)
    assert bytes_written() - before >= 3 * 3 * 4 * trainer.model.num_parameters()
    assert files(tmp_path) == files(stock[0])
    for step in (2, 4, 6):
        both = [folder / f"checkpoint-{step}" for folder in (tmp_path, stock[0])]
        assert_equal(*(AutoModel.from_pretrained(it).state_dict() for it in both))
        optimizers = [torch.load(it / "optimizer.pt") for it in both]
        assert_equal(*(it["state"] for it in optimizers))
        assert optimizers[0]["param_groups"] == optimizers[1]["param_groups"]


def test_either_trainer_resumes_the_others_checkpoint_to_the_same_end(tmp_path, stock):
    ours, before = new_trainer(tmp_path / "ours"), bytes_read()
    with enable_trainer(ours):
        ours.train(str(stock[0] / "checkpoint-2"))
    assert bytes_read() - before >= 3 * 4 * ours.model.num_parameters()
    theirs = new_trainer(tmp_path / "theirs")
    theirs.train(str(tmp_path / "ours/checkpoint-4"))
    assert_equal([ours.model.state_dict(), theirs.model.state_dict()], [stock[1]] * 2)

    flip(tmp_path / "ours/checkpoint-6/model.safetensors", "lm_head.weight", 5)
    with enable_trainer(ours), pytest.raises(hipfile_rs.ChecksumError):
        ours.train(resume_from_checkpoint=True)


def test_a_failed_save_stops_training_and_removes_no_old_checkpoint(tmp_path, stock, monkeypatch):
    def refuse(*_):
        raise OSError("the disk is full")

    fill_the_disk = at_step(5, lambda: monkeypatch.setattr(_torch_file, "_bytes", refuse))
    wait = at_step(5, lambda: trainer._save_checkpoint.func.__self__._wait())
    trainer = new_trainer(tmp_path, wait, fill_the_disk, save_total_limit=1)
    with enable_trainer(trainer), pytest.raises(OSError, match="disk is full"):
        trainer.train()
    assert os.listdir(tmp_path) == ["checkpoint-4"]

    monkeypatch.undo()
    (tmp_path / ".hipfile-drafts/checkpoint-6").mkdir(parents=True)
    (tmp_path / ".hipfile-drafts/checkpoint-6/left by a kill").touch()
    trainer = new_trainer(tmp_path, save_total_limit=1)
    with enable_trainer(trainer):
        trainer.train(resume_from_checkpoint=True)
    assert files(tmp_path) == [name for name in files(stock[0]) if "checkpoint-6" in name]
    assert_equal(trainer.model.state_dict(), stock[1])


@pytest.mark.parametrize("is_greater_better", [False, True])
def test_the_best_checkpoint_is_kept_and_loaded_as_stock_does(tmp_path, is_greater_better):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options |= {"save_total_limit": 1, "greater_is_better": is_greater_better}
    theirs = new_trainer(tmp_path / "theirs", **options)
    theirs.train()
    ours = new_trainer(tmp_path / "ours", **options)
    with enable_trainer(ours):
        ours.train()
    assert files(tmp_path / "ours") == files(tmp_path / "theirs")
    assert_equal(ours.model.state_dict(), theirs.model.state_dict())
    (kept,) = (tmp_path / "ours").iterdir()
    assert f'"{kept}"' in (kept / "trainer_state.json").read_text()


def test_an_adapter_is_saved_and_resumed(tmp_path):
    peft = pytest.importorskip("peft")
    states = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        trainer = new_trainer(tmp_path, wrap=lambda it: peft.get_peft_model(it, peft.LoraConfig()))
        with enable_trainer(trainer):
            trainer.train(checkpoint)
        states.append(trainer.model.state_dict())
    assert_equal(*states)


def test_a_callback_finds_the_files_in_on_save(tmp_path):
    class Uploader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            found.append((tmp_path / f"checkpoint-{state.global_step}/optimizer.pt").exists())

    found = []
    trainer = new_trainer(tmp_path, Uploader())
    with enable_trainer(trainer), pytest.warns(RuntimeWarning, match="Uploader.on_save"):
        trainer.train()
    assert found == [True] * 3


def test_an_unknown_release_warns_and_saves_in_its_own_way(tmp_path, stock, monkeypatch):
    trainer, before = new_trainer(tmp_path), bytes_written()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    with pytest.warns(RuntimeWarning, match="6.0.0"):
        enable_trainer(trainer)
    trainer.train()
    assert bytes_written() == before and files(tmp_path) == files(stock[0])


class Opaque:
    def __init__(self):
        self.tensor = torch.arange(5.0)


def test_a_torch_file_loses_no_tensor_that_is_shared_hidden_or_compressed(tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    state = {"views": [whole.T, whole[2]], 7: torch.tensor(3), "empty": torch.zeros(0), "n": 1}
    before = bytes_written()
    _torch_file.save(state, tmp_path / "plain.pt")
    assert bytes_written() - before == whole.nbytes + 8
    assert_equal([torch.load(tmp_path / "plain.pt")], [state])
    assert_equal(_torch_file.load(tmp_path / "plain.pt", "cpu"), state)

    _torch_file.save({"seen": whole, "opaque": Opaque()}, tmp_path / "hidden.pt")
    hidden = torch.load(tmp_path / "hidden.pt", weights_only=False)
    assert_equal([hidden["seen"], hidden["opaque"].tensor], [whole, Opaque().tensor])

    torch.save(state, tmp_path / "stock.pt")
    packed = zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(tmp_path / "stock.pt") as source, packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    assert_equal(_torch_file.load(tmp_path / "packed.pt", "cpu"), state)


def train_and_resume(folder):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    states = []
    for name, checkpoint in (("first", None), ("second", str(folder / "first/checkpoint-4"))):
        trainer = new_trainer(folder / name, use_cpu=True, ddp_backend="gloo", save_total_limit=2)
        enable_trainer(trainer)
        trainer.train(checkpoint)
        assert (folder / name / "checkpoint-6/rng_state_1.pth").exists()
        states.append(trainer.model.state_dict())
    assert_equal(*states)


def test_two_ranks_save_together_and_resume(tmp_path, monkeypatch):
    # If it sees any GPU, accelerate's barrier asks for one for each rank.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_ranks(train_and_resume, 2, tmp_path) == [0, 0]
    assert sorted(os.listdir(tmp_path / "first")) == ["checkpoint-4", "checkpoint-6"]


if __name__ == "__main__":
    be_a_rank(globals())
