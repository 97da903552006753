//! Addresses on the two sides of the link. They are different types, so that neither is taken for
//! the other: pinned memory has one of each, and they need not be equal.

use std::ops::Add;

/// An address as the CPU uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAddress(pub usize);

/// An address as a GPU uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceAddress(pub usize);

impl Add<usize> for HostAddress {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

impl Add<usize> for DeviceAddress {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}
