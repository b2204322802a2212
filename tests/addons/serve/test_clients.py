"""The server beside long requests, clients that leave or stall, and a lack of file descriptors. Its log and metrics."""

import asyncio
import json
import logging
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import torch

import lockstep as package
from lockstep.addons.serve.batcher import Batcher
from tests.support.commands import LIMIT_S, wait_for
from tests.support.results import approximately
from tests.support.serving import ask

pytestmark = [pytest.mark.serve, pytest.mark.addon("raw_text")]  # the model has a tagger

SHORT = {"inputs": ["a red cat"], "tasks": ["places"]}
MEDIUM = {"inputs": ["a red cat " * 300], "tasks": ["places"]}
LONG = {"inputs": ["near new paris " * 1500], "tasks": ["places"]}  # many passes
STALLED_UPLOAD = b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"


@pytest.fixture
def model(trained):
    return package.load(trained.dir)


@contextmanager
def serving(model, work=None, client_timeout_s=LIMIT_S, **options):
    """Yields a server that runs in a thread of this process, and its port."""
    from lockstep.addons.serve.connections import Server
    from lockstep.addons.serve.server import App, answering

    app = App(model.network.tasks, work or answering(model.network, 32, 512, "32-true"), 20, 10**6, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(app, listener, client_timeout_s)
        (thread := threading.Thread(target=server.run, daemon=True)).start()
        try:
            yield server, listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(LIMIT_S)
    assert not thread.is_alive()


class Gate:
    """Wraps a function, and holds its first call until `opened` is set."""

    def __init__(self, function):
        self.function, self.calls = function, 0
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *args):
        self.calls += 1
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(LIMIT_S)
        return self.function(*args)


def gate_at(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, gate := Gate(getattr(owner, name)))
    return gate


def connect(port, content=b""):
    client = socket.create_connection(("127.0.0.1", port), timeout=LIMIT_S)
    client.sendall(content)
    return client


def post(body):
    content = json.dumps(body).encode()
    return b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content)


def metric(port, name, **labels):
    from prometheus_client.parser import text_string_to_metric_families

    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
        samples = [each for kind in text_string_to_metric_families(response.read().decode()) for each in kind.samples]
    return sum(each.value for each in samples if (each.name, each.labels) == (f"lockstep_{name}", labels))


@pytest.mark.parametrize("stage", ["tokenising", "a pass", "decoding"])
def test_shorter_requests_are_answered_while_a_long_one_is_held_at_any_stage(model, monkeypatch, stage):
    expected = [[200, model.predict_all(**body)] for body in (SHORT, MEDIUM, LONG)]
    task = model.network.tasks["places"]
    places = {"tokenising": (task, "encode"), "a pass": (model.network, "forward_each"), "decoding": (task, "decode")}
    gate = gate_at(monkeypatch, *places[stage])
    with serving(model) as (_, port), ThreadPoolExecutor() as pool:
        long = pool.submit(ask, port, LONG)
        assert gate.reached.wait(LIMIT_S)
        answers = [ask(port, SHORT), ask(port, MEDIUM)]
        assert not long.done()
        gate.opened.set()
        assert list(map(list, [*answers, long.result()])) == approximately(expected)


def test_a_request_whose_client_has_left_is_not_begun_or_stops_at_its_next_pass(model, monkeypatch):
    passes = gate_at(monkeypatch, model.network, "forward_each")
    with serving(model) as (_, port):
        with ExitStack() as clients:
            for _ in range(3):
                clients.enter_context(connect(port, post(LONG)))
            assert passes.reached.wait(LIMIT_S)
        wait_for(lambda: metric(port, "requests_total", path="/predict", status="499") == 3, "the clients to leave")
        passes.opened.set()
        in_the_same_lane = {"inputs": ["red" + " " * len(LONG["inputs"][0])], "tasks": ["colour"]}
        assert ask(port, in_the_same_lane)[0] == 200
        assert passes.calls == metric(port, "batch_inputs_count") == 2


def test_a_batch_goes_on_for_the_requests_that_are_left():
    def work(queries, options, before_pass):
        before_pass()
        return queries

    async def send(gate):
        batcher = Batcher(gate, max_inputs=4)
        leaving, staying = (batcher.submit([number], None, size=10) for number in (1, 2))
        await asyncio.to_thread(gate.reached.wait)
        leaving.cancel()
        gate.opened.set()
        return await staying, gate.calls

    assert asyncio.run(send(Gate(work))) == ([2], 1)


def test_stalled_clients_are_dropped_but_not_one_that_waits_for_its_answer(model, monkeypatch):
    gate = gate_at(monkeypatch, model.network, "forward_each")
    with serving(model) as (server, port), ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, port, SHORT)
        assert gate.reached.wait(LIMIT_S)
        with connect(port) as silent, connect(port, STALLED_UPLOAD) as stalled:
            wait_for(lambda: metric(port, "requests_in_progress", path="/predict") == 2, "the upload to begin")
            server.client_timeout_s = 0.01
            assert silent.recv(1) == stalled.recv(1) == b""
        server.client_timeout_s = LIMIT_S
        gate.opened.set()
        assert waiting.result()[0] == 200


