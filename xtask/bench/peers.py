#!/usr/bin/env python3
"""Measures other libraries for `hipfile bench --peers`: peers.py GROUP FILE SIZE.

Each setting runs in a process of its own, since the libraries read their settings once and a
first call counts. For each row and library, the default and the best setting are printed as JSON.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Setting:
    library: str
    label: str = "default"
    environment: dict[str, str] = field(default_factory=dict)


def kvikio(threads: int, mib: int, direct: bool = False) -> Setting:
    environment = {
        "KVIKIO_COMPAT_MODE": "ON",
        "KVIKIO_NTHREADS": str(threads),
        "KVIKIO_TASK_SIZE": str(mib << 20),
        "KVIKIO_AUTO_DIRECT_IO_READ": str(int(direct)),
    }
    return Setting("KvikIO", f"{threads} x {mib} MiB" + ", direct" * direct, environment)


OWN = Setting("libhipfile", "C ABI")

LOADERS = [Setting(name) for name in ("safetensors", "fastsafetensors", "InstantTensor", "Run:ai")]

SETTINGS = {
    "cached": [Setting("KvikIO"), kvikio(8, 4), kvikio(16, 2), kvikio(16, 4), OWN],
    "ranges": [Setting("KvikIO"), kvikio(8, 4), kvikio(16, 4)],
    "model": [
        *LOADERS,
        Setting("fastsafetensors", "buffered", {"FASTSAFETENSORS_ODIRECT": "0"}),
        Setting("InstantTensor", "buffered", {"INSTANTTENSOR_BACKEND": "BUFFERED"}),
        Setting("InstantTensor", "mmap", {"INSTANTTENSOR_BACKEND": "MMAP"}),
    ],
    "cold": [*LOADERS, kvikio(16, 4, direct=True)],
    "kv": [Setting("KvikIO"), kvikio(8, 4), kvikio(16, 4), kvikio(32, 4)],
}


def measure(setting: Setting, arguments: list[str]) -> dict[str, float]:
    """One setting's figures, by row. A library that fails is reported, and left out."""
    script = Path(__file__).with_name("one_peer.py")
    command = [sys.executable, str(script), setting.library, *arguments]
    environment = os.environ | setting.environment
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=120, check=True
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as failure:
        detail = str(failure.stderr or failure).strip().splitlines()[-1]
        print(f"{setting.library} ({setting.label}) failed: {detail}", file=sys.stderr)
        return {}
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return figures


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    found: dict[tuple[str, str, bool], tuple[float, str]] = {}
    for setting in SETTINGS.get(sys.argv[1], []):
        for row, value in measure(setting, sys.argv[1:]).items():
            key = (row, setting.library, bool(setting.environment))
            found[key] = max(found.get(key, (0.0, "")), (value, setting.label))
    for (row, library, _), (value, label) in found.items():
        peer, own = f"{library} ({label})", library == OWN.library
        print(json.dumps({"id": row, "peer": peer, "value": value, "own": own}))


if __name__ == "__main__":
    main()
