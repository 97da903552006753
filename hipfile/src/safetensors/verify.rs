//! Checks a whole checkpoint against its checksums, and keeps none of it.

use std::collections::BTreeMap;

use super::Checking;
use super::catalog::Catalog;
use super::walk::{self, Window};
use crate::{Device, Error, Result};

/// What is known of a checkpoint's bytes.
#[derive(Debug, Default)]
pub struct Verdict {
    /// Those of the tensors that match their checksums.
    pub checked_bytes: u64,
    /// How many tensors have no checksums.
    pub unchecked_tensors: usize,
    /// The bytes of those.
    pub unchecked_bytes: u64,
    /// The first fault of each damaged tensor.
    pub damage: Vec<Error>,
}

/// Whether a read has failed because of what is stored, so that trying again later would not help.
pub fn is_damage(error: &Error) -> bool {
    matches!(
        error.root_cause(),
        Error::Checksum { .. }
            | Error::Invalid { is_file_content: true, .. }
            | Error::UnexpectedEof
            | Error::FileShrank
    ) || error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error())
}

impl Catalog {
    /// Reads each tensor that has checksums. `progress` is told of the bytes as they are passed.
    pub fn verify(&self, device: &Device, mut progress: impl FnMut(u64)) -> Result<Verdict> {
        let (checked, unchecked): (Vec<_>, Vec<_>) =
            self.stored().partition(|tensor| tensor.info.has_checksums());
        let mut damage = BTreeMap::new();
        // An empty tensor is never read, but its field can be damaged too.
        for (index, tensor) in checked.iter().enumerate() {
            damage.extend(tensor.info.checksums(Checking::Auto).err().map(|error| (index, error)));
        }
        walk::walk(device, &checked, |window, read| {
            match read {
                Err(error) if is_damage(&error) => find_damage(window, &mut damage)?,
                read => read?,
            }
            progress(window.pieces.iter().map(|piece| piece.bytes.len() as u64).sum());
            Ok(())
        })?;
        let sound = checked.iter().enumerate().filter(|(index, _)| !damage.contains_key(index));
        Ok(Verdict {
            checked_bytes: sound.map(|(_, tensor)| tensor.info.bytes() as u64).sum(),
            unchecked_tensors: unchecked.len(),
            unchecked_bytes: unchecked.iter().map(|tensor| tensor.info.bytes() as u64).sum(),
            damage: damage.into_values().collect(),
        })
    }
}

/// A read stops at its first fault, so this reads each piece alone.
fn find_damage(window: &mut Window<'_>, damage: &mut BTreeMap<usize, Error>) -> Result<()> {
    for number in 0..window.pieces.len() {
        let tensor = window.pieces[number].index;
        if damage.contains_key(&tensor) {
            continue;
        }
        match window.start(number..number + 1).and_then(|read| walk::wait(&read)) {
            Err(error) if is_damage(&error) => _ = damage.insert(tensor, error),
            read => read?,
        }
    }
    Ok(())
}
