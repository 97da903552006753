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
    pub const CU_FILE_PLATFORM_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5007);
    pub const CU_FILE_IO_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5008);
    pub const CU_FILE_DEVICE_NOT_SUPPORTED: CUfileOpError = CUfileOpError(5009);
    pub const CU_FILE_CUDA_POINTER_INVALID: CUfileOpError = CUfileOpError(5012);
    pub const CU_FILE_CUDA_MEMORY_TYPE_INVALID: CUfileOpError = CUfileOpError(5013);
    pub const CU_FILE_IO_DISABLED: CUfileOpError = CUfileOpError(5034);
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
