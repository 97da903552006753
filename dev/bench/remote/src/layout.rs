//! The model's tensors, and where each lies in which shard.
//!
//! The shapes are Llama's, in bf16. Every offset and every row is a whole number of 8-byte words,
//! which is what `content` counts in.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub(crate) const BUCKET: &str = "bench";
pub(crate) const PREFIX: &str = "model";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

const SHARDS: usize = 4;
const ELEMENT_BYTES: usize = 2;
/// The widths are halved until a model has room for this many layers.
const MIN_LAYERS: usize = 8;
/// Any narrower, and a row would not be whole words.
const MAX_NARROWING: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    /// From the start of the shard's file.
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) number: usize,
    pub(crate) name: String,
    /// The JSON that follows the file's first word.
    pub(crate) header: String,
    pub(crate) tensors: Vec<Tensor>,
    /// Of the whole file.
    pub(crate) bytes: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(crate) shards: Vec<Shard>,
}

impl Tensor {
    fn new(name: String, shape: &[usize]) -> Self {
        let bytes = shape.iter().product::<usize>() * ELEMENT_BYTES;
        Self { name, shape: shape.to_vec(), offset: 0, bytes }
    }
}

impl Shard {
    fn new(number: usize, mut tensors: Vec<Tensor>) -> Self {
        let mut entries = Map::new();
        let mut data_bytes = 0;
        for tensor in &mut tensors {
            tensor.offset = data_bytes;
            data_bytes += tensor.bytes;
            let offsets = [tensor.offset, data_bytes];
            let entry = json!({ "dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets });
            entries.insert(tensor.name.clone(), entry);
        }
        let mut header = Value::Object(entries).to_string();
        header += &" ".repeat(header.len().next_multiple_of(8) - header.len());
        let name = format!("model-{:05}-of-{SHARDS:05}.safetensors", number + 1);
        let mut shard = Self { number, name, header, tensors, bytes: 0 };
        let data_start = shard.data_start();
        shard.bytes = data_start + data_bytes;
        for tensor in &mut shard.tensors {
            tensor.offset += data_start;
        }
        shard
    }

    pub(crate) fn data_start(&self) -> usize {
        8 + self.header.len()
    }

    /// The file's bytes before its first tensor.
    pub(crate) fn head(&self) -> Vec<u8> {
        [&(self.header.len() as u64).to_le_bytes(), self.header.as_bytes()].concat()
    }

    pub(crate) fn path(&self) -> String {
        format!("{BUCKET}/{PREFIX}/{}", self.name)
    }
}

impl Layout {
    /// The model that is nearest to `size` bytes.
    pub(crate) fn llama(size: usize) -> Self {
        let mut narrowing = 1;
        while narrowing < MAX_NARROWING && total(&layer(0, narrowing)) * MIN_LAYERS > size {
            narrowing *= 2;
        }
        let hidden = HIDDEN / narrowing;
        let vocabulary = [VOCABULARY / narrowing, hidden];
        let mut tensors = vec![Tensor::new("model.embed_tokens.weight".into(), &vocabulary)];
        let last = [
            Tensor::new("model.norm.weight".into(), &[hidden]),
            Tensor::new("lm_head.weight".into(), &vocabulary),
        ];
        let room = size.saturating_sub(total(&tensors) + total(&last));
        let layers = (room as f64 / total(&layer(0, narrowing)) as f64).round() as usize;
        tensors.extend((0..layers.max(SHARDS)).flat_map(|number| layer(number, narrowing)));
        tensors.extend(last);

        let shard_bytes = total(&tensors).div_ceil(SHARDS);
        let mut groups = vec![Vec::new(); SHARDS];
        let mut position = 0;
        for tensor in tensors {
            let group = position / shard_bytes;
            position += tensor.bytes;
            groups[group].push(tensor);
        }
        let shards =
            groups.into_iter().enumerate().map(|(number, group)| Shard::new(number, group));
        Self { shards: shards.collect() }
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&Shard, &Tensor)> {
        self.shards.iter().flat_map(|shard| shard.tensors.iter().map(move |tensor| (shard, tensor)))
    }

    /// The bytes of all the tensors.
    pub(crate) fn bytes(&self) -> usize {
        self.tensors().map(|(_, tensor)| tensor.bytes).sum()
    }

    pub(crate) fn index(&self) -> String {
        let places = self.tensors().map(|(shard, tensor)| (tensor.name.clone(), json!(shard.name)));
        let places: Map<_, _> = places.collect();
        json!({ "metadata": { "total_size": self.bytes() }, "weight_map": places }).to_string()
    }
}

// The widths of a Llama of a few billion parameters.
const HIDDEN: usize = 3072;
const KEY_VALUE: usize = 1024;
const INTERMEDIATE: usize = 8192;
const VOCABULARY: usize = 32000;

fn layer(number: usize, narrowing: usize) -> Vec<Tensor> {
    let shapes: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[HIDDEN]),
        ("mlp.down_proj", &[HIDDEN, INTERMEDIATE]),
        ("mlp.gate_proj", &[INTERMEDIATE, HIDDEN]),
        ("mlp.up_proj", &[INTERMEDIATE, HIDDEN]),
        ("post_attention_layernorm", &[HIDDEN]),
        ("self_attn.k_proj", &[KEY_VALUE, HIDDEN]),
        ("self_attn.o_proj", &[HIDDEN, HIDDEN]),
        ("self_attn.q_proj", &[HIDDEN, HIDDEN]),
        ("self_attn.v_proj", &[KEY_VALUE, HIDDEN]),
    ];
    let tensors = shapes.map(|(name, shape)| {
        let shape: Vec<_> = shape.iter().map(|width| width / narrowing).collect();
        Tensor::new(format!("model.layers.{number}.{name}.weight"), &shape)
    });
    tensors.into()
}

fn total(tensors: &[Tensor]) -> usize {
    tensors.iter().map(|tensor| tensor.bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_near_its_size_and_in_whole_words() {
        for size in [1_000_000, 64_000_000, 4_000_000_000, 16_000_000_000] {
            let layout = Layout::llama(size);
            assert!(layout.bytes().abs_diff(size) < size / 10);
            assert!(layout.shards.iter().all(|shard| !shard.tensors.is_empty()));
            assert!(layout.tensors().all(|(_, tensor)| tensor.offset.is_multiple_of(8)));
        }
    }
}
