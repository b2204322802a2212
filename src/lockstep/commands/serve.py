"""Answer HTTP requests with a saved model or an ONNX export.

  lockstep serve run_dir=R [port=8000] [host=127.0.0.1] [max_inputs=256] [max_bytes=1000000]
  curl localhost:8000/predict -d '{"inputs": ["Where is my parcel?"], "top_k": 3}'

POST /predict takes `inputs` and optionally `tasks` and `top_k`, and gives one {task: result} per input.
GET /health lists the tasks. port=0 takes a free port. The server has no passwords and no encryption,
so put a proxy in front of it before you open it to other machines with host=0.0.0.0.
"""

import logging
import socket
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from lockstep.commands import saved
from lockstep.commands.saved import SavedSettings, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.distributed.allocator import reuse_freed_memory
from lockstep.distributed.launch import layout_of
from lockstep.errors import InputError
from lockstep.imports import require_extra
from lockstep.terminal import quiet_libraries

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024  # beyond them the answer is 503, which bounds the memory of requests that wait


class ServeSettings(SavedSettings):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, lt=2**16)] = 8000
    max_inputs: PositiveInt = 256
    max_bytes: PositiveInt = 1_000_000

    def used_keys(self) -> set[str]:
        return saved.DEVICE_KEYS | saved.SPEED_KEYS | saved.BATCH_KEYS | {"tasks.*.text"}


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, ServeSettings)
    require_extra("serve", "starlette", "uvicorn")
    import uvicorn

    from lockstep.commands.saved_network import saved_network
    from lockstep.predict.answering import Query, answer, encode
    from lockstep.predict.inputs import in_role
    from lockstep.predict.server import Options, make_app

    layout = layout_of(settings.changed(trainer={"devices": 1}) if settings.trainer.devices == "auto" else settings)
    if layout.world_size > 1 or settings.exact:
        key = "exact" if settings.exact else "trainer.devices"
        raise InputError(f"{key}: a server is one process on one device. Start one server for each device.")
    quiet_libraries()
    reuse_freed_memory()
    network, data = saved_network(settings, layout), settings.data
    tasks = {name: network.tasks[name] for name in sorted(settings.tasks)}
    limits = (data.micro_batch_size or data.batch_size, data.micro_batch_tokens)

    def work(queries: list[Query], options: Options) -> list[Any]:
        inputs = encode(in_role(tasks, options.role), queries)
        return answer(network, inputs, options.top_k, *limits, settings.trainer.precision)

    app = make_app(tasks, work, settings.max_inputs, settings.max_bytes)
    with _listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
        log.info(f"Serving {', '.join(tasks)} at http://{host}:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", limit_concurrency=MAX_CONNECTIONS)).run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen at host={host} port={port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms for an ACK
    return listener
