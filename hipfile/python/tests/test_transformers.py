"""`from_pretrained` with this package and without it. This file is also each rank's program."""

import gc
import resource
import sys
import tempfile

import hipfile_rs
import pytest
import torch
from conftest import bytes_read, bytes_written, needs_gpu
from test_dcp_ranks import be_a_rank, run_ranks

transformers = pytest.importorskip("transformers")
AutoModel = transformers.AutoModelForCausalLM

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def stored_bytes(folder):
    return sum(info.nbytes for info in hipfile_rs.Model(folder).tensors.values())


def saved(config, folder):
    AutoModel.from_config(config).save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(transformers.LlamaConfig(**SIZES), tmp_path_factory.mktemp("llama"))


def load_both_ways(kind, name, **options):
    """Checks that the weights are equal. Returns both models, and the bytes that we read."""
    start = bytes_read()
    stock = kind.from_pretrained(name, **options)
    assert bytes_read() == start
    with hipfile_rs.transformers.enable():
        patched = kind.from_pretrained(name, **options)
    torch.testing.assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)
    return stock, patched, bytes_read() - start


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("CausalLM", "distilbert/distilgpt2"), ("Seq2SeqLM", "google-t5/t5-small")],
)
def test_a_published_model_has_equal_weights(kind, name, dtype, device, monkeypatch):
    monkeypatch.setattr("hipfile_rs._transformers.weights._is_better_mapped", lambda _: False)
    kind = getattr(transformers, f"AutoModelFor{kind}")
    _, model, count = load_both_ways(kind, name, dtype=dtype, device_map=device)
    assert count >= 4 * model.num_parameters()
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16, torch.float64])
@pytest.mark.parametrize("one_at_a_time", ["0", "1"])
def test_shards_have_equal_weights(llama, device, dtype, one_at_a_time, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", one_at_a_time)
    *_, count = load_both_ways(AutoModel, llama, dtype=dtype, device_map=device)
    assert count == stored_bytes(llama)


def test_a_large_local_file_is_mapped_for_the_cpu_unless_it_has_checksums(tmp_path):
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 1 << 17})
    model = AutoModel.from_config(config)
    model.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    assert load_both_ways(AutoModel, tmp_path)[2] == 0
    hipfile_rs.save_async(model.state_dict(), path, metadata={"format": "pt"}).result()
    assert load_both_ways(AutoModel, tmp_path)[2] == stored_bytes(tmp_path)


def test_experts_are_merged_alike(tmp_path, device):
    saved(transformers.MixtralConfig(**SIZES, num_local_experts=4), tmp_path)
    *_, count = load_both_ways(AutoModel, tmp_path, device_map=device)
    assert count == stored_bytes(tmp_path)


