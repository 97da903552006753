//! Finds images that are cut short. Drivers take an image with no length, and would read past its
//! end wherever its own headers point.

/// A little-endian number, or `None` past the end.
fn number(image: &[u8], at: u64, size: usize) -> Option<u64> {
    let bytes = image.get(usize::try_from(at).ok()?..)?.get(..size)?;
    Some(bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

/// ELF64, in which cubins, AMD code objects and shared objects all come.
fn elf_end(image: &[u8]) -> Option<u64> {
    const NO_BITS: u64 = 8;
    let field = |at, size| number(image, at, size);
    let mut end = field(0x3e, 2).map(|_| 0x40)?;
    // For segments and then sections: where the header gives the table, its entry size and its
    // count, and where an entry gives its offset and its size.
    for (table, entry_size, count, offset, size) in
        [(0x20, 0x36, 0x38, 0x08, 0x20), (0x28, 0x3a, 0x3c, 0x18, 0x20)]
    {
        let (is_sections, step) = (table == 0x28, field(entry_size, 2)?);
        for index in 0..field(count, 2)? {
            let entry = field(table, 8)?
                .checked_add(index * step)
                .filter(|entry| *entry <= image.len() as u64)?;
            end = end.max(entry + step);
            // NVIDIA's own kinds of section include some that, like NOBITS, have no bytes here.
            if !is_sections
                || (field(entry + 4, 4)? != NO_BITS && field(entry + 4, 4)? < 0x7000_0000)
            {
                end = end.max(field(entry + offset, 8)?.checked_add(field(entry + size, 8)?)?);
            }
        }
    }
    Some(end)
}

/// Clang's offload bundle: a count, and then for each part its offset, size and target's name.
fn bundle_end(image: &[u8]) -> Option<u64> {
    let (mut at, mut end) = (32u64, 32u64);
    for _ in 0..number(image, 24, 8)? {
        end = end.max(number(image, at, 8)?.checked_add(number(image, at + 8, 8)?)?);
        at = number(image, at + 16, 8)?.checked_add(at + 24)?;
    }
    Some(end.max(at))
}

/// Says what is wrong with an image, as far as that can be told without the driver.
pub(super) fn check(image: &[u8]) -> Result<(), String> {
    let end = match image {
        [] => return Err("it is empty".into()),
        [0x7f, b'E', b'L', b'F', ..] => elf_end(image),
        // A CUDA fat binary: the sizes of its header and of the rest.
        [0x50, 0xed, 0x55, 0xba, ..] => number(image, 6, 2)
            .zip(number(image, 8, 8))
            .and_then(|(head, rest)| head.checked_add(rest)),
        // A compressed bundle gives its whole size from version 2 on, and in 64 bits from 3 on.
        [b'C', b'C', b'O', b'B', ..] => number(image, 4, 2).and_then(|version| match version {
            0 | 1 => Some(20),
            2 => number(image, 8, 4),
            _ => number(image, 8, 8),
        }),
        _ if image.starts_with(b"__CLANG_OFFLOAD_BUNDLE__") => bundle_end(image),
        _ if image.windows(8).any(|word| word == b".version") => return Ok(()),
        _ => return Err("it is not ELF, an offload bundle, a fat binary or PTX".into()),
    };
    match end {
        Some(end) if end <= image.len() as u64 => Ok(()),
        _ => Err(format!("it is cut short, at {} bytes", image.len())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_whole_only_at_full_length(image: &[u8], step: usize) {
        assert_eq!(check(image), Ok(()));
        for len in (0..image.len()).step_by(step).chain([image.len() - 1]) {
            assert!(check(&image[..len]).is_err(), "{len} of {} bytes", image.len());
        }
    }

    #[test]
    fn an_elf_file_cut_anywhere_is_refused() {
        is_whole_only_at_full_length(&std::fs::read("/proc/self/exe").unwrap(), 4099);
    }

    #[test]
    fn a_bundle_or_fat_binary_cut_anywhere_is_refused() {
        let words = |values: &[u64]| {
            values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()
        };
        is_whole_only_at_full_length(
            &[b"__CLANG_OFFLOAD_BUNDLE__", &words(&[1, 60, 4, 4])[..], b"hostcode"].concat(),
            1,
        );
        is_whole_only_at_full_length(&words(&[0x0010_0001_ba55_ed50, 8, 0]), 1);
    }
}
