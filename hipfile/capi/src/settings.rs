//! The driver's parameters. Those that name a setting of a device steer it. The rest describe
//! machinery that we do not have, and are only kept and read back.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};

use hipfile::{Device, DirectMode};

use crate::abi::hipFileBoolConfigParameter_t::{self as Flag, *};
use crate::abi::hipFileOpError_t::*;
use crate::abi::hipFileSizeTConfigParameter_t::{self as Number, *};
use crate::abi::*;
use crate::devices::Options;
use crate::failure::{Failure, INVALID, Result, require, status};
use crate::registry;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    numbers: [usize; 12],
    flags: [bool; 12],
    texts: [CString; 3],
}

impl Settings {
    pub(crate) fn new() -> Result<Self> {
        let from_env =
            Device::builder().settings().map_err(|_| Failure::Code(hipFileDriverSetupError))?;
        let mut numbers = [0; 12];
        for (name, value) in [
            (hipFileParamProfileStats, from_env.stats.into()),
            (hipFileParamExecutionMaxIOQueueDepth, 128),
            (hipFileParamExecutionMinIOThresholdSizeKB, 256),
            (hipFileParamPropertiesMaxDirectIOSizeKB, from_env.largest_direct_call >> 10),
            (hipFileParamPropertiesMaxDeviceCacheSizeKB, from_env.pinned_limit >> 10),
            (hipFileParamPropertiesPerBufferCacheSizeKB, 2048),
            (hipFileParamPropertiesMaxDevicePinnedMemSizeKB, usize::MAX),
            (hipFileParamPropertiesIOBatchsize, 128),
            (hipFileParamPollthresholdSizeKB, 4),
        ] {
            numbers[name as usize] = value;
        }
        let mut flags = [false; 12];
        for (name, value) in [
            (hipFileParamPropertiesAllowCompatMode, from_env.direct != DirectMode::Strict),
            (hipFileParamForceCompatMode, from_env.direct == DirectMode::Off),
            (hipFileParamExecutionParallelIO, true),
            (hipFileParamPropertiesAllowSystemMemory, true),
        ] {
            flags[name as usize] = value;
        }
        Ok(Self { numbers, flags, texts: [c"ERROR", c"", c""].map(Into::into) })
    }

    pub(crate) fn number(&self, name: Number) -> usize {
        self.numbers[name as usize]
    }

    pub(crate) fn flag(&self, name: Flag) -> bool {
        self.flags[name as usize]
    }

    pub(crate) fn keeps_stats(&self) -> bool {
        self.number(hipFileParamProfileStats) > 0
    }

    /// What any device is to be opened with.
    pub(crate) fn device_options(&self) -> Result<Options> {
        let direct = match (
            self.flag(hipFileParamForceCompatMode),
            self.flag(hipFileParamPropertiesAllowCompatMode),
        ) {
            (true, false) => return Err(Failure::Code(hipFileInternalError)),
            (true, true) => DirectMode::Off,
            (false, false) => DirectMode::Strict,
            (false, true) => DirectMode::Auto,
        };
        let threads =
            Some(self.number(hipFileParamExecutionMaxIOThreads)).filter(|threads| *threads > 0);
        Ok(Options {
            direct,
            workers: if self.flag(hipFileParamExecutionParallelIO) { threads } else { Some(1) },
            pinned_limit: self.number(hipFileParamPropertiesMaxDeviceCacheSizeKB) << 10,
            largest_direct_call: self.number(hipFileParamPropertiesMaxDirectIOSizeKB) << 10,
            stats: self.keeps_stats(),
            host_callbacks: self.flag(hipFileParamStreamMemopsBypass),
        })
    }

