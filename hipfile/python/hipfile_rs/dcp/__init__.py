"""A reader, a writer and a stager for `torch.distributed.checkpoint`.

    dcp.async_save(state, storage_writer=hipfile_rs.dcp.Writer("step-1000"))
    dcp.load(state, storage_reader=hipfile_rs.dcp.Reader("step-1000"))

A checkpoint is a folder of safetensors files that PyTorch's `HuggingFaceStorageReader` opens too.
Each rank moves only its share, and any number of ranks can load what another number saved.
It needs PyTorch 2.6 or later.
"""

from ._reader import Reader
from ._stager import Stager
from ._writer import Writer

__all__ = ["Reader", "Stager", "Writer"]