def test_a_stopping_server_drops_a_client_that_does_not_read_and_answers_what_it_has_begun(model, monkeypatch):
    monkeypatch.setattr("lockstep.addons.serve.connections.HURRIED_TIMEOUT_S", 0.2)
    gate = Gate(lambda *_: [{"places": {}}])

    def work(queries, options, before_pass):
        return [{"colour": {"prediction": "a" * 30_000_000}}] if "colour" in queries[0] else gate()

    with ExitStack() as clients, serving(model, work) as (server, port):
        not_reading = clients.enter_context(connect(port, post({"inputs": ["red"], "tasks": ["colour"]})))
        assert not_reading.recv(12) == b"HTTP/1.1 200"
        waiting = clients.enter_context(connect(port, post(SHORT)))
        assert gate.reached.wait(LIMIT_S)
        server.should_exit = True
        wait_for(lambda: len(server.server_state.connections) == 1, "the client that does not read to be dropped")
        gate.opened.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_it_outlasts_a_lack_of_file_descriptors_and_sigterm_ends_it_despite_a_stalled_upload(lockstep, trained):
    server = lockstep.start("serve", "port=0", f"client_timeout_s={10 * LIMIT_S}", run_dir=trained.dir)
    with ExitStack() as clients:
        clients.callback(lambda: server.poll() is not None or os.kill(server.pid, signal.SIGKILL))
        wait_for(lambda: "Serving" in server.output or server.poll() is not None, "the server to start")
        port = int(re.search(r"at http://127\.0\.0\.1:(\d+)\n", server.output)[1])
        assert metric(port, "batch_inputs_count") == 0
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 20,) * 2)
        for _ in range(30):
            clients.enter_context(connect(port))
        wait_for(lambda: "cannot accept" in server.output, "the file descriptors to run out")
        assert ask(port, SHORT)[0] == 200  # though none of those clients has left

        clients.enter_context(connect(port, STALLED_UPLOAD))
        wait_for(lambda: metric(port, "requests_in_progress", path="/predict") == 1, "the upload to begin")
        os.kill(server.pid, signal.SIGTERM)
        assert server.finish(ok=False).code == 128 + signal.SIGTERM
    _, *others = [line for line in server.output.splitlines() if not line.startswith("time=")]
    assert len(others) == 1 and "Too many open files" in others[0]
    assert server.output.count("path=/predict status=200") == server.output.count("path=/predict status=499") == 1


@pytest.mark.addon("multilabel")
def test_the_log_and_the_metrics_count_each_request_and_hold_no_text_of_a_client(model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "lockstep")
    forged = "secret\ntime=1 status=200"
    monkeypatch.setattr(model.network.tasks["colours"], "decode", lambda *_: int(forged))
    head = b"SECRET /secret%0Atime=1?secret HTTP/1.1\r\nHost: secret\r\nX-Forwarded-For: secret\r\n\r\n"
    answered = {"inputs": [forged, ""], "tasks": ["colour"]}
    with serving(model) as (_, port):
        assert ask(port, answered, path="/predict?secret")[0] == 200
        assert ask(port, {"inputs": ["a"], "tasks": [forged]})[0] == 422
        status, failure = ask(port, {"inputs": ["a"], "tasks": ["colours"]})
        assert status == 500 and "secret" in failure["error"]
        with connect(port, head) as client:
            assert client.recv(12) == b"HTTP/1.1 404"
        for path, status in [("/predict", "200"), ("/predict", "422"), ("/predict", "500"), ("other", "404")]:
            assert metric(port, "requests_total", path=path, status=status) == 1
        assert metric(port, "request_duration_seconds_count", path="/predict") == 3
        assert [metric(port, name, task="colour") for name in ("results_total", "empty_results_total")] == [2, 1]
    assert "secret" not in caplog.text.lower() and "A request failed with ValueError" in caplog.text
    form = r"time=\S+ client=127\.0\.0\.1 method=(\S+) path=(\S+) status=(\d+) bytes=(\d+) inputs=(\d+) ms=[\d.]+"
    lines = [re.fullmatch(form, line).groups() for line in caplog.messages if line.startswith("time=")]
    assert lines[0] == ("POST", "/predict", "200", str(len(json.dumps(answered))), "2")
    assert [line[2] for line in lines[1:3]] == ["422", "500"] and lines[3] == ("other", "other", "404", "0", "0")


def test_a_lack_of_memory_fails_one_request_and_a_fatal_cuda_error_fails_the_health_check(model, monkeypatch, caplog):
    from lockstep.addons.serve.server import device_fault

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def broken():
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nCompile with ...")

    stream = SimpleNamespace(query=lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(model.network, "forward_each", full)
    with serving(model, fault=lambda: device_fault(torch.device("cuda"))) as (_, port):
        status, failure = ask(port, LONG)
        assert status == 500 and "data.micro_batch_tokens is 512: lower it to" in failure["error"]
        assert "out of memory" in caplog.text and "File " not in caplog.text
        assert ask(port, None, "GET", "/health")[1]["status"] == "ok"
        stream.query = broken
        status, health = ask(port, None, "GET", "/health")
        assert (status, health["status"]) == (503, "failed") and "illegal memory access" in health["error"]
