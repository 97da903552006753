//! Which model a folder means, and when it is refused.

use std::fs;
use std::path::{Path, PathBuf};

use hipfile::Error;
use hipfile::safetensors::{Model, OpenOptions, TensorInfo};
use serde_json::json;

use crate::safetensors::{bytes_of, file_of, write_index};
use crate::support::*;

/// A new folder of files, each with a tensor of four bytes for each of the words beside its name.
fn folder_of(fx: &Fixture, files: &[(&str, &str)]) -> Result<PathBuf> {
    let folder = fx.path();
    fs::create_dir(&folder)?;
    for (name, tensors) in files {
        write_model(&folder.join(name), tensors)?;
    }
    Ok(folder)
}

fn write_model(path: &Path, tensors: &str) -> Outcome {
    let tensors: Vec<_> = tensors.split(' ').map(|name| (name, "U8", &[4][..])).collect();
    fs::create_dir_all(path.parent().unwrap())?;
    Ok(fs::write(path, file_of(&tensors))?)
}

fn names(tensors: &[TensorInfo]) -> String {
    tensors.iter().map(TensorInfo::name).collect::<Vec<_>>().join(" ")
}

/// The names of a model's tensors, after checking that each loads with its own bytes.
fn loaded(fx: &Fixture, model: &Model) -> Result<String> {
    for (name, tensor) in model.load(&fx.gpu)? {
        assert_same(&tensor.data().to_vec()?, &bytes_of((&name, "U8", &[4])));
    }
    Ok(names(model.tensors()))
}

pub fn a_folders_only_model_opens_by_any_known_name(fx: &Fixture) -> Outcome {
    for stem in ["diffusion_pytorch_model", "adapter_model", "consolidated", "model.fp16"] {
        let name = format!("{stem}.safetensors");
        let hidden = format!("._{name}");
        let files = [(&*name, "a"), (&*hidden, "b"), ("optimizer.safetensors", "c")];
        assert_eq!(loaded(fx, &Model::open(folder_of(fx, &files)?)?)?, "a");
    }
    for (index, shard) in [
        ("diffusion_pytorch_model.safetensors.index.json", "d-1.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16-00001-of-00001.safetensors"),
        ("consolidated.safetensors.index.json", "consolidated.safetensors"),
    ] {
        let folder = folder_of(fx, &[(shard, "a b")])?;
        fs::rename(write_index(&folder, json!({"a": shard}))?, folder.join(index))?;
        assert_eq!(loaded(fx, &Model::open(folder)?)?, "a");
    }
    Ok(())
}

pub fn the_usual_names_come_first(fx: &Fixture) -> Outcome {
    let files = [
        ("model.safetensors", "a"),
        ("model.fp16.safetensors", "b"),
        ("consolidated.safetensors", "c"),
    ];
    let folder = folder_of(fx, &files)?;
    assert_eq!(loaded(fx, &Model::open(&folder)?)?, "a");
    fs::rename(folder.join("model.safetensors"), folder.join("shard"))?;
    write_index(&folder, json!({"a": "shard"}))?;
    assert_eq!(loaded(fx, &Model::open(&folder)?)?, "a");
    Ok(())
}

pub fn an_index_beside_a_file_that_it_does_not_name_is_refused(fx: &Fixture) -> Outcome {
    let folder = folder_of(fx, &[("model.safetensors", "new"), ("shard", "old")])?;
    let index = write_index(&folder, json!({"old": "shard"}))?;
    let both = "both model.safetensors.index.json and model.safetensors";
    assert_invalid!(Model::open(&folder), both);
    assert_eq!(loaded(fx, &Model::open(index)?)?, "old");
    assert_eq!(loaded(fx, &Model::open(folder.join("model.safetensors"))?)?, "new");
    for name in ["model.safetensors", "./model.safetensors"] {
        write_index(&folder, json!({"new": name, "old": "shard"}))?;
        assert_eq!(loaded(fx, &Model::open(&folder)?)?, "new old");
    }
    Ok(())
}

