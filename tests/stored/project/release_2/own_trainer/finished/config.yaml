batch_size: 7
content of tasks.colour.train: e129cc85d8fd6df9ba9d99ff3a562af820a7d48c3ecc4aa48da4a606fc3e2d14
content of tasks.colour.val: f002cd2d0667d88b9914aa7ccea83eabc818e1e5c08ade0a8c7b93e1c1b2aa8a
content of tasks.places.train: 1144d8295acf5a552d87a04bed9ec57b7c047f1d8738aa224625253e52033156
content of the encoder: 0fa834b0
content of the tokenizer: 2aa1f5272398a1c5
dropout: hidden
exact: null
freeze: false
gradient_clip_val: null
head_lr_factor: 30.0
lora_alpha: 8.0
lora_rank: null
lr: 0.0005
optimizer: torch.optim.AdamW
optimizer_args: {}
protection_weight: 1.0
schedule: linear
seed: 0
steps: 10
tasks:
- colour
- places
warmup: 0.1
weight_decay: 0.01
