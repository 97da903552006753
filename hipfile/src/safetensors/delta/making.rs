//! Makes a delta out of two sets of tensors in memory.

use std::collections::BTreeMap;
use std::path::Path;

use hipfile_core::base::process;
use hipfile_core::order::View;
use safetensors::tensor::TensorInfo as Description;

use super::Delta;
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::header::PREFIX;
use crate::safetensors::info::Data;
use crate::safetensors::pack::format::{self, CRC_BYTES};
use crate::safetensors::pack::input::{self, Input, Tiles};
use crate::safetensors::pack::version::Described;
use crate::safetensors::save::{self, Contents, Entry, Style};
use crate::safetensors::{TensorInfo, Version};
use crate::{Device, Priority, Result};

const PRIORITY: Priority = Priority::Normal;

/// Tensors that are at rest, and their checksums.
pub(in crate::safetensors) struct Summed<'a> {
    contents: &'a Contents,
    checksums: BTreeMap<&'a str, Vec<u32>>,
}

fn views(contents: &Contents) -> impl Iterator<Item = View<'_>> {
    contents.tensors.values().map(|tensor| tensor.bytes.view().bytes)
}

impl<'a> Summed<'a> {
    /// Waits for the work that changes them.
    pub(in crate::safetensors) fn of(device: &Device, contents: &'a Contents) -> Result<Self> {
        process::check()?;
        let views: Vec<_> = views(contents).collect();
        views.iter().try_for_each(|view| view.wait_to_read(PRIORITY))?;
        let names = contents.tensors.keys().map(String::as_str);
        Ok(Self {
            contents,
            checksums: names.zip(input::checksums(device, &views, PRIORITY)?).collect(),
        })
    }

    fn described(&self) -> Vec<Described<'_>> {
        let tensors = self.contents.tensors.values().zip(&self.checksums);
        tensors
            .map(|(tensor, (name, checksums))| Described {
                name,
                dtype: tensor.dtype,
                shape: &tensor.shape,
                checksums,
            })
            .collect()
    }

    pub(in crate::safetensors) fn version(&self) -> Version {
        Version::of(self.described())
    }
}

/// The header of a delta whose result has these tensors, in this order.
pub(in crate::safetensors) fn json_of(
    metadata: &BTreeMap<String, String>,
    tensors: &[Described<'_>],
) -> Result<Vec<u8>> {
    let mut end = 0;
    let entry = |Described { name, dtype, shape, .. }: &Described<'_>| {
        let start = end;
        end +=
            if shape.contains(&0) { 0 } else { shape.iter().product::<usize>() * dtype.bits() / 8 };
        let info =
            Description { dtype: dtype.0, shape: shape.to_vec(), data_offsets: (start, end) };
        Entry { name: (*name).into(), info, position: 0 }
    };
    let entries: Vec<_> = tensors.iter().map(entry).collect();
    Ok(save::header(Style::Stock, metadata, &entries, None)?.split_off(PREFIX as usize))
}

pub(super) fn between(device: &Device, old: &Contents, new: &Contents) -> Result<Delta> {
    let engine = &device.engine;
    engine.tiles.expect_encoding(input::bytes_on_device(views(new)));
    let (old, new) = (Summed::of(device, old)?, Summed::of(device, new)?);
    let (mut tiles, mut base_checksums) = (Vec::new(), Vec::<u32>::new());
    for (name, tensor) in &new.contents.tensors {
        let base = old.contents.tensors.get(name);
        let base = base.filter(|base| (base.dtype, &base.shape) == (tensor.dtype, &tensor.shape));
        base_checksums.extend(base.iter().flat_map(|_| &old.checksums[name.as_str()]));
        let (plain, base) = (tensor.bytes.view().bytes, base.map(|base| base.bytes.view().bytes));
        tiles.push(Tiles { dtype: tensor.dtype, plain, base });
    }
    let input = Input::new(device, PRIORITY, tiles);
    let entries = input.measure(new.checksums.values().flatten().copied(), base_checksums)?;
    let (base, json) = (old.version(), json_of(&new.contents.metadata, &new.described())?);
    let head = format::head(&json, Some(base), &entries);

    let len = format::file_len(&head, &entries);
    let image = OwnedDestination::whole(engine, engine.tiles.scratch(len, input.place())?);
    let (summed, end) = (image.bytes().part(0..len - CRC_BYTES), len - CRC_BYTES..len);
    engine.tiles.upload(summed.part(0..head.len()), &head, PRIORITY)?;
    input.encode(0, &entries, summed.part(head.len()..summed.size()))?;
    let checksum = input::checksum_after(0, device, *summed, PRIORITY)?;
    engine.tiles.upload(image.bytes().part(end), &checksum.to_le_bytes(), PRIORITY)?;

    let (mut header, packing) =
        format::read(len as u64, |at, len| Ok(head[at as usize..][..len].into()))?;
    let tensors =
        TensorInfo::all_of(Path::new("a delta in memory"), 0, &mut header, &Data::Packed(packing));
    Ok(Delta::new(device, image, base, tensors))
}
