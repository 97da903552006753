"""What a checkpoint's files hold, in the terms of PyTorch's planners."""

from collections import defaultdict
from pathlib import PurePath

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta

from .._frameworks import Torch, framework_shape
from .._model import Model, wrap_model
from .._native import open_distributed
from .._options import LoadOptions
from .._url import Location, shown
from . import _layout
from ._chunks import Chunk, assemble


class Catalog:
    """The open files of a checkpoint, whose chunks have been checked to fill their tensors."""

    def __init__(self, path: Location, options: LoadOptions) -> None:
        natives, self.save_id = open_distributed(path)
        models = [wrap_model(native, options) for native in natives]
        # The file that holds each chunk.
        self.models: dict[MetadataIndex, Model] = {}
        chunks = defaultdict(list)
        framework = Torch("cpu")
        for model in models:
            places = _layout.read_places(model.metadata)
            for name, info in model.tensors.items():
                place = places.get(name) or _layout.Place((0,) * len(info.shape), nesting=(name,))
                shape = framework_shape(info.dtype, info.shape)
                file = PurePath(info.path).name
                chunks[name].append(Chunk(file, framework.dtype(info.dtype), shape, place))
                if place.is_object:
                    self.models[MetadataIndex(name)] = model
                elif info.nbytes > 0:
                    self.models[MetadataIndex(name, place.offsets)] = model

        summary = _layout.read_summary(model.metadata for model in models)
        values = {}
        for name, its_chunks in chunks.items():
            try:
                values[name] = assemble(its_chunks, summary["gaps"].get(name, 0))
            except ValueError as cause:
                raise ValueError(f"cannot load {name!r} from {shown(path)}: {cause}") from None
        nesting = {name: its_chunks[0].place.nesting for name, its_chunks in chunks.items()}
        self.metadata = Metadata(
            state_dict_metadata=values,
            planner_data=summary.get("planner_data", nesting),
            storage_meta=StorageMeta(checkpoint_id=path, save_id=summary.get("save_id")),
        )
