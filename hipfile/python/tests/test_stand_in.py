"""The rest of `safetensors`: modules, bytes, JAX, and what is passed on to that package."""

import subprocess
import sys

import hipfile_rs.safetensors as ours
import hipfile_rs.safetensors.numpy as our_numpy
import hipfile_rs.safetensors.torch as our_torch
import pytest
import safetensors as theirs
import safetensors.torch as their_torch
import torch
from conftest import bytes_read
from test_module import Tied, assert_holds, trained
from test_safetensors import outcome, plain


def with_a_view():
    module = trained()
    module.register_buffer("first_row", module.embed.weight.detach()[0])
    return module


@pytest.mark.parametrize("make", [trained, with_a_view])
def test_a_module_is_saved_and_loaded_alike(tmp_path, make):
    our_torch.save_model(make(), tmp_path / "ours", {"step": "7"})
    their_torch.save_model(make(), tmp_path / "theirs", {"step": "7"})
    opened = [theirs.safe_open(tmp_path / name, "pt") for name in ("ours", "theirs")]
    assert opened[0].metadata() == opened[1].metadata()
    assert plain(opened[0].get_tensors()) == plain(opened[1].get_tensors())

    module, before = make(), bytes_read()
    module.embed.weight.data.zero_()
    assert our_torch.load_model(module, tmp_path / "theirs") == (set(), [])
    assert_holds(module, make())
    assert bytes_read() > before


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("head", [torch.nn.Identity(), torch.nn.Linear(3, 3), torch.nn.PReLU()])
def test_a_module_that_does_not_fit_is_answered_alike(tmp_path, head, strict):
    their_torch.save_model(trained(), tmp_path / "model")
    module = Tied()
    module.head = head
    expected = outcome(their_torch.load_model, module, tmp_path / "model", strict)
    assert outcome(our_torch.load_model, module, tmp_path / "model", strict) == expected


def test_what_needs_no_file_is_passed_on():
    tensors = {"w": torch.arange(6.0)}
    data = our_torch.save(tensors, {"step": "7"})
    assert data == their_torch.save(tensors, {"step": "7"})
    assert plain(our_torch.load(data)) == plain(tensors)
    assert our_numpy.save(our_numpy.load(data), {"step": "7"}) == data
    assert (ours.deserialize, ours.__version__) == (theirs.deserialize, theirs.__version__)
    assert our_torch.storage_ptr is their_torch.storage_ptr
    assert not hasattr(ours, "nothing")


def test_a_device_that_we_do_not_serve_is_passed_on(tmp_path):
    their_torch.save_file({"w": torch.ones(2)}, tmp_path / "model")
    assert type(ours.safe_open(tmp_path / "model", "pt", "mps")) is theirs.safe_open


# JAX's threads would make the other tests' forks unsafe.
WITH_JAX = """
import sys
import hipfile_rs, jax, numpy, safetensors, safetensors.flax as theirs
import hipfile_rs.safetensors.flax as ours
from hipfile_rs.safetensors import _jax

def plain(arrays):
    assert all(isinstance(it, jax.Array) for it in arrays.values())
    return {name: (it.dtype, it.shape, it.tobytes()) for name, it in arrays.items()}

path = sys.argv[1]
large = jax.numpy.arange(_jax.SMALLEST_FILLED_BYTES // 4, dtype="float32").reshape(64, -1)
arrays = {"a": large, "b": -large, "half": large[:2].astype("bfloat16"), "one": large[3, 3]}
arrays |= {"empty": large[:0], "wide": numpy.arange(large.size)}
ours.save_file(arrays, path, {"step": "7"})
loaded = ours.load_file(path)
assert plain(loaded) == plain(theirs.load_file(path))
assert plain(loaded) == plain(jax.tree.map(jax.numpy.asarray, arrays))
assert (loaded["a"] + loaded["b"] == 0).all() and not jax.numpy.zeros_like(large).any()
assert isinstance(_jax.Jax().empty("F32", large.shape)[0], jax.Array)
size = sum(it.nbytes for it in arrays.values())
read, written = map(sum, zip(*hipfile_rs.bytes_moved().values()))
assert read == size <= written

for package in (safetensors, hipfile_rs.safetensors):
    with package.safe_open(path, "flax") as file:
        found = {"row": file.get_slice("a")[5], "rows": file.get_slice("a")[1:3]}
        found["whole"] = file.get_tensor("half")
    assert plain(found) == plain({"row": large[5], "rows": large[1:3], "whole": arrays["half"]})
assert plain(ours.load(ours.save({"one": arrays["one"]}))) == plain({"one": arrays["one"]})
# A save of arrays on a GPU asks for a stream, in a program that has no PyTorch.
assert "torch" not in sys.modules
assert hipfile_rs._memory.current_stream(hipfile_rs._native.Gpu("cuda", 0)) == 0
"""


def test_jax_saves_and_loads_alike(tmp_path):
    subprocess.run([sys.executable, "-c", WITH_JAX, tmp_path / "model"], check=True, timeout=120)
