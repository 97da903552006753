"""`hipfile_rs.safetensors.enable`, under the libraries that people train with."""

import hipfile_rs
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from conftest import bytes_read, bytes_written, run_in_fork
from hipfile_rs._frameworks import DTYPE_NAMES
from hipfile_rs.safetensors import enable, safe_open
from safetensors.torch import load_file, save_file
from test_transformers import SIZES, AutoModel, transformers

accelerate = pytest.importorskip("accelerate")
diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")


def llama(*, is_tied=True):
    return AutoModel.from_config(transformers.LlamaConfig(**SIZES, tie_word_embeddings=is_tied))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))


def with_base(adapter, folder):
    torch.manual_seed(0)
    return peft.PeftModel.from_pretrained(llama(), folder)


def untied():
    """`load_checkpoint_and_dispatch` fills only one of a tied pair."""
    return llama(is_tied=False)


def dispatched(_, folder):
    return accelerate.load_checkpoint_and_dispatch(untied(), str(folder), {"": "cpu"})


def save_state(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model)
    accelerator.save_state(folder)
    (folder / "random_states_0.pkl").unlink()


def load_state(_, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(llama())
    accelerator.load_state(folder)
    return model


def save_pretrained(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")


def from_pretrained(model, folder):
    return type(model).from_pretrained(folder)


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=[32])


# How each library makes a model, saves it and loads it.
LIBRARIES = {
    "transformers": (llama, save_pretrained, from_pretrained),
    "diffusers": (autoencoder, save_pretrained, from_pretrained),
    "peft": (lambda: with_lora(llama()), lambda it, to: it.save_pretrained(to), with_base),
    "accelerate's model": (
        untied,
        lambda *it: accelerate.Accelerator().save_model(*it),
        dispatched,
    ),
    "accelerate's state": (llama, save_state, load_state),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_gets_equal_files_and_weights_through_us(tmp_path, library):
    make, save, load = LIBRARIES[library]
    torch.manual_seed(0)
    model = make()
    before = bytes_written(), bytes_read()
    save(model, tmp_path / "stock")
    with enable():
        save(model, tmp_path / "ours")
        loaded = load(model, tmp_path / "ours")
    by_stock = load(model, tmp_path / "stock")

    assert contents(tmp_path / "ours") == contents(tmp_path / "stock")
    for other in (model, by_stock):
        torch.testing.assert_close(loaded.state_dict(), other.state_dict(), rtol=0, atol=0)
    files = list((tmp_path / "ours").glob("*.safetensors"))
    assert bytes_written() - before[0] == sum(path.stat().st_size for path in files)
    infos = [info for path in files for info in hipfile_rs.Model(path).tensors.values()]
    assert bytes_read() - before[1] == sum(info.nbytes for info in infos)


def test_every_type_and_name_gives_an_equal_file(tmp_path, device):
    types = [getattr(torch, name) for name in DTYPE_NAMES.values() if hasattr(torch, name)]
    tensors = {
        f'{prefix}"\n{kind}': torch.randint(2, (3, 16), dtype=torch.uint8).to(device).view(kind)
        for kind in types
        for prefix in ("é", "B", "a")
    }
    tensors |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(1.0)}
    arrays = {"big-endian": np.arange(5, dtype=">i4"), "half": np.ones(3, np.float16)}

    def save(folder):
        folder.mkdir()
        save_file(tensors, folder / "torch", metadata={"format": "pt"})
        safetensors.numpy.save_file(tensor_dict=arrays, filename=folder / "numpy")
        return contents(folder)

    before = bytes_written()
    with enable():
        ours = save(tmp_path / "ours")
    assert bytes_written() - before == sum(map(len, ours.values()))
    assert ours == save(tmp_path / "stock")


def test_undoing_it_restores_each_name_and_disarms_one_that_was_kept(tmp_path):
    stock = (save_file, safetensors.safe_open, safe_open)
    undo = enable()
    with enable():
        kept_save, kept_open = save_file, safetensors.safe_open
    assert save_file is safetensors.torch.save_file is not stock[0]
    undo.close()
    assert (save_file, safetensors.safe_open, safe_open) == stock

    before = hipfile_rs.bytes_moved()
    kept_save({"w": torch.ones(3)}, tmp_path / "model")
    assert kept_open(tmp_path / "model", "pt").get_tensor("w").all()
    assert hipfile_rs.bytes_moved() == before


def save_and_load(path):
    save_file({"w": torch.ones(3)}, path)
    assert load_file(path)["w"].all()


def test_a_forked_worker_can_still_save_and_load(tmp_path):
    with enable():
        save_and_load(tmp_path / "parent")
        run_in_fork(save_and_load, tmp_path / "child")
