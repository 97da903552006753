"""`safetensors.tensorflow` itself, which this package does not speed up."""

from safetensors.tensorflow import load, load_file, save, save_file

__all__ = ["load", "load_file", "save", "save_file"]
