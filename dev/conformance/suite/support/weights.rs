//! Tensors that can be packed, and that change as training changes them.

use std::collections::BTreeMap;

use hipfile::safetensors::{Checkpoint, Dtype, Model, Weights};
use hipfile::{Device, DeviceBuffer, internals};

use super::*;

pub(crate) const TILE: usize = 256 * KIB;

/// That of `w`. Its rows do not divide a tile, and its last tile is short.
pub(crate) const SHAPE: [usize; 2] = [700, 601];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Values {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

impl Values {
    /// Noise, but for each element's top byte, which has one of a few exponents.
    pub(crate) fn new(dtype: Dtype, shape: &[usize]) -> Self {
        let width = dtype.bits() / 8;
        let mut bytes = pattern(shape.len(), shape.iter().product::<usize>() * width);
        bytes.iter_mut().skip(width - 1).step_by(width).for_each(|top| *top = 0x3c | *top & 0x81);
        Self { dtype, shape: shape.into(), bytes }
    }
}

/// Tensors by name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct State(pub(crate) BTreeMap<String, Values>);

impl State {
    pub(crate) fn of<const N: usize>(tensors: [(&str, Values); N]) -> Self {
        Self(tensors.map(|(name, values)| (name.into(), values)).into())
    }

    /// It has each width, and tensors that are not coded, tiny, empty and of odd sizes.
    pub(crate) fn mixed() -> Self {
        Self::of([
            ("w", Values::new(Dtype::BF16, &SHAPE)),
            ("single", Values::new(Dtype::F32, &[TILE / 4 + 3])),
            ("eight", Values::new(Dtype::F8_E4M3, &[5001])),
            ("half", Values::new(Dtype::F16, &[3, 1999])),
            ("ids", Values::new(Dtype::I64, &[999])),
            ("step", Values::new(Dtype::F32, &[])),
            ("empty", Values::new(Dtype::BF16, &[0, 4])),
        ])
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.values().map(|values| values.bytes.len()).sum()
    }

    /// About one byte in 200 differs, except in `ids` and in the second tile of `w`.
    pub(crate) fn stepped(&self, seed: u64) -> Self {
        let (mut next, mut random) = (self.clone(), Random(seed));
        for (name, Values { bytes, .. }) in next.0.iter_mut().filter(|(name, _)| *name != "ids") {
            for _ in 0..bytes.len().div_ceil(200) {
                let index = random.below(bytes.len());
                if name != "w" || index / TILE != 1 {
                    bytes[index] = bytes[index].wrapping_add(1);
                }
            }
        }
        next
    }

    pub(crate) fn on(&self, gpu: &Device) -> Result<Live> {
        let buffers = self.0.values().map(|values| gpu.alloc_from(&values.bytes));
        Ok(Live {
            gpu: gpu.clone(),
            state: self.clone(),
            buffers: buffers.collect::<Result<_, _>>()?,
        })
    }

    pub(crate) fn loaded(model: &Model, gpu: &Device) -> Result<Self> {
        let mut state = BTreeMap::new();
        for (name, tensor) in model.load(gpu)? {
            let bytes = tensor.data().to_vec()?;
            state.insert(
                name,
                Values { dtype: tensor.dtype(), shape: tensor.shape().into(), bytes },
            );
        }
        Ok(Self(state))
    }

    #[track_caller]
    pub(crate) fn assert_is(&self, expected: &Self) {
        assert!(self.0.keys().eq(expected.0.keys()));
        for (found, expected) in self.0.values().zip(expected.0.values()) {
            assert_eq!((found.dtype, &found.shape), (expected.dtype, &expected.shape));
            assert_same(&found.bytes, &expected.bytes);
        }
    }
}

/// A state in device memory.
pub(crate) struct Live {
    gpu: Device,
    state: State,
    buffers: Vec<DeviceBuffer<u8>>,
}

impl Live {
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint<'_>> {
        let mut checkpoint = Checkpoint::new(&self.gpu);
        for ((name, values), buffer) in self.state.0.iter().zip(&self.buffers) {
            checkpoint.add(name, values.dtype, &values.shape, buffer)?;
        }
        Ok(checkpoint)
    }

    pub(crate) fn weights(&self) -> Result<Weights<'_>> {
        let mut weights = Weights::new(&self.gpu);
        for ((name, values), buffer) in self.state.0.iter().zip(&self.buffers) {
            weights.add(name, values.dtype, &values.shape, buffer)?;
        }
        Ok(weights)
    }

    pub(crate) fn now(&self) -> Result<State> {
        let mut state = self.state.clone();
        for (values, buffer) in state.0.values_mut().zip(&self.buffers) {
            values.bytes = buffer.to_vec()?;
        }
        Ok(state)
    }
}

/// Says whether the device has kernels for tiles.
pub(crate) fn load_kernels(gpu: &Device) -> bool {
    let engine = internals::engine(gpu);
    engine.checksums.load_kernel();
    engine.casts.load_kernel();
    engine.tiles.load_kernels()
}

/// Runs `case` while the CPUs code device memory, and then with the kernels, if there are any.
pub(crate) fn with_cpus_and_kernels(fx: &Fixture, case: impl Fn() -> Outcome) -> Outcome {
    case()?;
    if load_kernels(&fx.gpu) { case() } else { Ok(()) }
}

/// Makes a packed file's two checksums of itself right again, as a forger would.
pub(crate) fn reseal(file: &mut [u8]) {
    let field = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap());
    let entries = field(24).saturating_mul(if file[12] == 1 { 12 } else { 8 });
    let head = field(16).saturating_add(entries).min(file.len() as u64 - 60) as usize + 44;
    for end in [head.next_multiple_of(16), file.len()] {
        let checksum = internals::core::base::crc::of(&file[..end - 4]);
        file[end - 4..end].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// How many damaged files a case tries.
pub(crate) fn fuzz_cases() -> usize {
    std::env::var("HIPFILE_FUZZ_CASES").map_or(100, |count| count.parse().expect("it is a count"))
}
