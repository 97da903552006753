//! What the name of a file in a model's folder says about it.

use std::path::Path;

use hipfile_core::base::url;

/// What libraries call a whole model. A file by another name may be one shard, or an optimizer's
/// state, so it is only opened by its own path.
const STEMS: [&str; 6] = [
    "adapter_model",
    "consolidated",
    "diffusion_pytorch_model",
    "model",
    "pytorch_lora_weights",
    "pytorch_model",
];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Role {
    Index,
    Whole,
    /// `set` is the file's name with a star for its number.
    Shard {
        set: String,
        number: u32,
        count: u32,
    },
}

pub(super) fn role(name: &str) -> Option<Role> {
    if let Some(rest) = name.strip_suffix(".json") {
        let (_, variant) = rest.split_once(".safetensors.index")?;
        return is_variant_or_empty(variant).then_some(Role::Index);
    }
    if let Some(base) = name.strip_suffix(".hipack") {
        return is_model(base).then_some(Role::Whole);
    }
    let base = name.strip_suffix(".safetensors")?;
    let Some((before, after)) = base.rsplit_once("-of-") else {
        return is_model(base).then_some(Role::Whole);
    };
    // The variant comes before the numbers or after them, depending on the library's version.
    let (model, number) = before.rsplit_once('-')?;
    let (count, variant) = after.split_at(after.find('.').unwrap_or(after.len()));
    let number = number.parse().ok()?;
    let count = count.parse().ok()?;
    let set = format!("{model}-*-of-{after}.safetensors");
    let is_shard = is_model(model) && is_variant_or_empty(variant);
    is_shard.then_some(Role::Shard { set, number, count })
}

/// How many shards a file is one of, if its name ends as in `-00001-of-00004.safetensors`.
pub(super) fn shard_count(name: &str) -> Option<u32> {
    let (_, after) = name.rsplit_once("-of-")?;
    after.split('.').next()?.parse().ok()
}

/// Whether a file is named as a packed one is. A URL may have a query after its name.
pub(super) fn is_packed(path: &Path) -> bool {
    url::redact(path.into()).extension().is_some_and(|ending| ending == "hipack")
}

pub(super) fn is_pickle(name: &str) -> bool {
    [".bin", ".ckpt", ".pkl", ".pt", ".pth"].iter().any(|ending| name.ends_with(ending))
}

fn is_model(base: &str) -> bool {
    STEMS.iter().filter_map(|stem| base.strip_prefix(stem)).any(is_variant_or_empty)
}

/// A variant is a dot and a word, as in `.fp16`. A number there is a rank, as in `consolidated.00`.
fn is_variant_or_empty(text: &str) -> bool {
    let Some(word) = text.strip_prefix('.') else {
        return text.is_empty();
    };
    word.starts_with(|letter: char| letter.is_ascii_alphabetic())
        && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter))
}
