//! Generates `hip-sys/src/bindings/`: declarations only, and only those that we use.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bindgen::callbacks::{EnumVariantCustomBehavior, EnumVariantValue, ParseCallbacks};
use xshell::Shell;

use crate::headers;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Folders to find headers in before the pinned wheels', such as /opt/rocm/include
    #[arg(long, value_name = "FOLDER")]
    include: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
struct Vendor {
    module: &'static str,
    header: &'static str,
    /// Patterns of the names to keep, separated by white space.
    names: &'static str,
    /// The exact names of the enum variants to keep, out of the hundreds that the header has.
    variants: &'static str,
}

impl ParseCallbacks for Vendor {
    fn enum_variant_behavior(
        &self,
        _: Option<&str>,
        variant: &str,
        _: EnumVariantValue,
    ) -> Option<EnumVariantCustomBehavior> {
        let is_kept = self.variants.split_whitespace().any(|name| name == variant);
        (!is_kept).then_some(EnumVariantCustomBehavior::Hide)
    }
}

const HSA: Vendor = Vendor {
    module: "hsa",
    header: "hsa/hsa_ext_amd.h",
    names: "hsa_amd_ais_file_(read|write)",
    variants: "",
};

const CUFILE: Vendor = Vendor {
    module: "cufile",
    header: "cufile.h",
    names: "cuFileDriverOpen cuFileHandleRegister cuFileHandleDeregister cuFileRead cuFileWrite",
    variants: "
        CU_FILE_HANDLE_TYPE_OPAQUE_FD CU_FILE_PLATFORM_NOT_SUPPORTED CU_FILE_DEVICE_NOT_SUPPORTED
        CU_FILE_IO_DISABLED CU_FILE_IO_NOT_SUPPORTED
        CU_FILE_CUDA_MEMORY_TYPE_INVALID CU_FILE_CUDA_POINTER_INVALID",
};

const HIP: Vendor = Vendor {
    module: "hip",
    header: "hip/hip_runtime_api.h",
    names: "
        hipInit hipRuntimeGetVersion hipGetErrorName hipGetDeviceCount hipGetDevice hipSetDevice
        hipDeviceGetName hipDeviceGetPCIBusId hipDeviceGetStreamPriorityRange hipDeviceSynchronize
        hipDeviceGetUuid hipThreadExchangeStreamCaptureMode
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
    variants: "
        hipMemoryTypeUnregistered hipMemoryTypeHost hipMemoryTypeDevice hipMemLocationTypeDevice
        hipMemcpyHostToDevice hipMemcpyDeviceToHost hipMemcpyDeviceToDevice hipMemcpyDefault
        hipStreamCaptureModeRelaxed hipStreamCaptureStatusNone HIP_POINTER_ATTRIBUTE_BUFFER_ID",
};

const CUDA: Vendor = Vendor {
    module: "cuda",
    header: "cuda.h",
    names: "
        cuInit cuGetErrorName cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetPCIBusId
        cuDeviceGetUuid_v2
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
    variants: "
        CU_STREAM_DEFAULT CU_STREAM_NON_BLOCKING CU_STREAM_WAIT_VALUE_GEQ
        CU_STREAM_CAPTURE_MODE_RELAXED CU_STREAM_CAPTURE_STATUS_NONE
        CU_EVENT_BLOCKING_SYNC CU_EVENT_DISABLE_TIMING CU_MEMORYTYPE_HOST
        CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR CU_POINTER_ATTRIBUTE_RANGE_SIZE
        CU_POINTER_ATTRIBUTE_IS_MANAGED CU_POINTER_ATTRIBUTE_BUFFER_ID",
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
        .parse_callbacks(Box::new(*vendor))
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
