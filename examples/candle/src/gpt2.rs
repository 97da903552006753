//! GPT-2's forward pass, on whatever a `VarBuilder` holds.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

/// Each size of GPT-2 has heads of this width.
const HEAD_WIDTH: usize = 64;

/// The score of each token of the vocabulary as the one that follows `tokens`.
pub fn next_token_scores(weights: &VarBuilder, tokens: &[u32]) -> Result<Vec<f32>> {
    // A model that was saved with its head has this prefix.
    let weights = match weights.contains_tensor("transformer.wte.weight") {
        true => weights.pp("transformer"),
        false => weights.clone(),
    };
    let vocabulary = weights.get_unchecked("wte.weight")?;
    let positions = weights.get_unchecked("wpe.weight")?.narrow(0, 0, tokens.len())?;
    let embedded = vocabulary.index_select(&Tensor::new(tokens, weights.device())?, 0)?;

    let mut state = (embedded + positions)?;
    let blocks = (0..).map(|number| weights.pp("h").pp(number));
    for block in blocks.take_while(|block| block.contains_tensor("ln_1.weight")) {
        let attended = attention(&block.pp("attn"), &norm(&block.pp("ln_1"), &state)?)?;
        state = (state + attended)?;
        let wide = linear(&block.pp("mlp.c_fc"), &norm(&block.pp("ln_2"), &state)?)?;
        state = (state + linear(&block.pp("mlp.c_proj"), &wide.gelu()?)?)?;
    }
    let last = norm(&weights.pp("ln_f"), &state)?.narrow(0, tokens.len() - 1, 1)?;
    last.matmul(&vocabulary.t()?)?.flatten_all()?.to_vec1()
}

fn attention(weights: &VarBuilder, input: &Tensor) -> Result<Tensor> {
    let (len, width) = input.dims2()?;
    let fused = linear(&weights.pp("c_attn"), input)?;
    let by_head = |part: usize| {
        let columns = fused.narrow(1, part * width, width)?;
        columns.reshape((len, width / HEAD_WIDTH, HEAD_WIDTH))?.transpose(0, 1)?.contiguous()
    };
    let queries = by_head(0)?;
    let keys = by_head(1)?;
    let values = by_head(2)?;

    let hides_future = |at: usize| if at % len > at / len { f32::NEG_INFINITY } else { 0.0 };
    let mask = Tensor::from_iter((0..len * len).map(hides_future), input.device())?;
    let scores = (queries.matmul(&keys.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
    let masked = scores.broadcast_add(&mask.reshape((len, len))?)?;
    let mixed = candle_nn::ops::softmax_last_dim(&masked)?.matmul(&values)?;
    linear(&weights.pp("c_proj"), &mixed.transpose(0, 1)?.reshape((len, width))?)
}

fn linear(weights: &VarBuilder, input: &Tensor) -> Result<Tensor> {
    input.matmul(&weights.get_unchecked("weight")?)?.broadcast_add(&weights.get_unchecked("bias")?)
}

fn norm(weights: &VarBuilder, input: &Tensor) -> Result<Tensor> {
    candle_nn::layer_norm(input.dim(1)?, 1e-5, weights.clone())?.forward(input)
}
