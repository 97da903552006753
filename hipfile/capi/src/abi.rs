//! hipFile's names, values and layouts.
#![allow(missing_docs, missing_debug_implementations)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{sockaddr, ssize_t};

pub type hoff_t = i64;
pub type hipError_t = c_uint;
pub type hipStream_t = *mut c_void;

// C may pass any number for an enum, so arguments are integers that the header gives enum types.
pub type AnyOpError = c_uint;
pub type AnyHandleType = c_uint;
pub type AnyOpcode = c_uint;
pub type AnyBatchMode = c_uint;
pub type AnySizeTParameter = c_uint;
pub type AnyBoolParameter = c_uint;
pub type AnyStringParameter = c_uint;

/// A registered file.
pub type hipFileHandle_t = *mut c_void;
/// A batch.
pub type hipFileBatchHandle_t = *mut c_void;

// The version of hipFile whose ABI this is.
pub const HIPFILE_VERSION_MAJOR: c_uint = 0;
pub const HIPFILE_VERSION_MINOR: c_uint = 4;
pub const HIPFILE_VERSION_PATCH: c_uint = 0;

pub const HIPFILE_BASE_ERR: c_int = 5000;

pub const HIPFILE_STREAM_FIXED_BUF_OFFSET: c_uint = 1;
pub const HIPFILE_STREAM_FIXED_FILE_OFFSET: c_uint = 2;
pub const HIPFILE_STREAM_FIXED_FILE_SIZE: c_uint = 4;
pub const HIPFILE_STREAM_PAGE_ALIGNED_INPUTS: c_uint = 8;
pub const HIPFILE_STREAM_FLAGS_MASK: c_uint = 15;

pub const HIPFILE_RDMA_REGISTER: c_int = 1;
pub const HIPFILE_RDMA_RELAXED_ORDERING: c_int = 2;

/// What went wrong. `hipFileGetOpErrorString` describes each.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileOpError_t {
    hipFileSuccess = 0,
    hipFileDriverNotInitialized = 5001,
    hipFileDriverInvalidProps = 5002,
    hipFileDriverUnsupportedLimit = 5003,
    hipFileDriverVersionMismatch = 5004,
    hipFileDriverVersionReadError = 5005,
    hipFileDriverClosing = 5006,
    hipFilePlatformNotSupported = 5007,
    hipFileIONotSupported = 5008,
    hipFileDeviceNotSupported = 5009,
    hipFileDriverError = 5010,
    hipFileHipDriverError = 5011,
    hipFileHipPointerInvalid = 5012,
    hipFileHipMemoryTypeInvalid = 5013,
    hipFileHipPointerRangeError = 5014,
    hipFileHipContextMismatch = 5015,
    hipFileInvalidMappingSize = 5016,
    hipFileInvalidMappingRange = 5017,
    hipFileInvalidFileType = 5018,
    hipFileInvalidFileOpenFlag = 5019,
    hipFileDIONotSet = 5020,
    hipFileInvalidValue = 5022,
    hipFileMemoryAlreadyRegistered = 5023,
    hipFileMemoryNotRegistered = 5024,
    hipFilePermissionDenied = 5025,
    hipFileDriverAlreadyOpen = 5026,
    hipFileHandleNotRegistered = 5027,
    hipFileHandleAlreadyRegistered = 5028,
    hipFileDeviceNotFound = 5029,
    hipFileInternalError = 5030,
    hipFileGetNewFDFailed = 5031,
    hipFileDriverSetupError = 5033,
    hipFileIODisabled = 5034,
    hipFileBatchSubmitFailed = 5035,
    hipFileGPUMemoryPinningFailed = 5036,
    hipFileBatchFull = 5037,
    hipFileAsyncNotSupported = 5038,
    hipFileIOMaxError = 5039,
}

/// Only descriptors are supported.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileFileHandleType_t {
    hipFileHandleTypeOpaqueFD = 1,
    hipFileHandleTypeOpaqueWin32 = 2,
    hipFileHandleTypeUserspaceFS = 3,
}

/// What a batch entry does.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileOpcode_t {
    hipFileBatchRead = 0,
    hipFileBatchWrite = 1,
}

/// The one kind of batch entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileBatchMode_t {
    hipFileBatch = 1,
}

/// An event is Complete, Failed or Canceled.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileStatus_t {
    hipFileWaiting = 1,
    hipFilePending = 2,
    hipFileInvalid = 4,
    hipFileCanceled = 8,
    hipFileComplete = 16,
    hipFileTimeout = 32,
    hipFileFailed = 64,
}

/// Bit numbers in `driver_status_flags`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileDriverStatusFlags_t {
    hipFileLustreSupported = 0,
    hipFileWekaFSSupported = 1,
    hipFileNFSSupported = 2,
    hipFileGPFSSupported = 3,
    hipFileNVMeSupported = 4,
    hipFileNVMeoFSupported = 5,
    hipFileSCSISupported = 6,
    hipFileScaleFluxCSDSupported = 7,
    hipFileNVMeshSupported = 8,
    hipFileBeeGFSSupported = 9,
    hipFileNVMeP2PSupported = 11,
    hipFileScatefsSupported = 12,
}

/// Bit numbers in `driver_control_flags`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileDriverControlFlags_t {
    hipFileUsePollMode = 0,
    hipFileAllowCompatMode = 1,
}

