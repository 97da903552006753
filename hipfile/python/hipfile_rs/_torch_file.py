"""Files of `torch.save` whose tensors move through the engine. PyTorch handles the rest of them."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._file import File
from ._future import Future
from ._pack import is_plain


def save(state: Any, path: Path) -> None:
    """Writes the file in place, and does not sync it."""
    tensors = _tensors(state)
    outline = None
    if all(is_plain(it) and it.layout == torch.strided for it in tensors):
        with torch.serialization.skip_data():
            torch.save(state, path)
        outline = _outline(path, weights_only=False)
    if outline is None:
        torch.save(state, path)
        return
    pairs = zip(_tensors(outline), tensors, strict=True)
    storages = {_offset(fake): tensor.untyped_storage() for fake, tensor in pairs}
    with File(path, "r+", cache="noreuse") as file:
        _finish([file.write_async(_bytes(it), offset) for offset, it in storages.items()])


def load(path: Path, device: Any) -> Any:
    """As `torch.load` with `weights_only`, and with `device` for its `map_location`."""
    outline = _outline(path, weights_only=True)
    if outline is None:
        return torch.load(path, map_location=device, weights_only=True)
    sizes = {_offset(it): it.untyped_storage().nbytes() for it in _tensors(outline)}
    buffers = {
        at: torch.empty(size, dtype=torch.uint8, device=device) for at, size in sizes.items()
    }
    with File(path, cache="noreuse") as file:
        _finish([file.read_batch_async(it, [0], [at], sizes[at]) for at, it in buffers.items()])

    def filled(fake: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=fake.dtype, device=device)
        storage = buffers[_offset(fake)].untyped_storage()
        return tensor.set_(storage, fake.storage_offset(), fake.shape, fake.stride())

    return tree_map_only(torch.Tensor, filled, outline)


def _outline(path: Path, *, weights_only: bool) -> Any:
    """What the file holds, with fake tensors that know their offsets.

    It is `None` unless those account for all of its data, and that lies there uncompressed.
    """
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        records = [it for it in archive.infolist() if Path(it.filename).match("*/data/*")]
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        return None
    with FakeTensorMode():
        outline = torch.load(path, map_location="cpu", weights_only=weights_only)
    offsets = {_offset(fake) for fake in _tensors(outline)}
    return outline if None not in offsets and len(offsets) == len(records) else None


def _finish(futures: list[Future[int]]) -> None:
    """Waits for all of them, and raises the first failure."""
    for failure in [future.exception() for future in futures]:
        if failure is not None:
            raise failure


def _tensors(state: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]


def _offset(fake: torch.Tensor) -> Any:
    """PyTorch tells it from 2.7 on."""
    return getattr(fake.untyped_storage(), "_checkpoint_offset", None)


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
