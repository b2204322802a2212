name: ddp_spawn