/// Bit numbers in `feature_flags`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileFeatureFlags_t {
    hipFileDynRoutingSupported = 0,
    hipFileBatchIOSupported = 1,
    hipFileStreamsSupported = 2,
    hipFileParallelIOSupported = 3,
}

/// Numeric settings.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileSizeTConfigParameter_t {
    hipFileParamProfileStats = 0,
    hipFileParamExecutionMaxIOQueueDepth = 1,
    hipFileParamExecutionMaxIOThreads = 2,
    hipFileParamExecutionMinIOThresholdSizeKB = 3,
    hipFileParamExecutionMaxRequestParallelism = 4,
    hipFileParamPropertiesMaxDirectIOSizeKB = 5,
    hipFileParamPropertiesMaxDeviceCacheSizeKB = 6,
    hipFileParamPropertiesPerBufferCacheSizeKB = 7,
    hipFileParamPropertiesMaxDevicePinnedMemSizeKB = 8,
    hipFileParamPropertiesIOBatchsize = 9,
    hipFileParamPollthresholdSizeKB = 10,
    hipFileParamPropertiesBatchIOTimeoutMs = 11,
}

/// Settings that are on or off.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileBoolConfigParameter_t {
    hipFileParamPropertiesUsePollMode = 0,
    hipFileParamPropertiesAllowCompatMode = 1,
    hipFileParamForceCompatMode = 2,
    hipFileParamFsMiscApiCheckAggressive = 3,
    hipFileParamExecutionParallelIO = 4,
    hipFileParamProfileNvtx = 5,
    hipFileParamPropertiesAllowSystemMemory = 6,
    hipFileParamUsePcip2pdma = 7,
    hipFileParamPreferIOUring = 8,
    hipFileParamForceOdirectMode = 9,
    hipFileParamSkipTopologyDetection = 10,
    hipFileParamStreamMemopsBypass = 11,
}

/// Settings that are text.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum hipFileStringConfigParameter_t {
    hipFileParamLoggingLevel = 0,
    hipFileParamEnvLogfilePath = 1,
    hipFileParamLogDir = 2,
}

/// A result. `hip_drv_err` is the GPU runtime's code if `err` is `hipFileHipDriverError`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileError_t {
    pub err: hipFileOpError_t,
    pub hip_drv_err: hipError_t,
}

/// For user-space file systems, which are not supported.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileRDMAInfo_t {
    pub version: c_int,
    pub desc_len: c_int,
    pub desc_str: *const c_char,
}

/// For user-space file systems, which are not supported.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileFSOps_t {
    pub fs_type: Option<unsafe extern "C" fn(*mut c_void) -> *const c_char>,
    pub getRDMADeviceList: Option<unsafe extern "C" fn(*mut c_void, *mut *mut sockaddr) -> c_int>,
    pub getRDMADevicePriority: Option<
        unsafe extern "C" fn(*mut c_void, *mut c_char, usize, hoff_t, *mut sockaddr) -> c_int,
    >,
    pub read: Option<
        unsafe extern "C" fn(
            *mut c_void,
            *mut c_char,
            usize,
            hoff_t,
            *mut hipFileRDMAInfo_t,
        ) -> ssize_t,
    >,
    pub write: Option<
        unsafe extern "C" fn(
            *mut c_void,
            *const c_char,
            usize,
            hoff_t,
            *mut hipFileRDMAInfo_t,
        ) -> ssize_t,
    >,
}

/// A file's descriptor.
#[repr(C)]
#[derive(Clone, Copy)]
pub union hipFileDescrHandle {
    pub fd: c_int,
    pub hFile: *mut c_void,
}

/// A file to register.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileDescr_t {
    pub r#type: AnyHandleType,
    pub handle: hipFileDescrHandle,
    pub fs_ops: *const hipFileFSOps_t,
}

/// A batch entry's range.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileIOBatchParams {
    pub devPtr_base: *mut c_void,
    pub file_offset: i64,
    pub devPtr_offset: i64,
    pub size: usize,
}

/// The parameters of each mode.
#[repr(C)]
#[derive(Clone, Copy)]
pub union hipFileIOModeParams {
    pub batch: hipFileIOBatchParams,
}

/// A batch entry. Its `cookie` comes back in its event.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileIOParams_t {
    pub mode: AnyBatchMode,
    pub u: hipFileIOModeParams,
    pub fh: hipFileHandle_t,
    pub opcode: AnyOpcode,
    pub cookie: *mut c_void,
}

/// A finished entry. Read `ret` as signed: the bytes moved, or a negated errno or hipFile code.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileIOEvents_t {
    pub cookie: *mut c_void,
    pub status: hipFileStatus_t,
    pub ret: usize,
}

/// Sizes are in KiB.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileDriverFsProps {
    pub major_version: c_uint,
    pub minor_version: c_uint,
    pub poll_thresh_size: u64,
    pub max_direct_io_size: u64,
    pub driver_status_flags: c_uint,
    pub driver_control_flags: c_uint,
}

/// The settings in force. Sizes are in KiB.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hipFileDriverProps_t {
    pub nvfs: hipFileDriverFsProps,
    pub feature_flags: c_uint,
    pub max_device_cache_size: u64,
    pub per_buffer_cache_size: u64,
    pub max_device_pinned_mem_size: u64,
    pub max_batch_io_count: c_uint,
    pub max_batch_io_timeout_msecs: c_uint,
}
