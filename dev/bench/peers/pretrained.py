#!/usr/bin/env python3
"""Times what users of transformers wait for, beside the stock way: pretrained.py FOLDER [PART]...

The parts are save, trainer, cpu and cast. On a GPU the model is a Llama of 4.45 GB. With none it has
one layer, which is 0.96 GB.
"""

import gc
import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import hipfile_rs
import torch
import transformers
from job import DEVICE, MIB, sync, synchronize
from side_by_side import LAYERS, llama, medians, report, timed

Hook = Callable[[], AbstractContextManager[Any]]
OURS: Hook = hipfile_rs.transformers.enable
STOCK: Hook = nullcontext

# The disk's own rate is that of this many threads, each of which writes this much at once.
WRITERS = 4
WRITE_BYTES = 8 * MIB

# With the optimizer's state, each is three times the model's size.
CHECKPOINTS = 2


class Pauses(transformers.TrainerCallback):  # type: ignore[misc]
    """Times each pause between two steps. A step lasts until the last checkpoint is there."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._paused_at = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No step follows the last, so its pause would not be timed.
        control.should_save = state.global_step < args.max_steps
        synchronize()
        self._paused_at = time.perf_counter()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step > 0:
            synchronize()
            self.seconds.append(time.perf_counter() - self._paused_at)
            print(f"a pause of {self.seconds[-1]:.3f} s", file=sys.stderr)
            while not Path(args.output_dir, f"checkpoint-{state.global_step}").exists():
                time.sleep(0.01)
            os.sync()


class Bench:
    def __init__(self, folder: Path) -> None:
        has_gpu = torch.cuda.is_available()
        self.device = DEVICE if has_gpu else "cpu"
        self.folder = folder
        self.model = llama(LAYERS if has_gpu else 1, self.device)
        self.model.save_pretrained(folder / "model")
        self.path = folder / "model/model.safetensors"
        sync(self.path)
        self.size = self.path.stat().st_size

    def check_and_clear(self, model: Any) -> None:
        """Clears it too, since the allocator keeps bytes that a later load could pass off."""
        found = model.state_dict()
        for name, saved in self.model.state_dict().items():
            if not torch.equal(found[name].to(saved.device), saved.to(found[name].dtype)):
                raise ValueError(f"WRONG BYTES in {name}")
            found[name].zero_()

    def disk_seconds(self) -> float:
        path = self.folder / "plain"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        block = mmap.mmap(-1, WRITE_BYTES, mmap.MAP_PRIVATE)
        block.madvise(mmap.MADV_HUGEPAGE)
        block.write(os.urandom(WRITE_BYTES))
        offsets = range(0, self.size, WRITE_BYTES)
        os.posix_fallocate(file, 0, len(offsets) * WRITE_BYTES)

        def write() -> None:
            with ThreadPoolExecutor(WRITERS) as threads:
                list(threads.map(partial(os.pwrite, file, block), offsets))
            os.fsync(file)

        seconds, _ = timed(write)
        os.close(file)
        path.unlink()
        os.sync()
        return seconds

    def save(self) -> None:
        copy = self.folder / "copy"

        def save_and_sync() -> None:
            self.model.save_pretrained(copy)
            sync(copy / self.path.name)

        def until_durable(hook: Hook) -> float:
            with hook():
                seconds, _ = timed(save_and_sync)
            self.check_and_clear(type(self.model).from_pretrained(copy))
            shutil.rmtree(copy)
            os.sync()
            return seconds

        seconds = medians(
            ours=partial(until_durable, OURS),
            stock=partial(until_durable, STOCK),
            disk=self.disk_seconds,
        )
        report("save_pretrained, until durable", seconds.pop("ours"), seconds)

    def trainer(self) -> None:
        def pauses(enable: Callable[[Any], AbstractContextManager[Any]]) -> list[float]:
            steps, callback = CHECKPOINTS + 1, Pauses()
            rows = [{"input_ids": it, "labels": it} for it in torch.randint(512, (steps, 2))]
            arguments = transformers.TrainingArguments(
                str(self.folder / "run"),
                max_steps=steps,
                per_device_train_batch_size=1,
                save_steps=1,
                save_total_limit=1,
                disable_tqdm=True,
            )
            model = type(self.model).from_pretrained(self.path.parent, device_map=self.device)
            trainer = transformers.Trainer(
                model, arguments, train_dataset=rows, callbacks=[callback]
            )
            with enable(trainer):
                trainer.train()
            shutil.rmtree(self.folder / "run")
            return callback.seconds

        ours, stock = pauses(hipfile_rs.transformers.enable_trainer), pauses(nullcontext)
        report("Trainer, the first checkpoint's pause", ours[0], {"stock": stock[0]})
        report("Trainer, the second one's", ours[1], {"stock": stock[1]})

    def load_seconds(self, hook: Hook, then: Callable[[Any], Any], **options: Any) -> float:
        load = partial(type(self.model).from_pretrained, self.path.parent, **options)
        with hook():
            seconds, model = timed(lambda: then(load()))
        self.check_and_clear(model)
        return seconds

    def cpu(self) -> None:
        """Stock only maps the file, so the clock runs until the weights have been used."""

        def use(model: Any) -> Any:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(self.device, copy=True)
            return model

        def cold(hook: Hook) -> float:
            # Pages that an earlier model still maps could not be evicted.
            gc.collect()
            with open(self.path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return self.load_seconds(hook, use)

        cached = partial(self.load_seconds, then=use)
        for state, load in (("cold", cold), ("cached", cached)):
            seconds = medians(ours=partial(load, OURS), stock=partial(load, STOCK))
            report(f"from_pretrained to the CPU and on, {state}", seconds.pop("ours"), seconds)

    def cast(self) -> None:
        if self.device != DEVICE:
            print("A change of type is only timed on a GPU.")
            return
        load = partial(self.load_seconds, then=lambda model: model, device_map=self.device)
        for dtype in (torch.float16, torch.float32):
            seconds = medians(
                ours=partial(load, OURS, dtype=dtype),
                stock=partial(load, STOCK, dtype=dtype),
                ours_with_no_cast=partial(load, OURS),
            )
            report(f"from_pretrained as {dtype}", seconds.pop("ours"), seconds)


def main() -> None:
    parts = {"save": Bench.save, "trainer": Bench.trainer, "cpu": Bench.cpu, "cast": Bench.cast}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        bench = Bench(Path(folder))
        machine = torch.cuda.get_device_name() if bench.device == DEVICE else "No GPU"
        print(f"{machine}, {bench.size / 1e9:.2f} GB; medians")
        for name in sys.argv[2:] or parts:
            parts[name](bench)


if __name__ == "__main__":
    main()
