"""Lets `from_pretrained` take a prefix on an object store.

It is given a temporary folder in its place. That has the prefix's small files, and for each
safetensors file an empty one, which our `safe_open` exchanges for the object. In the same way it is
told that a `model.hipack`, there or in a local folder, is a `model.safetensors`.
"""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from .. import _native
from .._objects import LARGEST_SMALL_FILE, list_sizes, read_object
from .._url import can_be_listed, shown
from ..safetensors import safe_open
from . import swap

# The classes that all others with a `from_pretrained` derive from, by their modules.
_CLASSES = {
    "configuration_utils": "PreTrainedConfig",
    "feature_extraction_utils": "FeatureExtractionMixin",
    "generation.configuration_utils": "GenerationConfig",
    "image_processing_base": "ImageProcessingMixin",
    "modeling_utils": "PreTrainedModel",
    "models.auto.modeling_auto": "_BaseAutoModelClass",
    "models.auto.configuration_auto": "AutoConfig",
    "models.auto.feature_extraction_auto": "AutoFeatureExtractor",
    "models.auto.image_processing_auto": "AutoImageProcessor",
    "models.auto.processing_auto": "AutoProcessor",
    "models.auto.tokenization_auto": "AutoTokenizer",
    "processing_utils": "ProcessorMixin",
    "tokenization_utils_base": "PreTrainedTokenizerBase",
}

# Weights in other formats, and a trainer's state.
_LEFT_OUT = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth", ".tflite")

_DOWNLOADS_AT_ONCE = 16

# The object that each empty file stands for.
_objects: dict[str, str] = {}


def install(undo: ExitStack) -> None:
    waiting = [getattr(import_module(f"transformers.{it}"), name) for it, name in _CLASSES.items()]
    classes = set()
    while waiting:
        classes.add(owner := waiting.pop())
        waiting += owner.__subclasses__()
    # Each of the `Auto` classes has a copy of its own.
    for owner in classes:
        if isinstance(vars(owner).get("from_pretrained"), classmethod):
            swap(undo, owner, "from_pretrained", _taking_urls)
    swap(
        undo,
        import_module("transformers.modeling_utils"),
        "_get_resolved_checkpoint_files",
        _taking_packed,
    )


def open_weights(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> safe_open:
    """A `safe_open` that knows the empty files."""
    filename = _packed_in_place_of(filename) or filename
    if (url := _objects.get(os.path.abspath(filename))) is not None:
        return safe_open(url, framework, **options)
    return safe_open(filename, framework, device, **options)


def _packed_in_place_of(plain: Any) -> Path | None:
    packed = Path(plain).with_suffix(".hipack")
    has_plain = os.path.lexists(plain) or os.path.lexists(f"{plain}.index.json")
    return packed if not has_plain and packed.is_file() else None


def _taking_packed(stock: Any) -> Any:
    def resolve(*args: Any, **options: Any) -> Any:
        folder = options.get("pretrained_model_name_or_path")
        subfolder = (options.get("download_kwargs") or {}).get("subfolder") or ""
        name = ".".join(filter(None, ["model", options.get("variant"), "safetensors"]))
        plain = os.path.join(folder or "", subfolder, name)
        is_other = options.get("gguf_file") or options.get("transformers_explicit_filename")
        if folder and not is_other and _packed_in_place_of(plain):
            return [plain], None
        return stock(*args, **options)

    return resolve


def _taking_urls(stock: Any) -> Any:
    @wraps(stock.__func__)
    def from_pretrained(cls: type, *args: Any, **options: Any) -> Any:
        key = next((key for key in options if key.startswith("pretrained_model_name")), "")
        url = args[0] if args else options.get(key)
        if not isinstance(url, str) or not _native.is_url(url) or not can_be_listed(url):
            return stock.__func__(cls, *args, **options)
        options.pop(key, None)
        # With this, it would read the empty files by itself.
        options.pop("disable_mmap", None)
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(TemporaryDirectory(prefix="hipfile-"))
            with ExitStack() as while_loading:
                _mirror(url, options.get("subfolder") or "", Path(folder), while_loading)
                result = _load(stock.__func__, cls, folder, url, args[1:], options)
            loaded = result[0] if isinstance(result, tuple) else result
            _rename(loaded, folder, _native.redact(url))
            # A tokenizer copies its own files when it is saved.
            weakref.finalize(loaded, cleanup.pop_all().close)
        return result

    return classmethod(from_pretrained)


def _load(stock: Any, cls: type, folder: str, url: str, args: Any, options: Any) -> Any:
    try:
        return stock(cls, folder, *args, **options)
    except Exception as failure:
        failure.add_note(f"{folder} stands for {shown(url)}, whose weights must be safetensors")
        raise


def _mirror(prefix: str, subfolder: str, folder: Path, while_loading: ExitStack) -> None:
    def fetch(name: str) -> None:
        # The listing has no name that would leave the prefix, and so the folder.
        url, path = _native.join(prefix, name), folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".safetensors", ".hipack")):
            path.touch()
            _objects[str(path)] = url
            while_loading.callback(_objects.pop, str(path))
        elif sizes[name] <= LARGEST_SMALL_FILE and not name.endswith(_LEFT_OUT):
            path.write_bytes(read_object(url, sizes[name]))

    sizes = list_sizes(prefix)
    if not sizes:
        raise FileNotFoundError(f"there is no object under {shown(prefix)}")
    wanted = {PurePosixPath(it) for it in ("", subfolder, "additional_chat_templates")}
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch, [name for name in sizes if PurePosixPath(name).parent in wanted]))


def _rename(loaded: Any, folder: str, url: str) -> None:
    for part in (loaded, getattr(loaded, "config", None), getattr(loaded, "tokenizer", None)):
        if getattr(part, "name_or_path", None) == folder:
            part.name_or_path = url  # type: ignore[union-attr]