    fn set_number(&mut self, name: AnySizeTParameter, value: usize) -> Result<()> {
        const TIB_IN_KIB: usize = 1 << 30;
        const LEAST_PINNED_KIB: usize = hipfile::Settings::MIN_PINNED_LIMIT >> 10;
        let allowed = [
            (hipFileParamExecutionMaxIOThreads, 0..=hipfile::Settings::MAX_WORKERS),
            (hipFileParamPropertiesMaxDirectIOSizeKB, 4..=TIB_IN_KIB),
            (hipFileParamPropertiesMaxDeviceCacheSizeKB, LEAST_PINNED_KIB..=TIB_IN_KIB),
            (hipFileParamPropertiesIOBatchsize, 1..=hipfile::Settings::MAX_BACKGROUND_REQUESTS),
        ];
        require(
            allowed.iter().all(|(known, range)| *known as c_uint != name || range.contains(&value)),
            hipFileDriverUnsupportedLimit,
        )?;
        *self.numbers.get_mut(name as usize).ok_or(INVALID)? = value;
        Ok(())
    }
}

/// Changes a parameter, which is only allowed while the driver is closed.
fn set(change: impl FnOnce(&mut Settings) -> Result<()>) -> hipFileError_t {
    status(|| {
        let mut state = registry::write()?;
        require(state.use_count == 0, hipFileDriverAlreadyOpen)?;
        change(&mut state.settings)
    })
}

/// Changes a limit for the calls that follow.
fn set_limit(name: Number, kib: usize) -> hipFileError_t {
    status(|| registry::write()?.settings.set_number(name as c_uint, kib))
}

/// # Safety
/// `to` is null or writable.
unsafe fn get<T>(to: *mut T, read: impl FnOnce(&Settings) -> Option<T>) -> hipFileError_t {
    status(|| {
        let value = read(&registry::read()?.settings).filter(|_| !to.is_null()).ok_or(INVALID)?;
        // SAFETY: `to` is not null, and so is writable.
        unsafe { to.write(value) };
        Ok(())
    })
}

/// Gives the version of hipFile whose ABI this is. Each pointer may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetVersion(
    major: *mut c_uint,
    minor: *mut c_uint,
    patch: *mut c_uint,
) -> hipFileError_t {
    for (to, value) in [
        (major, HIPFILE_VERSION_MAJOR),
        (minor, HIPFILE_VERSION_MINOR),
        (patch, HIPFILE_VERSION_PATCH),
    ] {
        if !to.is_null() {
            // SAFETY: the caller passes a writable number.
            unsafe { to.write(value) };
        }
    }
    status(|| Ok(()))
}

/// Gives the settings in force.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileDriverGetProperties(
    props: *mut hipFileDriverProps_t,
) -> hipFileError_t {
    use hipFileDriverControlFlags_t::*;
    use hipFileFeatureFlags_t::*;
    let describe = |settings: &Settings| {
        let kib = |name| settings.number(name) as u64;
        let bit = |name, number| c_uint::from(settings.flag(name)) << number;
        let nvfs = hipFileDriverFsProps {
            major_version: HIPFILE_VERSION_MAJOR,
            minor_version: HIPFILE_VERSION_MINOR,
            poll_thresh_size: kib(hipFileParamPollthresholdSizeKB),
            max_direct_io_size: kib(hipFileParamPropertiesMaxDirectIOSizeKB),
            // Which storage goes direct is decided file by file.
            driver_status_flags: 0,
            driver_control_flags: bit(hipFileParamPropertiesUsePollMode, hipFileUsePollMode as u32)
                | bit(hipFileParamPropertiesAllowCompatMode, hipFileAllowCompatMode as u32),
        };
        Some(hipFileDriverProps_t {
            nvfs,
            feature_flags: 1 << hipFileBatchIOSupported as u32
                | 1 << hipFileStreamsSupported as u32
                | bit(hipFileParamExecutionParallelIO, hipFileParallelIOSupported as u32),
            max_device_cache_size: kib(hipFileParamPropertiesMaxDeviceCacheSizeKB),
            per_buffer_cache_size: kib(hipFileParamPropertiesPerBufferCacheSizeKB),
            max_device_pinned_mem_size: kib(hipFileParamPropertiesMaxDevicePinnedMemSizeKB),
            max_batch_io_count: kib(hipFileParamPropertiesIOBatchsize) as c_uint,
            max_batch_io_timeout_msecs: kib(hipFileParamPropertiesBatchIOTimeoutMs) as c_uint,
        })
    };
    // SAFETY: the caller passes a writable struct.
    unsafe { get(props, describe) }
}

