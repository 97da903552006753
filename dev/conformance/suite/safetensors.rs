//! Model files: as they really come, and as they go wrong.

use std::fs;
use std::path::{Path, PathBuf};

use hipfile::Error;
use hipfile::safetensors::{Checkpoint, Dtype, LoadOptions, Model};
use serde_json::json;

use crate::support::*;

const DTYPES: &str = "BOOL F4 F6_E2M3 F6_E3M2 U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ I16 U16 F16 BF16 I32 U32 F32 C64 F64 I64 U64";

pub(crate) type Described<'a> = (&'a str, &'a str, &'a [usize]);

pub(crate) fn bytes_of((name, dtype, shape): Described<'_>) -> Vec<u8> {
    let seed = name.bytes().map(usize::from).sum();
    pattern(seed, shape.iter().product::<usize>() * dtype.parse::<Dtype>().unwrap().bits() / 8)
}

pub(crate) fn framed(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A file whose header has an odd length, so that no tensor is aligned.
pub(crate) fn file_of(tensors: &[Described<'_>]) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for &tensor @ (name, dtype, shape) in tensors {
        let start = data.len();
        data.extend(bytes_of(tensor));
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    framed(&(header.clone() + &" "[header.len() % 2..]), &data)
}

pub fn every_dtype_loads_whatever_the_headers_length(fx: &Fixture) -> Outcome {
    let mut tensors: Vec<Described<'_>> =
        DTYPES.split(' ').map(|dtype| (dtype, dtype, &[3, 4][..])).collect();
    tensors.extend([
        ("scalar", "F32", &[][..]),
        ("empty", "F16", &[0, 7]),
        ("größe", "BF16", &[1500, 1001]),
    ]);
    let model = Model::open(fx.path_with(&file_of(&tensors))?)?;
    assert_eq!((&*model.metadata()["format"], model.tensors().len()), ("pt", tensors.len()));
    for one_allocation in [false, true] {
        let loaded =
            model.load_with(&fx.gpu, &LoadOptions::new().one_allocation(one_allocation))?;
        for &tensor @ (name, dtype, shape) in &tensors {
            assert_eq!((&*loaded[name].dtype().to_string(), loaded[name].shape()), (dtype, shape));
            assert_eq!(loaded[name].data().as_ptr() as usize % 256, 0);
            assert_same(&loaded[name].data().to_vec()?, &bytes_of(tensor));
        }
    }
    let some = model.load_with(&fx.gpu, &LoadOptions::new().only(["scalar", "F4"]))?;
    assert!(some.keys().eq(["F4", "scalar"]));
    assert_invalid!(model.load_with(&fx.gpu, &LoadOptions::new().only(["F4", "absent"])), "absent");
    assert!(Model::open(fx.path_with(&framed("{}", &[]))?)?.load(&fx.gpu)?.is_empty());
    Ok(())
}

pub(crate) fn write_index(folder: &Path, map: serde_json::Value) -> Result<PathBuf> {
    let path = folder.join("model.safetensors.index.json");
    let index = json!({"metadata": {"total_size": 1}, "weight_map": map});
    fs::write(&path, serde_json::to_string_pretty(&index)?)?;
    Ok(path)
}

pub fn a_sharded_model_loads_through_a_hub_caches_links(fx: &Fixture) -> Outcome {
    let tensors: [Described<'_>; 3] =
        [("a", "F32", &[100, 100]), ("b", "U8", &[5]), ("c", "F16", &[9, 9])];
    let snapshot = fx.path();
    fs::create_dir(&snapshot)?;
    let map = json!({"a": "one.safetensors", "b": "one.safetensors", "c": "two.safetensors"});
    let index = write_index(fx.folder(), map)?;
    // An editor's byte order mark and line ends do no harm.
    fs::write(&index, "\u{feff}".to_owned() + &fs::read_to_string(&index)?.replace('\n', "\r\n"))?;
    let blobs =
        [fx.path_with(&file_of(&tensors[..2]))?, fx.path_with(&file_of(&tensors[1..]))?, index];
    for (blob, name) in
        blobs.iter().zip(["one.safetensors", "two.safetensors", "model.safetensors.index.json"])
    {
        let relative = Path::new("..").join(blob.file_name().unwrap());
        std::os::unix::fs::symlink(relative, snapshot.join(name))?;
    }
    for path in [snapshot.join("model.safetensors.index.json"), snapshot] {
        let model = Model::open(path)?;
        let loaded = model.load(&fx.gpu)?;
        assert_eq!(model.tensors().len(), 3);
        for tensor in tensors {
            assert_same(&loaded[tensor.0].data().to_vec()?, &bytes_of(tensor));
        }
    }
    Ok(())
}

pub fn ranks_load_their_shares_along_any_axis(fx: &Fixture) -> Outcome {
    let (weight, bias): (Described<'_>, Described<'_>) =
        (("weight", "F16", &[7, 500, 2]), ("bias", "F4", &[6]));
    let model = Model::open(fx.path_with(&file_of(&[weight, bias]))?)?;
    for (axis, sides, step) in [(0, [3, 2, 2], 2000), (1, [167, 167, 166], 4), (2, [1, 1, 0], 2)] {
        for rank in 0..3 {
            let options = LoadOptions::new()
                .split(rank, 3, |tensor| (tensor.name() == "weight").then_some(axis));
            let (loaded, first) =
                (model.load_with(&fx.gpu, &options)?, sides[..rank].iter().sum::<usize>());
            let rows = bytes_of(weight);
            let expected: Vec<_> = rows
                .chunks(weight.2[axis] * step)
                .flat_map(|row| &row[first * step..][..sides[rank] * step])
                .copied()
                .collect();
            assert_eq!(loaded["weight"].shape()[axis], sides[rank]);
            assert_same(&loaded["weight"].data().to_vec()?, &expected);
            assert_same(&loaded["bias"].data().to_vec()?, &bytes_of(bias));
        }
    }
    for (rank, ranks, axis, words) in [
        (2, 2, 0, "no rank 2"),
        (0, 0, 0, "no rank 0"),
        (0, 2, 1, "no axis 1"),
        (0, 2, 0, "inside a byte"),
    ] {
        assert_invalid!(
            model.load_with(&fx.gpu, &LoadOptions::new().split(rank, ranks, |_| Some(axis))),
            words
        );
    }
    Ok(())
}

pub fn a_checkpoint_opens_with_the_reference_crate(fx: &Fixture) -> Outcome {
    let tensors: [Described<'_>; 5] = [
        ("odd", "U8", &[3]),
        ("big", "BF16", &[2501, 1001]),
        ("scalar", "F64", &[]),
        ("empty", "I32", &[0]),
        ("nibbles", "F4", &[2, 3]),
    ];
    let buffers = tensors.map(|tensor| fx.gpu.alloc_from(&bytes_of(tensor)).unwrap());
    let (mut checkpoint, path) = (Checkpoint::new(&fx.gpu), fx.path_with(&vec![1; 9 * MIB])?);
    checkpoint.set_metadata("note", "\"quoted\"\n");
    for ((name, dtype, shape), buffer) in tensors.into_iter().zip(&buffers) {
        checkpoint.add(name, dtype.parse()?, shape, buffer)?;
    }
    assert_invalid!(checkpoint.add("odd", Dtype::U8, &[3], &buffers[0]), "taken");
    assert_invalid!(checkpoint.add("new", Dtype::F16, &[3], &buffers[0]), "3 bytes");
    assert_fails!(checkpoint.save(fx.folder()), Error::NotAFile { .. });
    assert_fails!(checkpoint.save(fx.path().join("below")), Error::Os { .. });
    assert_fails!(checkpoint.save(fx.path().join("")), Error::Os { .. }, "Not a directory");
    checkpoint.save(&path)?;

    let saved = fs::read(&path)?;
    let reference = ::safetensors::SafeTensors::deserialize(&saved)?;
    for tensor in tensors {
        assert_eq!(reference.tensor(tensor.0)?.shape(), tensor.2);
        assert_same(reference.tensor(tensor.0)?.data(), &bytes_of(tensor));
    }
    assert_eq!(Model::open(path)?.metadata()["note"], "\"quoted\"\n");
    Ok(())
}

pub fn impostors_and_damaged_files_are_named(fx: &Fixture) -> Outcome {
    let good = file_of(&[("a", "F32", &[100])]);
    let entry = |dtype, offsets| {
        let header = json!({"a": {"dtype": dtype, "shape": [1], "data_offsets": offsets}});
        framed(&header.to_string(), &[0; 4])
    };
    let files: [(&[u8], &str); 20] = [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n",
            "Git LFS pointer",
        ),
        (b"\n <!DOCTYPE html><html><title>403 Forbidden</title></html>", "HTML"),
        (b"PK\x03\x04\0\0\x08\x08archive/data.pkl", "zip archive"),
        (br#"{"error":"Invalid credentials"}"#, "weight_map"),
        (b"", "empty"),
        (b"Entry not found\n", "it is text"),
        (b"404\n", "it is text"),
        (b"\xff\xfe{\0\r\0\n\0 \0", "UTF-16"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "Python pickle"),
        (b"\x80\x04\x95\x0a\0\0\0\0\0\0\0}\x94\x8c\x01a\x94K\x01s.", "Python pickle"),
        (b"\x93NUMPY\x01\0v\0{'descr': '<f4'", "NumPy .npy"),
        (&good[..5], "cut short"),
        (&good[..30], "cut short"),
        (&good[..good.len() - 1], "cut short"),
        (&[&good[..], b"!"].concat(), "accounts for only"),
        (&[&100_000_001u64.to_le_bytes()[..], b"{}"].concat(), "limit of 100 MB"),
        (&[0xff; 64], "limit of 100 MB"),
        (&framed("{\"a\":", &[]), "not valid"),
        (&entry("F33", [0, 4]), "F33"),
        (&entry("F32", [0, u64::MAX]), "not valid"),
    ];
    for (bytes, words) in files {
        let path = fx.path_with(bytes)?;
        assert_invalid!(Model::open(&path), words, path.to_str().unwrap());
    }
    assert_invalid!(Model::open(fx.folder()), "has no model.safetensors");
    Ok(())
}

pub fn a_bad_index_is_named(fx: &Fixture) -> Outcome {
    fs::write(fx.folder().join("shard"), file_of(&[("a", "U8", &[1])]))?;
    let open = |map| Model::open(write_index(fx.folder(), map).unwrap());
    let lacking = open(json!({"a": "shard", "b": "missing.safetensors"}));
    assert_fails!(lacking, Error::Os { .. }, "missing.safetensors", "No such file");
    for outside in ["../shard", "inner/../../shard", fx.folder().join("shard").to_str().unwrap()] {
        assert_invalid!(open(json!({"a": outside})), "leaves the model's folder");
    }
    assert_invalid!(open(json!({"b": "shard"})), "\"b\"", "no such tensor");
    assert_invalid!(open(json!({"a": 7})), "no shard's name");
    assert_invalid!(open(json!({"a": "model.safetensors.index.json"})), "where a shard should be");
    let (file, path) = fx.file_with(format!("{:300}", "{").as_bytes())?;
    file.set_len(100_000_001)?;
    assert_invalid!(Model::open(path), "limit of 100 MB on an index");
    Ok(())
}

pub fn the_last_of_two_tensors_with_one_name_wins(fx: &Fixture) -> Outcome {
    let entry = |dtype| json!({"dtype": dtype, "shape": [1], "data_offsets": [0, 1]});
    let header = format!(r#"{{"a":{},"a":{},"__metadata__":null}}"#, entry("I8"), entry("U8"));
    let model = Model::open(fx.path_with(&framed(&header, &[0]))?)?;
    assert!(model.tensors().iter().map(|tensor| tensor.dtype()).eq([Dtype::U8]));
    Ok(())
}

pub fn a_model_larger_than_the_device_is_refused_before_reading(fx: &Fixture) -> Outcome {
    let len = fx.gpu.free_bytes()? + (64 << 30);
    let entries = json!({"huge": {"dtype": "U8", "shape": [len], "data_offsets": [0, len]}});
    let header = framed(&entries.to_string(), &[]);
    let (file, path) = fx.file_with(&header)?;
    file.set_len((header.len() + len) as u64)?;
    let model = Model::open(path)?;
    assert_fails!(model.load(&fx.gpu), Error::OutOfMemory { .. }, "the model needs", "are free");
    assert_eq!(fx.gpu.pinned_bytes(), 0);
    Ok(())
}
