"""A job that torchrun restarts whenever a node joins or is lost. Each restart is an ordinary resume.

torchrun restarts the ranks only when one of them fails or a node joins. So a rank must fail, and soon, when another
node has gone silent.
"""

import errno
import os
import socket
import threading
from datetime import timedelta
from typing import Any

from lockstep.distributed.layout import Layout, env_number, restartable
from lockstep.distributed.processes import leave, say
from lockstep.errors import InputError, LockstepError

OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
PORT_KEY = "lockstep/port"
MEET_S = 180  # torchrun starts all ranks at once, so they differ only in how long their imports take
SILENT_SHARE = 0.1  # of `timeout_s`, after which a node that does not answer counts as lost
LEAST_SILENT_S = 3


def check_torchrun() -> None:
    """Refuse a way of calling torchrun that would hang."""
    if restartable() and os.environ.get(OWN_STORE) != "1":
        raise InputError(
            f"With --max-restarts, torchrun hangs when a node joins, unless {OWN_STORE}=1 is in its environment. "
            "Set that on every node, as scripts/elastic.sh does."
        )
    nodes, here, ranks = map(env_number, ("GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    if nodes and nodes * here != ranks:
        raise InputError(
            f"This node has {here} of the {ranks} ranks on {nodes} nodes. Give all the same --nproc-per-node."
        )


def meet(layout: Layout, timeout_s: float) -> Any:
    """The store in which the ranks have met. From now on, this process ends if another node goes silent."""
    import torch.distributed as dist

    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=MEET_S)))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # With a fixed list of nodes, torchrun keeps one store, in which the last attempt has left its addresses.
            store = dist.PrefixStore(f"attempt {env_number('TORCHELASTIC_RESTART_COUNT')}", store)
        connections = _connections(layout, store) if layout.nodes > 1 else []
    except (dist.DistError, OSError) as error:
        raise LockstepError(
            f"The ranks did not all meet at {layout.address}. A node has failed, or cannot reach that name, "
            f"which torchrun's --local-addr sets. ({str(error).splitlines()[0]})"
        ) from None
    silent_s = max(LEAST_SILENT_S, round(timeout_s * SILENT_SHARE))
    for connection in connections:
        _keep_alive(connection, silent_s)
        address = connection.getpeername()[0].removeprefix("::ffff:")
        threading.Thread(target=_watch, args=(connection, address, layout.rank, silent_s), daemon=True).start()
    return store


def _connections(layout: Layout, store: Any) -> list[socket.socket]:
    """One between rank 0 and each other rank. They carry no data."""
    if layout.rank:
        return [socket.create_connection((layout.address, int(store.get(PORT_KEY))), MEET_S)]
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=layout.world_size, dualstack_ipv6=both) as server:
        server.settimeout(MEET_S)
        store.set(PORT_KEY, str(server.getsockname()[1]))
        return [server.accept()[0] for _ in range(layout.world_size - 1)]


def _keep_alive(connection: socket.socket, silent_s: int) -> None:
    """The kernels send these probes and answer them, so a rank that is only busy never seems lost."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(1000 * silent_s, 2**31 - 1))


def _watch(connection: socket.socket, address: str, rank: int, silent_s: int) -> None:
    """If the other process ends, the connection closes, and the next collective reports that."""
    connection.settimeout(None)
    try:
        with connection:
            connection.recv(1)
    except OSError as error:
        if error.errno in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH):
            say(f"Rank {rank} has had no answer from the node {address} for {silent_s} s, and stops.")
            leave(1)
