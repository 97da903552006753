//! The bridge: a model's tensors as a `VarBuilder`.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, DType, Device, Storage, Tensor};
use candle_nn::VarBuilder;
use hipfile::Runtime;
use hipfile::cudarc::SharedStream;
use hipfile::safetensors::{Dtype, Model, TensorInfo};

type Tensors = HashMap<String, Tensor>;

/// Loads all of `model`. The builder converts each tensor to `dtype` when it is asked for it.
pub fn var_builder(model: &Model, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    let tensors = match device {
        Device::Cuda(gpu) => load_on_gpu(model, gpu)?,
        _ => load_through_host(model, device)?,
    };
    Ok(VarBuilder::from_tensors(tensors, dtype, device))
}

/// Candle allocates each tensor, and one plan fills them all.
fn load_on_gpu(model: &Model, gpu: &CudaDevice) -> Result<Tensors> {
    let allocated = model.tensors().iter().map(|info| allocate(info, gpu));
    let mut slices = allocated.collect::<Result<Vec<_>>>()?;

    let stream = SharedStream::new(&gpu.cuda_stream())?;
    let mut plan = stream.load_plan(model);
    for (info, slice) in model.tensors().iter().zip(&mut slices) {
        match slice {
            CudaStorageSlice::F32(slice) => plan.read(info, slice.as_view_mut())?,
            CudaStorageSlice::F16(slice) => plan.read(info, slice.as_view_mut())?,
            CudaStorageSlice::BF16(slice) => plan.read(info, slice.as_view_mut())?,
            _ => unreachable!("`allocate` makes no other kind"),
        }
    }
    // Candle's kernels would wait for the plan anyway. This wait is for its errors.
    plan.run_async()?.wait()?;

    let tensors = model.tensors().iter().zip(slices).map(|(info, slice)| {
        let storage = Storage::Cuda(CudaStorage { slice, device: gpu.clone() });
        let tensor = Tensor::from_storage(storage, info.shape(), BackpropOp::none(), false);
        (info.name().to_owned(), tensor)
    });
    Ok(tensors.collect())
}

fn allocate(info: &TensorInfo, gpu: &CudaDevice) -> Result<CudaStorageSlice> {
    let len = info.shape().iter().product();
    Ok(match candle_dtype(info)? {
        DType::F16 => CudaStorageSlice::F16(gpu.alloc_zeros(len)?),
        DType::BF16 => CudaStorageSlice::BF16(gpu.alloc_zeros(len)?),
        _ => CudaStorageSlice::F32(gpu.alloc_zeros(len)?),
    })
}

/// Without a GPU, the model is loaded on the host device and copied into candle's tensors.
fn load_through_host(model: &Model, device: &Device) -> Result<Tensors> {
    let host = hipfile::Device::builder().runtime(Runtime::Host).open()?;
    let loaded = model.load(&host)?;
    let tensors = model.tensors().iter().map(|info| {
        let bytes = loaded[info.name()].data().to_vec()?;
        let tensor = Tensor::from_raw_buffer(&bytes, candle_dtype(info)?, info.shape(), device)?;
        Ok((info.name().to_owned(), tensor))
    });
    tensors.collect()
}

fn candle_dtype(info: &TensorInfo) -> Result<DType> {
    Ok(match info.dtype() {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        other => bail!("{:?} is {other}, and this example takes F32, F16 and BF16", info.name()),
    })
}