pub fn a_folder_with_several_models_or_none_says_what_it_holds(fx: &Fixture) -> Outcome {
    for (files, expected) in [
        (
            &["adapter_model.safetensors", "model.fp16.safetensors"][..],
            r#"several models: "adapter_model.safetensors", "model.fp16.safetensors""#,
        ),
        (
            &["consolidated.safetensors", "model-1-of-2.safetensors"],
            r#"several models: "consolidated.safetensors", "model-*-of-2.safetensors""#,
        ),
        (&[], "it holds nothing"),
        (&["config.json", "unet/model.safetensors"], r#"it holds "config.json", "unet/""#),
        (&["pytorch_model.bin"], r#""pytorch_model.bin" is named like a PyTorch pickle"#),
        (&["consolidated.00.safetensors"], r#"it holds "consolidated.00.safetensors""#),
        (&["model-1.safetensors"], r#"it holds "model-1.safetensors""#),
        // A first save that was killed before it made its index has not happened.
        (&["model-g1-00001-of-00001.safetensors"], r#"it holds "model-g1-"#),
    ] {
        let files: Vec<_> = files.iter().map(|name| (*name, "a")).collect();
        assert_invalid!(Model::open(folder_of(fx, &files)?), expected);
    }
    let crowded = folder_of(fx, &[("weights.safetensors", "a")])?;
    for number in 0..30 {
        fs::write(crowded.join(format!("{number}.txt")), "")?;
    }
    assert_invalid!(Model::open(&crowded), r#"holds "weights.safetensors""#);
    assert_invalid!(Model::open(&crowded), "and 11 more");
    Ok(())
}

pub fn shards_with_no_index_open_only_as_a_complete_set(fx: &Fixture) -> Outcome {
    for pattern in [
        "model-0000#-of-00002.safetensors",
        "model.fp16-#-of-2.safetensors",
        "diffusion_pytorch_model-0000#-of-00002.fp16.safetensors",
    ] {
        let [zeroth, first, second] = ["0", "1", "2"].map(|number| pattern.replace('#', number));
        let folder = folder_of(fx, &[(&first, "a b")])?;
        assert_invalid!(Model::open(&folder), "shard 2 of");
        write_model(&folder.join(&second), "b")?;
        assert_invalid!(Model::open(&folder), "no index says which");
        write_model(&folder.join(&second), "c")?;
        assert_eq!(loaded(fx, &Model::open(&folder)?)?, "a b c");
        write_model(&folder.join(&zeroth), "z")?;
        assert_eq!(loaded(fx, &Model::open(&folder)?)?, "z a b c");
    }
    Ok(())
}

pub fn a_hub_caches_folder_means_its_current_snapshot(fx: &Fixture) -> Outcome {
    let cache = folder_of(fx, &[("snapshots/aaaa/model.safetensors", "old")])?;
    assert_eq!(loaded(fx, &Model::open(&cache)?)?, "old");

    write_model(&cache.join("blobs/1234"), "new")?;
    fs::create_dir(cache.join("snapshots/bbbb"))?;
    let link = cache.join("snapshots/bbbb/adapter_model.safetensors");
    std::os::unix::fs::symlink("../../blobs/1234", link)?;
    assert_invalid!(Model::open(&cache), r#"snapshots: "aaaa/", "bbbb/""#);

    fs::create_dir(cache.join("refs"))?;
    fs::write(cache.join("refs/main"), "bbbb\n")?;
    assert_eq!(loaded(fx, &Model::open(&cache)?)?, "new");
    for revision in ["cccc", "", "..", "../snapshots/aaaa"] {
        fs::write(cache.join("refs/main"), revision)?;
        assert_invalid!(Model::open(&cache), "names none of its snapshots");
    }
    Ok(())
}

pub fn a_node_opens_its_own_shards_when_it_asks_to(fx: &Fixture) -> Outcome {
    let folder = folder_of(fx, &[("two", "a b")])?;
    write_index(&folder, json!({"a": "three", "b": "two", "c": "one"}))?;
    assert_fails!(Model::open(&folder), Error::Os { .. }, "one");

    let own = OpenOptions::new().skip_missing_shards(true);
    let model = Model::open_with(&folder, &own)?;
    assert_eq!(loaded(fx, &model)?, "b");
    assert_eq!(model.missing(), ["a", "c"]);
    assert!(model.unindexed().is_empty());

    fs::write(folder.join("two"), "")?;
    assert_invalid!(Model::open_with(&folder, &own), "it is empty");
    fs::remove_file(folder.join("two"))?;
    assert_invalid!(Model::open_with(&folder, &own), "none of its shards");
    Ok(())
}

pub fn tensors_that_an_index_omits_are_listed(fx: &Fixture) -> Outcome {
    let folder = folder_of(fx, &[("one", "a b extra"), ("two", "b")])?;
    write_index(&folder, json!({"a": "one", "b": "two"}))?;
    let model = Model::open(&folder)?;
    assert_eq!(loaded(fx, &model)?, "a b");
    assert_eq!(names(model.unindexed()), "extra");
    assert_eq!(model.unindexed()[0].path(), folder.join("one"));
    assert!(model.get("extra").is_none());
    Ok(())
}

pub fn opening_during_saves_gives_one_whole_model(fx: &Fixture) -> Outcome {
    const SHARDS: usize = 8;
    let folder = folder_of(fx, &[])?;
    let drafts = folder_of(fx, &[])?;
    let shards_of = |save: usize| (0..SHARDS).map(move |shard| format!("{save}-{shard}"));
    let save = |number: usize| -> Outcome {
        for name in shards_of(number) {
            write_model(&folder.join(&name), &name)?;
        }
        let index =
            write_index(&drafts, shards_of(number).map(|name| (name.clone(), name)).collect())?;
        fs::rename(index, folder.join("model.safetensors.index.json"))?;
        for name in number.checked_sub(1).into_iter().flat_map(shards_of) {
            fs::remove_file(folder.join(name))?;
        }
        Ok(())
    };
    save(0)?;
    std::thread::scope(|scope| {
        let saver = scope.spawn(|| (1..100).try_for_each(save));
        while !saver.is_finished() {
            for skip in [false, true] {
                let options = OpenOptions::new().skip_missing_shards(skip);
                assert_eq!(Model::open_with(&folder, &options)?.tensors().len(), SHARDS);
            }
        }
        saver.join().unwrap()
    })
}