def test_a_model_with_more_shards_than_descriptors_loads(tmp_path):
    config = transformers.GPT2Config(n_layer=25, n_embd=4, n_head=1, n_positions=4)
    AutoModel.from_config(config).save_pretrained(tmp_path, max_shard_size=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        *_, count = load_both_ways(AutoModel, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert count == stored_bytes(tmp_path)


def test_weights_that_stay_on_disk_are_not_read(llama, tmp_path, device):
    places = {"model.embed_tokens": device, "model.layers": "disk", "model.norm": "cpu"}
    places |= {"model.rotary_emb": device, "lm_head": device}
    stock, patched, count = load_both_ways(
        AutoModel, llama, device_map=places, offload_folder=tmp_path
    )
    assert count == (0 if device == "cpu" else 2 * patched.lm_head.weight.nbytes)
    tokens = torch.tensor([[1, 2, 3]], device=device)
    assert torch.equal(patched(tokens).logits, stock(tokens).logits)


@needs_gpu
@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
def test_the_peak_on_a_gpu_is_no_higher(llama, dtype):
    def peak():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        AutoModel.from_pretrained(llama, dtype=dtype, device_map="cuda")
        return torch.cuda.max_memory_allocated() - before

    stock = peak()
    with hipfile_rs.transformers.enable():
        assert peak() <= stock


def load_own_share(model_folder, _folder):
    from transformers.distributed import DistributedConfig

    def load():
        config = DistributedConfig(tp_size=2)
        model = AutoModel.from_pretrained(model_folder, distributed_config=config)
        return {name: getattr(t, "_local_tensor", t) for name, t in model.state_dict().items()}

    stock = load()
    hipfile_rs.transformers.enable()
    patched = load()
    torch.testing.assert_close(patched, stock, rtol=0, atol=0)
    assert bytes_read() == sum(tensor.nbytes for tensor in patched.values())
    assert 0 < bytes_read() < stored_bytes(model_folder)


def test_each_tensor_parallel_rank_reads_only_its_share(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_ranks(load_own_share, 2, llama, tmp_path) == [0, 0]


def test_an_unknown_release_warns_and_loads_in_its_own_way(llama, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    before = bytes_read()
    with pytest.warns(RuntimeWarning, match="6.0.0"), hipfile_rs.transformers.enable():
        AutoModel.from_pretrained(llama)
    assert bytes_read() == before


def test_a_second_patch_leaves_the_first_in_place(llama):
    before = bytes_read()
    with hipfile_rs.transformers.enable():
        with hipfile_rs.transformers.enable():
            pass
        AutoModel.from_pretrained(llama)
    AutoModel.from_pretrained(llama)
    assert bytes_read() - before == stored_bytes(llama)


def test_save_pretrained_gives_equal_files_through_us(llama, tmp_path, device):
    model, before = AutoModel.from_pretrained(llama, device_map=device), bytes_written()
    model.save_pretrained(tmp_path / "stock", max_shard_size="300KB")
    with hipfile_rs.transformers.enable():
        model.save_pretrained(tmp_path / "ours", max_shard_size="300KB")
    shards = list(tmp_path.glob("stock/*.safetensors"))
    assert all((tmp_path / "ours" / it.name).read_bytes() == it.read_bytes() for it in shards)
    assert bytes_written() - before == sum(it.stat().st_size for it in shards) > 0


def upload(folder, prefix, under=""):
    for path in folder.iterdir():
        prefix.put(under + path.name, path.read_bytes())


@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
def test_from_pretrained_takes_a_prefix(llama, prefix, device, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    upload(llama, prefix, "llama/")
    url, options = prefix / "llama", {"dtype": dtype, "device_map": device}
    expected = AutoModel.from_pretrained(llama, **options).state_dict()
    with hipfile_rs.transformers.enable():
        models = [
            AutoModel.from_pretrained(url, **options),
            AutoModel.from_pretrained(prefix / "", subfolder="llama", disable_mmap=True, **options),
            transformers.LlamaForCausalLM.from_pretrained(
                pretrained_model_name_or_path=url, **options
            ),
        ]
        assert transformers.AutoConfig.from_pretrained(url).hidden_size == SIZES["hidden_size"]
    assert models[0].name_or_path == models[0].config.name_or_path == url
    torch.testing.assert_close([it.state_dict() for it in models], [expected] * 3, rtol=0, atol=0)
    assert not any(it.stat().st_size for it in tmp_path.rglob("*.safetensors"))
    del models
    gc.collect()
    assert not list(tmp_path.glob("hipfile-*"))


@pytest.mark.hub
def test_a_tokenizer_comes_from_a_prefix_too(prefix, tmp_path):
    stock = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    stock.save_pretrained(tmp_path)
    upload(tmp_path, prefix)
    with hipfile_rs.transformers.enable():
        tokenizer = transformers.AutoTokenizer.from_pretrained(prefix / "")
    assert tokenizer.encode("Every byte arrives.") == stock.encode("Every byte arrives.")


def test_a_prefix_that_cannot_be_loaded_is_named(llama, prefix, tmp_path):
    with hipfile_rs.transformers.enable():
        with pytest.raises(FileNotFoundError, match="no object under 's3://"):
            AutoModel.from_pretrained(prefix / "")
        prefix.put("config.json", (llama / "config.json").read_bytes())
        with pytest.raises(OSError, match="stands for 's3://.*must be safetensors"):
            AutoModel.from_pretrained(prefix / "")
        upload(llama, prefix)
        with pytest.raises(ValueError, match="stay on disk"):
            places = {"model": "disk", "lm_head": "cpu"}
            AutoModel.from_pretrained(prefix / "", device_map=places, offload_folder=tmp_path)


if __name__ == "__main__":
    be_a_rank(globals())
