"""Start `lockstep serve` on loopback, and ask it."""

import json
import os
import re
import signal
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from tests.support.commands import wait_for


@contextmanager
def serving(lockstep, run):
    server = lockstep.start("serve", "port=0", "max_inputs=20", "max_bytes=5000", run_dir=run.dir)
    try:
        wait_for(lambda: "Serving" in server.output or server.poll() is not None, "the server to start")
        found = re.search(r"at http://127\.0\.0\.1:(\d+)\n", server.output)
        assert found, server.output
        yield int(found[1])
    finally:
        if server.poll() is None:
            os.kill(server.pid, signal.SIGTERM)
    assert server.finish(ok=False).code == 128 + signal.SIGTERM and "Traceback" not in server.output


def ask(port, body, method="POST", path="/predict"):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
