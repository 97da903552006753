//! Asks for heap memory ahead of work whose size the input decides. A collection that cannot grow
//! aborts the process, whereas this gives an error.

use std::hint::black_box;

use super::error::{self, Result};

/// An empty vector with room for `len` items. `purpose` completes "it is needed to".
pub fn vec_for<T>(len: usize, purpose: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| {
        let bytes = len as u128 * size_of::<T>() as u128;
        error::out_of_memory("host", bytes, format!("it is needed to {purpose}"))
    })?;
    Ok(items)
}

/// Fails unless `bytes` could be allocated now. No page is touched, and nothing stays reserved.
pub fn check_room(bytes: usize, purpose: &str) -> Result<()> {
    // The compiler may remove an allocation that nothing looks at.
    black_box(vec_for::<u8>(bytes, purpose)?);
    Ok(())
}
