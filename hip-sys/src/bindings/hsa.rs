// Made by `cargo xtask bindgen`. Do not edit.

impl hsa_status_t {
    pub const HSA_STATUS_SUCCESS: hsa_status_t = hsa_status_t(0);
    pub const HSA_STATUS_INFO_BREAK: hsa_status_t = hsa_status_t(1);
    pub const HSA_STATUS_ERROR: hsa_status_t = hsa_status_t(4096);
    pub const HSA_STATUS_ERROR_INVALID_ARGUMENT: hsa_status_t = hsa_status_t(4097);
    pub const HSA_STATUS_ERROR_INVALID_QUEUE_CREATION: hsa_status_t = hsa_status_t(4098);
    pub const HSA_STATUS_ERROR_INVALID_ALLOCATION: hsa_status_t = hsa_status_t(4099);
    pub const HSA_STATUS_ERROR_INVALID_AGENT: hsa_status_t = hsa_status_t(4100);
    pub const HSA_STATUS_ERROR_INVALID_REGION: hsa_status_t = hsa_status_t(4101);
    pub const HSA_STATUS_ERROR_INVALID_SIGNAL: hsa_status_t = hsa_status_t(4102);
    pub const HSA_STATUS_ERROR_INVALID_QUEUE: hsa_status_t = hsa_status_t(4103);
    pub const HSA_STATUS_ERROR_OUT_OF_RESOURCES: hsa_status_t = hsa_status_t(4104);
    pub const HSA_STATUS_ERROR_INVALID_PACKET_FORMAT: hsa_status_t = hsa_status_t(4105);
    pub const HSA_STATUS_ERROR_RESOURCE_FREE: hsa_status_t = hsa_status_t(4106);
    pub const HSA_STATUS_ERROR_NOT_INITIALIZED: hsa_status_t = hsa_status_t(4107);
    pub const HSA_STATUS_ERROR_REFCOUNT_OVERFLOW: hsa_status_t = hsa_status_t(4108);
    pub const HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS: hsa_status_t = hsa_status_t(4109);
    pub const HSA_STATUS_ERROR_INVALID_INDEX: hsa_status_t = hsa_status_t(4110);
    pub const HSA_STATUS_ERROR_INVALID_ISA: hsa_status_t = hsa_status_t(4111);
    pub const HSA_STATUS_ERROR_INVALID_ISA_NAME: hsa_status_t = hsa_status_t(4119);
    pub const HSA_STATUS_ERROR_INVALID_CODE_OBJECT: hsa_status_t = hsa_status_t(4112);
    pub const HSA_STATUS_ERROR_INVALID_EXECUTABLE: hsa_status_t = hsa_status_t(4113);
    pub const HSA_STATUS_ERROR_FROZEN_EXECUTABLE: hsa_status_t = hsa_status_t(4114);
    pub const HSA_STATUS_ERROR_INVALID_SYMBOL_NAME: hsa_status_t = hsa_status_t(4115);
    pub const HSA_STATUS_ERROR_VARIABLE_ALREADY_DEFINED: hsa_status_t = hsa_status_t(4116);
    pub const HSA_STATUS_ERROR_VARIABLE_UNDEFINED: hsa_status_t = hsa_status_t(4117);
    pub const HSA_STATUS_ERROR_EXCEPTION: hsa_status_t = hsa_status_t(4118);
    pub const HSA_STATUS_ERROR_INVALID_CODE_SYMBOL: hsa_status_t = hsa_status_t(4120);
    pub const HSA_STATUS_ERROR_INVALID_EXECUTABLE_SYMBOL: hsa_status_t = hsa_status_t(4121);
    pub const HSA_STATUS_ERROR_INVALID_FILE: hsa_status_t = hsa_status_t(4128);
    pub const HSA_STATUS_ERROR_INVALID_CODE_OBJECT_READER: hsa_status_t = hsa_status_t(4129);
    pub const HSA_STATUS_ERROR_INVALID_CACHE: hsa_status_t = hsa_status_t(4130);
    pub const HSA_STATUS_ERROR_INVALID_WAVEFRONT: hsa_status_t = hsa_status_t(4131);
    pub const HSA_STATUS_ERROR_INVALID_SIGNAL_GROUP: hsa_status_t = hsa_status_t(4132);
    pub const HSA_STATUS_ERROR_INVALID_RUNTIME_STATE: hsa_status_t = hsa_status_t(4133);
    pub const HSA_STATUS_ERROR_FATAL: hsa_status_t = hsa_status_t(4134);
}
#[repr(transparent)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq)]
pub struct hsa_status_t(pub ::core::ffi::c_uint);
#[repr(C)]
#[derive(Copy, Clone)]
pub struct hsa_amd_ais_file_handle_s {
    pub __bindgen_anon_1: hsa_amd_ais_file_handle_s__bindgen_ty_1,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union hsa_amd_ais_file_handle_s__bindgen_ty_1 {
    pub handle: *mut ::core::ffi::c_void,
    pub fd: ::core::ffi::c_int,
    pub pad: [u8; 8usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of hsa_amd_ais_file_handle_s__bindgen_ty_1"]
        [::core::mem::size_of::<hsa_amd_ais_file_handle_s__bindgen_ty_1>() - 8usize];
    ["Alignment of hsa_amd_ais_file_handle_s__bindgen_ty_1"]
        [::core::mem::align_of::<hsa_amd_ais_file_handle_s__bindgen_ty_1>() - 8usize];
    ["Offset of field: hsa_amd_ais_file_handle_s__bindgen_ty_1::handle"]
        [::core::mem::offset_of!(hsa_amd_ais_file_handle_s__bindgen_ty_1, handle) - 0usize];
    ["Offset of field: hsa_amd_ais_file_handle_s__bindgen_ty_1::fd"]
        [::core::mem::offset_of!(hsa_amd_ais_file_handle_s__bindgen_ty_1, fd) - 0usize];
    ["Offset of field: hsa_amd_ais_file_handle_s__bindgen_ty_1::pad"]
        [::core::mem::offset_of!(hsa_amd_ais_file_handle_s__bindgen_ty_1, pad) - 0usize];
};
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of hsa_amd_ais_file_handle_s"]
        [::core::mem::size_of::<hsa_amd_ais_file_handle_s>() - 8usize];
    ["Alignment of hsa_amd_ais_file_handle_s"]
        [::core::mem::align_of::<hsa_amd_ais_file_handle_s>() - 8usize];
};
pub type hsa_amd_ais_file_handle_t = hsa_amd_ais_file_handle_s;
function_table! {
    pub fn hsa_amd_ais_file_write(
        handle: hsa_amd_ais_file_handle_t,
        devicePtr: *mut ::core::ffi::c_void,
        size: u64,
        file_offset: i64,
        size_copied: *mut u64,
        status: *mut i32,
    ) -> hsa_status_t;
    pub fn hsa_amd_ais_file_read(
        handle: hsa_amd_ais_file_handle_t,
        devicePtr: *mut ::core::ffi::c_void,
        size: u64,
        file_offset: i64,
        size_copied: *mut u64,
        status: *mut i32,
    ) -> hsa_status_t;
}
