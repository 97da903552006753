"""Real models, against Python's safetensors. Usage: real_models.py REWRITE HIPFILE FOLDER.

REWRITE loads a model to the device and saves it again. HIPFILE is the command-line tool.
"""

import hashlib
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MODELS = ["openai-community/gpt2", "google-bert/bert-base-uncased", "google/flan-t5-small"]
SAME_TENSORS = Path(__file__).parent / "s3/same_tensors.py"


def sha256(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


if __name__ == "__main__":
    rewrite, tool, copy = sys.argv[1], sys.argv[2], Path(sys.argv[3]) / "copy.safetensors"
    for model in MODELS:
        original = hf_hub_download(model, "model.safetensors")
        subprocess.run([tool, "cp", original, copy], check=True, capture_output=True)
        assert sha256(copy) == sha256(original)

        subprocess.run([rewrite, copy, original], check=True)
        subprocess.run([sys.executable, SAME_TENSORS, original, copy], check=True)
