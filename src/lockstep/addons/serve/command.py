"""Answer HTTP requests with a saved model or an ONNX export.

  lockstep serve run_dir=R [port=8000] [host=127.0.0.1] [max_inputs=256] [max_bytes=1000000]
                 [client_timeout_s=60] [request_log=true]
  curl localhost:8000/predict -d '{"inputs": ["Where is my parcel?"], "top_k": 3}'

POST /predict takes `inputs` and optionally `tasks`, `top_k` and `min_score`, and gives one {task: result} per input.
GET /health lists the tasks, or gives 503 if the GPU has failed. GET /metrics is for Prometheus. port=0 takes a free
port. A client has client_timeout_s to send its request, and again to read the answer. The server has no
passwords and no encryption, so put a proxy in front of it before you open it to other machines with host=0.0.0.0.
"""

import gc
import logging
import os
import socket
import sys
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from lockstep.addons.saved_runs import saved
from lockstep.addons.saved_runs.saved import SavedSettings, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.distributed.allocator import explaining_out_of_memory, reuse_freed_memory
from lockstep.distributed.launch import layout_of
from lockstep.errors import InputError
from lockstep.registry import require_extra
from lockstep.terminal import quiet_libraries

log = logging.getLogger(__name__)

BACKLOG = 2048  # connections that wait to be accepted
SWITCH_INTERVAL_S = 0.0002


class ServeSettings(SavedSettings):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, lt=2**16)] = 8000
    max_inputs: PositiveInt = 256
    max_bytes: PositiveInt = 1_000_000
    client_timeout_s: PositiveFloat = 60
    request_log: bool = True

    def used_keys(self) -> set[str]:
        return saved.DEVICE_KEYS | saved.SPEED_KEYS | saved.BATCH_KEYS | {"tasks.*.text"}


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, ServeSettings)
    require_extra("serve", "prometheus_client", "starlette", "uvicorn")
    from lockstep.addons.saved_runs.network import saved_network, suited_to_the_gpu
    from lockstep.addons.serve.connections import Server
    from lockstep.addons.serve.server import App, answering, device_fault
    from lockstep.distributed.gpus import card_of

    layout = layout_of(settings.changed(trainer={"devices": 1}) if settings.trainer.devices == "auto" else settings)
    if layout.world_size > 1 or settings.exact:
        key = "exact" if settings.exact else "trainer.devices"
        raise InputError(f"{key}: a server is one process on one device. Start one server for each device.")
    quiet_libraries()
    reuse_freed_memory()
    settings = suited_to_the_gpu(settings, replace(layout, card=card_of(layout.device) if layout.cuda else None))
    with explaining_out_of_memory():
        network, data = saved_network(settings, layout), settings.data
    tasks = {name: network.tasks[name] for name in sorted(settings.tasks)}
    batch_size = data.micro_batch_size or data.batch_size
    work = answering(network, batch_size, data.max_tokens, settings.trainer.precision)
    app = App(
        tasks,
        work,
        settings.max_inputs,
        settings.max_bytes,
        settings.request_log,
        partial(device_fault, network.device),
    )
    _keep_threads_responsive()
    with _listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
        log.info(f"Serving {', '.join(tasks)} at http://{host}:{listener.getsockname()[1]}")
        Server(app, listener, settings.client_timeout_s).run()
    return 0


def _keep_threads_responsive() -> None:
    """Keep the thread of a long request from holding up that of a short one."""
    # Each of a pass's hundreds of operators gives up the interpreter's lock, and by default waits 5 ms to get it back.
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    # With this on, all threads queue for one pool of the tokenizer's own, which a few long texts fill.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # a collection stops every thread, so it should not walk through all that the libraries have loaded


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise InputError(f"Cannot listen at host={host} port={port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms for an ACK
    return listener
