//! The generated declarations, and the macro that turns their functions into a table.
#![allow(unsafe_code, missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments, unused_parens)]

use core::ffi::c_char;

use crate::Failure;

/// What a C function returns, as a `Result`.
pub trait Status {
    type Value;
    fn check(self, call: &'static str) -> Result<Self::Value, Failure>;
}

macro_rules! never_fails {
    ($($value:ty),*) => {$(
        impl Status for $value {
            type Value = Self;
            fn check(self, _: &'static str) -> Result<Self, Failure> {
                Ok(self)
            }
        }
    )*};
}

never_fails!(*const c_char, isize, ());

impl Status for cufile::CUfileError_t {
    type Value = ();
    fn check(self, call: &'static str) -> Result<(), Failure> {
        self.err.check(call)
    }
}

macro_rules! zero_is_success {
    ($($status:ty),*) => {$(
        impl Status for $status {
            type Value = ();
            #[inline]
            fn check(self, call: &'static str) -> Result<(), Failure> {
                if self.0 == 0 { Ok(()) } else { Err(Failure { call, code: self.0 }) }
            }
        }
    )*};
}

zero_is_success!(hip::hipError_t, hsa::hsa_status_t, cuda::CUresult, cufile::CUfileOpError);

macro_rules! function_table {
    ($(pub fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $status:ty)?;)*) => {
        /// A library's functions. One that it lacks fails with [`crate::Failure::MISSING`].
        #[derive(Debug)]
        pub struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) $(-> $status)?>,)*
        }

        impl Functions {
            pub(crate) fn resolve(library: &'static libloading::os::unix::Library) -> Self {
                // SAFETY: each type is the one that the vendor's header declares for that name.
                unsafe { Self { $($name: crate::loader::symbol(library, stringify!($name)),)* } }
            }

            /// The functions that the library lacks.
            pub fn missing(&self) -> Vec<&'static str> {
                [$((stringify!($name), self.$name.is_none()),)*]
                    .into_iter()
                    .filter_map(|(name, missing)| missing.then_some(name))
                    .collect()
            }

            $(
                #[inline]
                pub unsafe fn $name(
                    &self,
                    $($arg: $type),*
                ) -> Result<<($($status)?) as super::Status>::Value, crate::Failure> {
                    let call = stringify!($name);
                    let missing = crate::Failure { call, code: crate::Failure::MISSING };
                    let function = self.$name.ok_or(missing)?;
                    // SAFETY: the caller keeps the function's contract.
                    super::Status::check(unsafe { function($($arg),*) }, call)
                }
            )*
        }
    };
}

#[rustfmt::skip]
pub(crate) mod cuda;
#[rustfmt::skip]
pub(crate) mod hip;
#[rustfmt::skip]
#[allow(missing_debug_implementations)]
pub(crate) mod cufile;
#[rustfmt::skip]
#[allow(dead_code, unreachable_pub)]
pub(crate) mod hsa;
