//! A delta's file: what its head says, whether it fits a model, and whether it is sound.

use std::path::Path;

use hipfile_core::base::error;
use hipfile_core::device::Place;
use hipfile_core::order::{Operand, ViewMut};

use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::header::Content;
use crate::safetensors::info::Data;
use crate::safetensors::json::Header;
use crate::safetensors::pack::{format, input};
use crate::safetensors::parsed::ParsedFile;
use crate::safetensors::slice::cut_at;
use crate::safetensors::{Checking, Model, TensorInfo, Version};
use crate::{Device, Error, Priority, RegisteredFile, Result};

/// The CRC-32C of any bytes that end with the CRC-32C of the rest.
const RESIDUE: u32 = 0x4867_4bc7;

/// A file that is only being checked is read this much at a time.
const WINDOW_BYTES: usize = 128 << 20;

pub(in crate::safetensors) struct Head {
    pub(in crate::safetensors) file: RegisteredFile,
    pub(in crate::safetensors) header: Header,
    pub(in crate::safetensors) tensors: Vec<TensorInfo>,
    pub(in crate::safetensors) base: Version,
}

impl Head {
    /// Its tensors count as those of a model's `shard`.
    pub(in crate::safetensors) fn open(path: &Path, shard: usize) -> Result<Self> {
        let ParsedFile { file, content } = ParsedFile::open(path)?;
        let Content::Packed { mut header, packing } = content else { return Err(no_delta(path)) };
        let base = packing.base.ok_or_else(|| no_delta(path))?;
        let tensors = TensorInfo::all_of(path, shard, &mut header, &Data::Packed(packing));
        Ok(Self { file, header, tensors, base })
    }
}

fn no_delta(path: &Path) -> Error {
    error::file("load", path, error::invalid("delta", "it is a whole model"))
}

/// The base of the delta at `path`, and the tensors of its result. It is `None` for anything else.
pub fn describe_delta(path: &Path) -> Option<(Version, Vec<TensorInfo>)> {
    Head::open(path, 0).ok().map(|head| (head.base, head.tensors))
}

/// The checksums of what a delta's tensor changes, unless it is stored with no base.
pub(super) fn base_checksums(info: &TensorInfo) -> Option<&[u32]> {
    info.layers.last()?.list.base.as_deref()
}

/// The tensor of `model` that a delta's changes, if it changes any.
pub(in crate::safetensors) fn base_of<'a>(
    info: &TensorInfo,
    model: &'a Model,
) -> Result<Option<&'a TensorInfo>> {
    let Some(expected) = base_checksums(info) else { return Ok(None) };
    let (name, dtype, shape) = (info.name(), info.dtype(), info.shape());
    let base = model.get(name).filter(|base| (base.dtype(), base.shape()) == (dtype, shape));
    let lacking = || Error::WrongBase(format!("they have no {name:?} with {shape:?} of {dtype}"));
    let base = base.ok_or_else(lacking)?;
    match base.checksums(Checking::Auto)? {
        Some(found) if **found != *expected => Err(Error::WrongBase(format!("{name:?} differs"))),
        _ => Ok(Some(base)),
    }
}

/// Reads all of a packed file through `buffer`, and compares it with the checksum at its end.
pub(super) fn read_checked(
    file: &RegisteredFile,
    device: &Device,
    buffer: ViewMut<'_>,
) -> Result<()> {
    let mut checksum = 0;
    for bytes in cut_at(buffer.size(), 0..file.len()? as usize) {
        let window = buffer.part(0..bytes.len());
        let read =
            file.request(file.exact_item(Operand::Destination(window), bytes.start as u64))?;
        device.engine.unordered.run_at_once(read)?.total()?;
        checksum = input::checksum_after(checksum, device, *window, Priority::Normal)?;
    }
    (checksum == RESIDUE)
        .then_some(())
        .ok_or_else(|| format::malformed("it does not match its checksum"))
}

/// Checks each stored byte of a packed model's or a delta's file, and decodes none.
pub fn check_file(path: &Path, device: &Device) -> Result<()> {
    let file = RegisteredFile::open(path)?;
    let check = || {
        let len = WINDOW_BYTES.min(file.len()? as usize).max(1);
        let memory = device.engine.tiles.scratch(len, Place::Host)?;
        read_checked(&file, device, OwnedDestination::whole(&device.engine, memory).bytes())
    };
    check().map_err(|cause| error::file("load", path, cause))
}
