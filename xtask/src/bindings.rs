//! Generates `hip-sys/src/bindings/`: declarations only, and only those that we call.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::Shell;

use crate::headers;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Folders to find headers in before the pinned wheels', such as /opt/rocm/include
    #[arg(long, value_name = "FOLDER")]
    include: Vec<PathBuf>,
}

struct Vendor {
    module: &'static str,
    header: &'static str,
    /// Patterns of the names to keep, separated by white space.
    names: &'static str,
}

const HSA: Vendor =
    Vendor { module: "hsa", header: "hsa/hsa_ext_amd.h", names: "hsa_amd_ais_file_(read|write)" };

const CUFILE: Vendor = Vendor {
    module: "cufile",
    header: "cufile.h",
    names: "cuFileDriverOpen cuFileHandleRegister cuFileHandleDeregister cuFileRead cuFileWrite",
};

const HIP: Vendor = Vendor {
    module: "hip",
    header: "hip/hip_runtime_api.h",
    names: "
        hipInit hipRuntimeGetVersion hipGetErrorName hipGetDeviceCount hipGetDevice hipSetDevice
        hipDeviceGetName hipDeviceGetPCIBusId hipDeviceGetStreamPriorityRange hipDeviceSynchronize
        hipThreadExchangeStreamCaptureMode
        hipMalloc hipFree hipHostRegister hipHostUnregister hipHostGetDevicePointer
        hipMemcpyAsync hipMemsetAsync
        hipStreamCreateWithPriority hipStreamDestroy hipStreamSynchronize hipStreamQuery
        hipStreamIsCapturing hipStreamWaitEvent hipStreamWaitValue64 hipStreamWriteValue64
        hipLaunchHostFunc
        hipEventCreateWithFlags hipEventDestroy hipEventRecord hipEventQuery hipEventSynchronize
        hipHostRegisterPortable hipHostRegisterMapped hipHostRegisterReadOnly
        hipStreamNonBlocking hipStreamWaitValueGte
        hipEventDisableTiming hipEventBlockingSync
        hipEventReleaseToDevice hipEventReleaseToSystem
        hipGetLastError hipGetProcAddress hipMemGetInfo hipPointerGetAttributes
        hipPointerGetAttribute hipMemGetAccess
        hipMemGetAddressRange hipMemsetD32Async hipStreamGetDevice
        hipEventElapsedTime
        hipModuleLoadData hipModuleUnload hipModuleGetFunction hipModuleLaunchKernel",
};

const CUDA: Vendor = Vendor {
    module: "cuda",
    header: "cuda.h",
    names: "
        cuInit cuGetErrorName cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetPCIBusId
        cuDeviceGetAttribute cuDevicePrimaryCtxGetState
        cuDevicePrimaryCtxRetain cuCtxGetCurrent cuCtxSetCurrent cuCtxGetStreamPriorityRange
        cuCtxSynchronize cuThreadExchangeStreamCaptureMode
        cuMemAlloc_v2 cuMemFree_v2 cuMemFreeAsync cuMemHostRegister_v2 cuMemHostUnregister
        cuMemHostGetDevicePointer_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemsetD8Async
        cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamSynchronize cuStreamQuery
        cuStreamIsCapturing cuStreamWaitEvent cuStreamWaitValue64_v2 cuStreamWriteValue64_v2
        cuLaunchHostFunc
        cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
        cuMemGetInfo_v2 cuPointerGetAttributes cuMemcpyDtoDAsync_v2 cuMemsetD32Async cuStreamGetCtx cuCtxGetDevice
        cuEventElapsedTime
        cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel CUmemorytype_enum
        CU_MEMHOSTREGISTER_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP CU_MEMHOSTREGISTER_READ_ONLY
        CUstream_flags_enum CUevent_flags_enum CUstreamWaitValue_flags_enum",
};

pub(crate) fn run(shell: &Shell, Args { mut include }: Args) -> Result<()> {
    for vendor in ["amd", "nvidia"] {
        include.push(headers::include(shell, headers::CURRENT, vendor)?);
    }
    include.push(headers::unpack(shell, headers::CUFILE)?.join("nvidia/cu13/include"));
    for vendor in [HIP, HSA, CUDA, CUFILE] {
        let path = format!("hip-sys/src/bindings/{}.rs", vendor.module);
        shell.write_file(&path, generate(&vendor, &include)?)?;
        eprintln!("wrote {path}");
    }
    Ok(())
}

fn generate(vendor: &Vendor, include: &[PathBuf]) -> Result<String> {
    let mut candidates = include.iter().map(|folder| folder.join(vendor.header));
    let header = candidates
        .find(|path| path.exists())
        .with_context(|| format!("found no {}", vendor.header))?;
    let names = vendor.names.split_whitespace();
    let declarations = names
        .fold(bindgen::builder(), |builder, name| builder.allowlist_item(name))
        .header(header.to_string_lossy())
        .clang_args(include.iter().map(|folder| format!("-I{}", folder.display())))
        // cuFile's header brings these in, and we never look inside them.
        .opaque_type(if vendor.module == "cufile" { "CUfileFSOps.*|CUresult" } else { "^$" })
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
