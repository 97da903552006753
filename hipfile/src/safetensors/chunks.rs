//! Whether the chunks of a distributed checkpoint make up one tensor. A writer asks too, so what it
//! publishes can be loaded.

use std::collections::BTreeSet;

/// One rank's box of a tensor.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The name of its file.
    pub file: String,
    /// Its first index on each axis.
    pub offsets: Vec<usize>,
    /// Its size along each axis.
    pub shape: Vec<usize>,
}

impl Chunk {
    fn end(&self, axis: usize) -> usize {
        self.offsets[axis].saturating_add(self.shape[axis])
    }
}

fn elements(shape: &[usize]) -> u128 {
    shape.iter().fold(1, |count: u128, side| count.saturating_mul(*side as u128))
}

/// The tensor's shape, or why the chunks do not fill all of it but `gap` elements. If no shape was
/// recorded, it is the smallest that holds them. There is at least one.
pub fn assemble(
    chunks: &[Chunk],
    recorded: Option<&[usize]>,
    gap: u128,
) -> Result<Vec<usize>, String> {
    let axes = recorded.unwrap_or(&chunks[0].shape).len();
    if chunks.iter().any(|chunk| chunk.offsets.len() != axes || chunk.shape.len() != axes) {
        return Err("its chunks differ in their number of axes".into());
    }
    let last_end = |axis| chunks.iter().map(|chunk| chunk.end(axis)).max().unwrap_or(0);
    let shape = recorded.map_or_else(|| (0..axes).map(last_end).collect(), <[_]>::to_vec);
    let chunks: Vec<_> = chunks.iter().filter(|chunk| !chunk.shape.contains(&0)).collect();
    check_filled(&shape, &chunks, gap)?;
    check_disjoint(&shape, chunks).map(|()| shape)
}

/// PyTorch would leave what no chunk covers as it is, and say nothing.
fn check_filled(shape: &[usize], chunks: &[&Chunk], gap: u128) -> Result<(), String> {
    let is_outside = |chunk: &&&Chunk| (0..shape.len()).any(|axis| chunk.end(axis) > shape[axis]);
    if let Some(chunk) = chunks.iter().find(is_outside) {
        return Err(format!("its chunk in {} is outside {shape:?}", chunk.file));
    }
    let count = chunks.iter().map(|chunk| elements(&chunk.shape)).fold(0, u128::saturating_add);
    let expected = elements(shape).saturating_sub(gap);
    if count != expected {
        return Err(format!(
            "its chunks have {count} elements, and should have {expected}; \
             a file is missing, or is from another checkpoint"
        ));
    }
    Ok(())
}

/// Sweeps along the axis with the most cuts, so that few pairs are compared.
fn check_disjoint(shape: &[usize], mut chunks: Vec<&Chunk>) -> Result<(), String> {
    let cuts =
        |axis: &usize| chunks.iter().map(|it| it.offsets[*axis]).collect::<BTreeSet<_>>().len();
    let Some(swept) = (0..shape.len()).max_by_key(cuts) else { return Ok(()) };
    chunks.sort_by_key(|chunk| chunk.offsets[swept]);
    let mut active: Vec<&Chunk> = Vec::new();
    for chunk in chunks {
        active.retain(|other| other.end(swept) > chunk.offsets[swept]);
        let meets = |other: &Chunk, axis: usize| {
            chunk.offsets[axis] < other.end(axis) && other.offsets[axis] < chunk.end(axis)
        };
        if let Some(other) = active.iter().find(|it| (0..shape.len()).all(|axis| meets(it, axis))) {
            return Err(format!("its chunks in {} and {} overlap", other.file, chunk.file));
        }
        active.push(chunk);
    }
    Ok(())
}
