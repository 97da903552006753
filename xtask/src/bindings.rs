//! Generates `hip-sys/src/bindings/`: declarations only, and only those that we call.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// The one package that carries both vendors' headers: HIP 7.1 and CUDA 13.
const HEADER_WHEEL: &str = "triton==3.9.0";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder that holds hip/hip_runtime_api.h [default: from the triton wheel]
    #[arg(long)]
    hip_include: Option<PathBuf>,
    /// The folder that holds cuda.h [default: from the triton wheel]
    #[arg(long)]
    cuda_include: Option<PathBuf>,
}

struct Vendor {
    module: &'static str,
    header: &'static str,
    wheel_folder: &'static str,
    /// Patterns of the names to keep, separated by white space.
    names: &'static str,
}

const HIP: Vendor = Vendor {
    module: "hip",
    header: "hip/hip_runtime_api.h",
    wheel_folder: "amd",
    names: "
        hipInit hipRuntimeGetVersion hipGetErrorName hipGetDeviceCount hipGetDevice hipSetDevice
        hipDeviceGetName hipDeviceGetStreamPriorityRange hipDeviceSynchronize
        hipThreadExchangeStreamCaptureMode
        hipMalloc hipFree hipHostRegister hipHostUnregister hipHostGetDevicePointer
        hipMemcpyAsync hipMemsetAsync
        hipStreamCreateWithPriority hipStreamDestroy hipStreamSynchronize hipStreamQuery
        hipStreamIsCapturing hipStreamWaitEvent hipStreamWaitValue64 hipStreamWriteValue64
        hipLaunchHostFunc
        hipEventCreateWithFlags hipEventDestroy hipEventRecord hipEventQuery hipEventSynchronize
        hipHostRegisterPortable hipHostRegisterMapped hipStreamNonBlocking hipStreamWaitValueGte
        hipEventDisableTiming hipEventBlockingSync
        hipEventReleaseToDevice hipEventReleaseToSystem
        hipGetLastError hipGetProcAddress hipMemGetInfo hipPointerGetAttributes
        hipMemGetAddressRange hipMemsetD32Async hipStreamGetDevice
        hipEventElapsedTime
        hipModuleLoadData hipModuleUnload hipModuleGetFunction hipModuleLaunchKernel",
};

const CUDA: Vendor = Vendor {
    module: "cuda",
    header: "cuda.h",
    wheel_folder: "nvidia",
    names: "
        cuInit cuGetErrorName cuDeviceGetCount cuDeviceGet cuDeviceGetName
        cuDevicePrimaryCtxRetain cuCtxGetCurrent cuCtxSetCurrent cuCtxGetStreamPriorityRange
        cuCtxSynchronize cuThreadExchangeStreamCaptureMode
        cuMemAlloc_v2 cuMemFree_v2 cuMemHostRegister_v2 cuMemHostUnregister
        cuMemHostGetDevicePointer_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemsetD8Async
        cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamSynchronize cuStreamQuery
        cuStreamIsCapturing cuStreamWaitEvent cuStreamWaitValue64_v2 cuStreamWriteValue64_v2
        cuLaunchHostFunc
        cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
        cuMemGetInfo_v2 cuPointerGetAttributes cuMemcpyDtoDAsync_v2 cuMemsetD32Async cuStreamGetCtx
        cuEventElapsedTime
        cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel CUmemorytype_enum
        CU_MEMHOSTREGISTER_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP
        CUstream_flags_enum CUevent_flags_enum CUstreamWaitValue_flags_enum",
};

pub(crate) fn run(shell: &Shell, args: Args) -> Result<()> {
    for (vendor, include) in [(HIP, args.hip_include), (CUDA, args.cuda_include)] {
        let include = match include {
            Some(folder) => folder,
            None => wheel_headers(shell)?.join(vendor.wheel_folder).join("include"),
        };
        let path = format!("hip-sys/src/bindings/{}.rs", vendor.module);
        shell.write_file(&path, generate(&vendor, &include)?)?;
        eprintln!("wrote {path}");
    }
    Ok(())
}

fn wheel_headers(shell: &Shell) -> Result<PathBuf> {
    let folder = shell.current_dir().join("target/headers").join(HEADER_WHEEL);
    if !folder.exists() {
        cmd!(shell, "python3 -m pip install --quiet --no-deps --no-compile")
            .args(["--only-binary=:all:", HEADER_WHEEL, "--target"])
            .arg(&folder)
            .run()?;
    }
    Ok(folder.join("triton/backends"))
}

fn generate(vendor: &Vendor, include: &Path) -> Result<String> {
    let header = include.join(vendor.header);
    let names = vendor.names.split_whitespace();
    let declarations = names
        .fold(bindgen::builder(), |builder, name| builder.allowlist_item(name))
        .header(header.to_string_lossy())
        .clang_arg(format!("-I{}", include.display()))
        .clang_arg("-D__HIP_PLATFORM_AMD__")
        // Declares the first version of each function too, which older drivers have.
        .clang_arg("-D__CUDA_API_VERSION_INTERNAL")
        .use_core()
        .generate_comments(false)
        .disable_header_comment()
        .merge_extern_blocks(true)
        // A driver may return a value that its header does not list.
        .default_enum_style(bindgen::EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .generate()
        .with_context(|| format!("cannot read {}", header.display()))?
        .to_string()
        // Nothing is linked: the macro turns the block into a table that is filled at run time.
        .replace("unsafe extern \"C\" {", "function_table! {");
    Ok(format!("// Made by `cargo xtask bindgen`. Do not edit.\n\n{declarations}"))
}
