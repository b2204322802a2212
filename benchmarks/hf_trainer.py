"""The other side of `speed.py`: the real `transformers.Trainer`, on one encoder with a head per task."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding, Trainer, TrainerCallback, TrainingArguments

from lockstep.distributed.allocator import reuse_freed_memory


class MultiTask(nn.Module):
    def __init__(self, encoder: str, outputs: list[int], compiled: bool) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder, dtype=torch.float32)
        self.dropout = nn.Dropout(0.1)
        self.heads = nn.ModuleList(nn.Linear(self.encoder.config.hidden_size, size) for size in outputs)
        if compiled:  # the encoder alone, or every change of task would compile again
            self.encoder.compile(dynamic=True)

    def forward(self, task: int, labels: torch.Tensor, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        output = self.encoder(**inputs)
        pooled = output.pooler_output if "pooler_output" in output else output.last_hidden_state[:, 0]
        logits = self.heads[task](self.dropout(pooled)).float()
        if logits.shape[1] == 1:
            return {"loss": nn.functional.mse_loss(logits[:, 0], labels.float())}
        return {"loss": nn.functional.cross_entropy(logits, labels.long())}


class Clock(TrainerCallback):
    def __init__(self, steps: set[int]) -> None:
        self.steps, self.times = steps, []

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step in self.steps:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def main(job: dict) -> None:
    if job["tuned"] and not torch.cuda.is_available():
        reuse_freed_memory()
    pad = DataCollatorWithPadding(AutoTokenizer.from_pretrained(job["encoder"]))
    batches, warm = job["batches"], job["warm"]
    clock = Clock({warm, len(batches)})
    arguments = TrainingArguments(
        job["folder"],
        max_steps=len(batches),
        per_device_train_batch_size=1,  # one item is one task's whole batch, tokenised beforehand
        train_sampling_strategy="sequential",
        bf16=job["bf16"],
        optim="adamw_torch_fused",
        dataloader_num_workers=2 * torch.cuda.is_available(),
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(
        MultiTask(job["encoder"], job["outputs"], job["compiled"]),
        arguments,
        train_dataset=batches,
        data_collator=lambda items: {"task": items[0]["task"], **pad(items[0]["rows"])},
        callbacks=[clock],
    ).train()
    lengths = [[len(row["input_ids"]) for row in batch["rows"]] for batch in batches[warm:]]
    result = {
        "seconds": clock.times[1] - clock.times[0],
        "tokens": sum(map(sum, lengths)),
        "computed": sum(len(batch) * max(batch) for batch in lengths),
    }
    Path(job["folder"], "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
