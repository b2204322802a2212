"""A callback that writes a table of where a step's time goes, by kernel. On a CPU, it is by torch operator."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.profiler import DeviceType, ProfilerActivity, profile


class KernelProfile(Callback):
    """Profiles the run's last `steps`, and writes the mean step's longest `rows` to `output` as Markdown."""

    def __init__(self, output: str, steps: int = 10, rows: int = 25) -> None:
        self.output, self.steps, self.rows = Path(output), steps, rows

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps - self.steps:
            self.on_gpu = module.device.type == "cuda"
            self.profile = profile(activities=[ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU])
            self.profile.start()
            self.start = self._now()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            microseconds = (self._now() - self.start) * 1e6
            self.profile.stop()
            self.output.write_text("\n".join(self._table(microseconds)))

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _table(self, whole: float) -> list[str]:
        events = self.profile.key_averages()
        if self.on_gpu:
            spent = [(e.self_device_time_total, e.count, e.key) for e in events if e.device_type == DeviceType.CUDA]
        else:
            spent = [(e.self_cpu_time_total, e.count, e.key) for e in events]
        spent.sort(reverse=True)
        shown, rest = spent[: self.rows], spent[self.rows :]
        shown.append((sum(each[0] for each in rest), sum(each[1] for each in rest), "all other kernels"))
        shown.append((whole - sum(each[0] for each in spent), 0, "no kernel: the host's own work"))
        lines = ["| Kernel | Launches per step | Microseconds per step | Share |", "| --- | ---: | ---: | ---: |"]
        for microseconds, launches, name in shown:
            cells = f"{launches / self.steps:.0f} | {microseconds / self.steps:,.0f} | {microseconds / whole:.1%}"
            lines.append(f"| {name[:70].replace('|', '/')} | {cells} |")
        return lines
