// Made by `cargo xtask bindgen`. Do not edit.

#[derive(PartialEq, Eq, Copy, Clone, Debug, Hash)]
#[repr(C, align(8))]
pub struct __BindgenOpaqueArray8<T>(pub T);
impl<T: Copy + Default, const N: usize> Default for __BindgenOpaqueArray8<[T; N]> {
    fn default() -> Self {
        Self([<T as Default>::default(); N])
    }
}
pub type __off_t = ::core::ffi::c_long;
pub type off_t = __off_t;
pub type CUresult = u32;
impl CUfileOpError {
    pub const CU_FILE_SUCCESS: CUfileOpError = CUfileOpError(0);
    pub const CU_FILE_DRIVER_NOT_INITIALIZED: CUfileOpError = CUfileOpError(5001);
    pub const CU_FILE_DRIVER_INVALID_PROPS: CUfileOpError = CUfileOpError(5002);
    pub const CU_FILE_DRIVER_UNSUPPORTED_LIMIT: CUfileOpError = CUfileOpError(5003);
    pub const CU_FILE_DRIVER_VERSION_MISMATCH: CUfileOpError = CUfileOpError(5004);
    pub const CU_FILE_DRIVER_VERSION_READ_ERROR: CUfileOpError = CUfileOpError(5005);
    pub const CU_FILE_DRIVER_CLOSING: CUfileOpError = CUfileOpError(5006);
    pub const CU_FILE_PLATFORM_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5007);
    pub const CU_FILE_IO_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5008);
    pub const CU_FILE_DEVICE_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5009);
    pub const CU_FILE_NVFS_DRIVER_ERROR: CUfileOpError = CUfileOpError(5010);
    pub const CU_FILE_CUDA_DRIVER_ERROR: CUfileOpError = CUfileOpError(5011);
    pub const CU_FILE_CUDA_POINTER_INVALID: CUfileOpError = CUfileOpError(5012);
    pub const CU_FILE_CUDA_MEMORY_TYPE_INVALID: CUfileOpError = CUfileOpError(5013);
    pub const CU_FILE_CUDA_POINTER_RANGE_ERROR: CUfileOpError = CUfileOpError(5014);
    pub const CU_FILE_CUDA_CONTEXT_MISMATCH: CUfileOpError = CUfileOpError(5015);
    pub const CU_FILE_INVALID_MAPPING_SIZE: CUfileOpError = CUfileOpError(5016);
    pub const CU_FILE_INVALID_MAPPING_RANGE: CUfileOpError = CUfileOpError(5017);
    pub const CU_FILE_INVALID_FILE_TYPE: CUfileOpError = CUfileOpError(5018);
    pub const CU_FILE_INVALID_FILE_OPEN_FLAG: CUfileOpError = CUfileOpError(5019);
    pub const CU_FILE_DIO_NOT_SET: CUfileOpError = CUfileOpError(5020);
    pub const CU_FILE_INVALID_VALUE: CUfileOpError = CUfileOpError(5022);
    pub const CU_FILE_MEMORY_ALREADY_REGISTERED: CUfileOpError = CUfileOpError(5023);
    pub const CU_FILE_MEMORY_NOT_REGISTERED: CUfileOpError = CUfileOpError(5024);
    pub const CU_FILE_PERMISSION_DENIED: CUfileOpError = CUfileOpError(5025);
    pub const CU_FILE_DRIVER_ALREADY_OPEN: CUfileOpError = CUfileOpError(5026);
    pub const CU_FILE_HANDLE_NOT_REGISTERED: CUfileOpError = CUfileOpError(5027);
    pub const CU_FILE_HANDLE_ALREADY_REGISTERED: CUfileOpError = CUfileOpError(5028);
    pub const CU_FILE_DEVICE_NOT_FOUND: CUfileOpError = CUfileOpError(5029);
    pub const CU_FILE_INTERNAL_ERROR: CUfileOpError = CUfileOpError(5030);
    pub const CU_FILE_GETNEWFD_FAILED: CUfileOpError = CUfileOpError(5031);
    pub const CU_FILE_NVFS_SETUP_ERROR: CUfileOpError = CUfileOpError(5033);
    pub const CU_FILE_IO_DISABLED: CUfileOpError = CUfileOpError(5034);
    pub const CU_FILE_BATCH_SUBMIT_FAILED: CUfileOpError = CUfileOpError(5035);
    pub const CU_FILE_GPU_MEMORY_PINNING_FAILED: CUfileOpError = CUfileOpError(5036);
    pub const CU_FILE_BATCH_FULL: CUfileOpError = CUfileOpError(5037);
    pub const CU_FILE_ASYNC_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5038);
    pub const CU_FILE_INTERNAL_BATCH_SETUP_ERROR: CUfileOpError = CUfileOpError(5039);
    pub const CU_FILE_INTERNAL_BATCH_SUBMIT_ERROR: CUfileOpError = CUfileOpError(5040);
    pub const CU_FILE_INTERNAL_BATCH_GETSTATUS_ERROR: CUfileOpError = CUfileOpError(5041);
    pub const CU_FILE_INTERNAL_BATCH_CANCEL_ERROR: CUfileOpError = CUfileOpError(5042);
    pub const CU_FILE_NOMEM_ERROR: CUfileOpError = CUfileOpError(5043);
    pub const CU_FILE_IO_ERROR: CUfileOpError = CUfileOpError(5044);
    pub const CU_FILE_INTERNAL_BUF_REGISTER_ERROR: CUfileOpError = CUfileOpError(5045);
    pub const CU_FILE_HASH_OPR_ERROR: CUfileOpError = CUfileOpError(5046);
    pub const CU_FILE_INVALID_CONTEXT_ERROR: CUfileOpError = CUfileOpError(5047);
    pub const CU_FILE_NVFS_INTERNAL_DRIVER_ERROR: CUfileOpError = CUfileOpError(5048);
    pub const CU_FILE_BATCH_NOCOMPAT_ERROR: CUfileOpError = CUfileOpError(5049);
    pub const CU_FILE_IO_MAX_ERROR: CUfileOpError = CUfileOpError(5050);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct CUfileOpError(pub ::core::ffi::c_uint);
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct CUfileError {
    pub err: CUfileOpError,
    pub cu_err: CUresult,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of CUfileError"][::core::mem::size_of::<CUfileError>() - 8usize];
    ["Alignment of CUfileError"][::core::mem::align_of::<CUfileError>() - 4usize];
    ["Offset of field: CUfileError::err"][::core::mem::offset_of!(CUfileError, err) - 0usize];
    ["Offset of field: CUfileError::cu_err"][::core::mem::offset_of!(CUfileError, cu_err) - 4usize];
};
pub type CUfileError_t = CUfileError;
pub type CUfileFSOps_t = __BindgenOpaqueArray8<[u8; 40usize]>;
impl CUfileFileHandleType {
    pub const CU_FILE_HANDLE_TYPE_OPAQUE_FD: CUfileFileHandleType = CUfileFileHandleType(1);
    pub const CU_FILE_HANDLE_TYPE_OPAQUE_WIN32: CUfileFileHandleType = CUfileFileHandleType(2);
    pub const CU_FILE_HANDLE_TYPE_USERSPACE_FS: CUfileFileHandleType = CUfileFileHandleType(3);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct CUfileFileHandleType(pub ::core::ffi::c_uint);
#[repr(C)]
#[derive(Copy, Clone)]
pub struct CUfileDescr_t {
    pub type_: CUfileFileHandleType,
    pub handle: CUfileDescr_t__bindgen_ty_1,
    pub fs_ops: *const CUfileFSOps_t,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union CUfileDescr_t__bindgen_ty_1 {
    pub fd: ::core::ffi::c_int,
    pub handle: *mut ::core::ffi::c_void,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of CUfileDescr_t__bindgen_ty_1"]
        [::core::mem::size_of::<CUfileDescr_t__bindgen_ty_1>() - 8usize];
    ["Alignment of CUfileDescr_t__bindgen_ty_1"]
        [::core::mem::align_of::<CUfileDescr_t__bindgen_ty_1>() - 8usize];
    ["Offset of field: CUfileDescr_t__bindgen_ty_1::fd"]
        [::core::mem::offset_of!(CUfileDescr_t__bindgen_ty_1, fd) - 0usize];
    ["Offset of field: CUfileDescr_t__bindgen_ty_1::handle"]
        [::core::mem::offset_of!(CUfileDescr_t__bindgen_ty_1, handle) - 0usize];
};
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of CUfileDescr_t"][::core::mem::size_of::<CUfileDescr_t>() - 24usize];
    ["Alignment of CUfileDescr_t"][::core::mem::align_of::<CUfileDescr_t>() - 8usize];
    ["Offset of field: CUfileDescr_t::type_"]
        [::core::mem::offset_of!(CUfileDescr_t, type_) - 0usize];
    ["Offset of field: CUfileDescr_t::handle"]
        [::core::mem::offset_of!(CUfileDescr_t, handle) - 8usize];
    ["Offset of field: CUfileDescr_t::fs_ops"]
        [::core::mem::offset_of!(CUfileDescr_t, fs_ops) - 16usize];
};
pub type CUfileHandle_t = *mut ::core::ffi::c_void;
function_table! {
    pub fn cuFileHandleRegister(
        fh: *mut CUfileHandle_t,
        descr: *mut CUfileDescr_t,
    ) -> CUfileError_t;
    pub fn cuFileHandleDeregister(fh: CUfileHandle_t);
    pub fn cuFileRead(
        fh: CUfileHandle_t,
        bufPtr_base: *mut ::core::ffi::c_void,
        size: usize,
        file_offset: off_t,
        bufPtr_offset: off_t,
    ) -> isize;
    pub fn cuFileWrite(
        fh: CUfileHandle_t,
        bufPtr_base: *const ::core::ffi::c_void,
        size: usize,
        file_offset: off_t,
        bufPtr_offset: off_t,
    ) -> isize;
    pub fn cuFileDriverOpen() -> CUfileError_t;
}