/// Makes a blocking transfer of up to this size spin instead of sleeping, or stop doing so.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileDriverSetPollMode(poll: bool, threshold_kib: usize) -> hipFileError_t {
    status(|| {
        let settings = &mut registry::write()?.settings;
        settings.flags[hipFileParamPropertiesUsePollMode as usize] = poll;
        settings.set_number(hipFileParamPollthresholdSizeKB as c_uint, threshold_kib)
    })
}

/// Sets the most that one direct call moves. A larger transfer is split.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileDriverSetMaxDirectIOSize(kib: usize) -> hipFileError_t {
    set_limit(hipFileParamPropertiesMaxDirectIOSizeKB, kib)
}

/// Sets the most pinned staging memory for each device: 8192 KiB or more.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileDriverSetMaxCacheSize(kib: usize) -> hipFileError_t {
    set_limit(hipFileParamPropertiesMaxDeviceCacheSizeKB, kib)
}

/// Sets the most memory that can be registered with `hipFileBufRegister`.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileDriverSetMaxPinnedMemSize(kib: usize) -> hipFileError_t {
    set_limit(hipFileParamPropertiesMaxDevicePinnedMemSizeKB, kib)
}

/// Reads a parameter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetParameterSizeT(
    param: AnySizeTParameter,
    value: *mut usize,
) -> hipFileError_t {
    // SAFETY: the caller passes a writable number.
    unsafe { get(value, |settings| settings.numbers.get(param as usize).copied()) }
}

/// Reads a parameter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetParameterBool(
    param: AnyBoolParameter,
    value: *mut bool,
) -> hipFileError_t {
    // SAFETY: the caller passes a writable flag.
    unsafe { get(value, |settings| settings.flags.get(param as usize).copied()) }
}

/// Reads a parameter into `len` bytes, which must hold it and its terminator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileGetParameterString(
    param: AnyStringParameter,
    out: *mut c_char,
    len: c_int,
) -> hipFileError_t {
    status(|| {
        let text = registry::read()?.settings.texts.get(param as usize).cloned().ok_or(INVALID)?;
        let size = text.count_bytes() + 1;
        require(
            !out.is_null() && usize::try_from(len).is_ok_and(|len| size <= len),
            hipFileInvalidValue,
        )?;
        // SAFETY: the caller passes `len` writable bytes.
        unsafe { out.copy_from_nonoverlapping(text.as_ptr(), size) };
        Ok(())
    })
}

/// Sets a parameter, while the driver is closed.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileSetParameterSizeT(
    param: AnySizeTParameter,
    value: usize,
) -> hipFileError_t {
    set(|settings| settings.set_number(param, value))
}

/// Sets a parameter, while the driver is closed.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileSetParameterBool(param: AnyBoolParameter, value: bool) -> hipFileError_t {
    set(|settings| settings.flags.get_mut(param as usize).map(|flag| *flag = value).ok_or(INVALID))
}

/// Sets a parameter, while the driver is closed. The library writes no log, whatever these say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileSetParameterString(
    param: AnyStringParameter,
    value: *const c_char,
) -> hipFileError_t {
    set(|settings| {
        let text =
            settings.texts.get_mut(param as usize).filter(|_| !value.is_null()).ok_or(INVALID)?;
        // SAFETY: the caller passes terminated text.
        *text = unsafe { CStr::from_ptr(value) }.into();
        Ok(())
    })
}
