"""Compares two files with Python's safetensors. Usage: same_tensors.py ORIGINAL COPY."""

import sys

from safetensors import safe_open

if __name__ == "__main__":
    with safe_open(sys.argv[1], "np") as original, safe_open(sys.argv[2], "np") as copy:
        names = original.keys()
        assert names and copy.keys() == names
        assert copy.metadata() == original.metadata()
        for name in names:
            found, expected = copy.get_tensor(name), original.get_tensor(name)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
            assert found.tobytes() == expected.tobytes(), name
        print(f"OK  {len(names)} tensors are equal in Python's safetensors")
