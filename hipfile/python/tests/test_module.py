"""`load_model`, and `load_into` with tied weights."""

import hipfile_rs
import pytest
import safetensors.torch
import torch
from conftest import bytes_read
from hipfile_rs import load_into, load_model
from test_dcp_ranks import be_a_rank, run_ranks
from torch import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(51, 16)
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 51)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def trained():
    torch.manual_seed(1)
    module = Tied()
    module(torch.arange(8))
    return module


def assert_holds(module, expected):
    assert module.head.weight is module.embed.weight
    torch.testing.assert_close(
        module.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )


SAVES = {
    "both names, with checksums": lambda it, path: hipfile_rs.save_async(
        it.state_dict(), path
    ).result(),
    "both names, with none": lambda it, path: safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in it.state_dict().items()}, path
    ),
    "one name": safetensors.torch.save_model,
}


@pytest.fixture
def path(tmp_path):
    safetensors.torch.save_model(trained(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("save", SAVES)
def test_a_tied_module_is_filled_in_place(tmp_path, device, save):
    path = tmp_path / "model.safetensors"
    SAVES[save](trained(), path)
    for load in (lambda it: load_into(path, it.state_dict()), lambda it: load_model(it, path)):
        module = Tied().to(device)
        address = module.head.weight.data_ptr()
        assert load(module) in (None, ([], []))
        assert_holds(module, trained())
        assert module.head.weight.data_ptr() == address


@pytest.mark.parametrize("save", list(SAVES)[:2])
def test_values_that_differ_are_never_loaded_into_one_tensor(tmp_path, save):
    untied = trained()
    untied.head.weight = nn.Parameter(untied.embed.weight.detach().clone())
    untied.head.weight.data[-1, -1] += 1
    SAVES[save](untied, tmp_path / "untied")
    module = trained()
    with pytest.raises(ValueError, match="'embed.weight' and 'head.weight' are tied"):
        load_model(module, tmp_path / "untied")
    assert_holds(module, trained())


def test_a_module_on_the_meta_device_gets_its_tensors_and_keeps_its_ties(path, device):
    with torch.device("meta"):
        module = Tied().to(torch.float64)
        module.register_buffer("cache", torch.ones(3), persistent=False)
    module.norm.bias.requires_grad = False
    with pytest.warns(RuntimeWarning, match="cache"):
        load_model(module, path, device=device)
    assert_holds(module, trained().double())
    assert module.head.weight.device.type == device
    assert module.head.weight.requires_grad and not module.norm.bias.requires_grad


def test_keys_and_shapes_that_do_not_fit_are_reported_before_a_byte_moves(path):
    module = Tied()
    module.extra = nn.Parameter(torch.zeros(2))
    module.head.bias = None
    before = bytes_read()
    with pytest.raises(KeyError, match=r"missing keys are \['extra'\].*\['head.bias'\]"):
        load_model(module, path)
    module.norm = nn.BatchNorm1d(17)
    with pytest.raises(ValueError, match=r"'norm.weight'.*\[16\].*\[17\]"):
        load_model(module, path, strict=False)
    assert bytes_read() == before

    module.norm = nn.BatchNorm1d(16)
    assert load_model(module, path, strict=False) == (["extra"], ["head.bias"])
    assert torch.equal(module.head.weight, trained().head.weight)


def test_a_tensor_that_a_hook_makes_for_the_state_dict_reaches_the_module(tmp_path):
    def doubled():
        def on_save(_, state, *__):
            state["bias"] = 2 * state["bias"].detach()

        def on_load(_, state, *__):
            state["bias"] = state["bias"] / 2

        module = nn.Linear(4, 4)
        module.register_state_dict_post_hook(on_save)
        module.register_load_state_dict_pre_hook(on_load)
        return module

    saved, loaded = doubled(), doubled()
    hipfile_rs.save_async(saved.state_dict(), tmp_path / "model").result()
    load_model(loaded, tmp_path / "model")
    assert torch.equal(loaded.bias, saved.bias) and torch.equal(loaded.weight, saved.weight)


def test_a_module_is_filled_from_a_url(path, web):
    web.files["model.safetensors"] = path.read_bytes()
    module = Tied()
    load_model(module, f"{web.url}/model.safetensors")
    assert_holds(module, trained())


def load_shards(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    path = folder / "model.safetensors"
    mesh = init_device_mesh("cpu", (2,))
    expected = trained().eval()
    for start in ("meta", "cpu"):
        with torch.device(start):
            module = fully_shard(Tied(), mesh=mesh)
        before = bytes_read()
        load_model(module, path)
        assert bytes_read() - before < 0.6 * path.stat().st_size
        assert module.head.weight is module.embed.weight
        assert torch.equal(module.head.weight.full_tensor(), expected.head.weight)
        torch.testing.assert_close(module.eval()(torch.arange(51)), expected(torch.arange(51)))


def test_each_rank_of_fsdp_reads_its_own_shards(path):
    assert run_ranks(load_shards, 2, path.parent) == [0, 0]


if __name__ == "__main__":
    be_a_rank(globals())
