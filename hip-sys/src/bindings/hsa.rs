// Made by `cargo xtask bindgen`. Do not edit.

impl hsa_status_t {}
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
