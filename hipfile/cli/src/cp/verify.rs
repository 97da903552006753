//! Compares a copy with its original. Both are read into host memory, so that a fault on the way
//! through the device cannot spoil both sides alike.

use std::fs::File;
use std::io::Read;

use anyhow::{Result, bail};
use rustix::fs::{Advice, fadvise};

/// How much of each file is compared at a time.
const STEP_BYTES: u64 = 4 << 20;

/// Reads a copy that has been synced from its disk, and not from the cache.
pub(super) fn from_disk<'a>(copy: File) -> Box<dyn Read + 'a> {
    // Where this is refused, the cache must do.
    let _ = fadvise(&copy, 0, None, Advice::DontNeed);
    Box::new(copy)
}

/// Both must be at their starts.
pub(super) fn compare(mut original: impl Read, mut copy: impl Read) -> Result<()> {
    let (mut expected, mut found) = (Vec::new(), Vec::new());
    let mut offset = 0;
    loop {
        read_step(&mut original, &mut expected)?;
        read_step(&mut copy, &mut found)?;
        if expected != found {
            let equal = expected.iter().zip(&found).take_while(|(one, other)| one == other).count();
            bail!("they differ at offset {}", offset + equal);
        }
        if expected.is_empty() {
            return Ok(());
        }
        offset += expected.len();
    }
}

fn read_step(file: impl Read, bytes: &mut Vec<u8>) -> Result<()> {
    bytes.clear();
    file.take(STEP_BYTES).read_to_end(bytes)?;
    Ok(())
}

#[test]
fn the_first_difference_is_named_even_if_it_is_the_length() {
    use std::os::unix::fs::FileExt;

    let file_of = |bytes: &[u8]| {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        file
    };
    let data = vec![7; 5_000_000];
    let verdict = |copy: &[u8]| compare(file_of(&data), file_of(copy)).map_err(|e| e.to_string());
    let differs_at = |offset: usize| Err(format!("they differ at offset {offset}"));
    let mut changed = data.clone();
    changed[4_500_000] = 8;
    assert_eq!(verdict(&data), Ok(()));
    assert_eq!(verdict(&changed), differs_at(4_500_000));
    assert_eq!(verdict(&data[..STEP_BYTES as usize]), differs_at(STEP_BYTES as usize));
    assert_eq!(verdict(&vec![7; 5_000_001]), differs_at(5_000_000));
}
