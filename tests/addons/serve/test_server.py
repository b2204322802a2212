"""`lockstep serve`, through real HTTP on loopback, and its batching."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import lockstep as package
from lockstep.addons.serve.batcher import Batcher
from tests.support import corpus, search
from tests.support.results import approximately
from tests.support.serving import ask, serving

pytestmark = pytest.mark.addon("raw_text")  # the model has a tagger


@pytest.fixture(scope="module")
def port(lockstep, trained):
    with serving(lockstep, trained) as found:
        yield found


@pytest.mark.serve
def test_sixteen_clients_get_the_answers_that_one_gets(port, trained):
    model, texts = package.load(trained.dir), [row["text"] for row in corpus.rows("colour", "val")]
    bodies = [{"inputs": texts[start : start + 1 + start % 4]} for start in range(len(texts))]
    bodies += [{"inputs": [[text, "red"], {"a": "old", "b": text}], "tasks": ["pair"], "top_k": 1} for text in texts]
    bodies += [{"inputs": texts[:5], "min_score": least} for least in (0.5, 0.9, 1)]
    bodies += [{"inputs": []}, {"inputs": ["", "red", None, " "]}]
    alone = [ask(port, body) for body in bodies]
    assert [list(each) for each in alone] == approximately([[200, model.predict_all(**body)] for body in bodies])
    bodies.insert(0, {"inputs": [7]})
    alone.insert(0, ask(port, bodies[0]))
    with ThreadPoolExecutor(16) as pool:
        together = pool.map(lambda body: list(ask(port, body)), bodies * 3)
        assert list(together) == approximately([list(each) for each in alone] * 3)
    status, health = ask(port, None, "GET", "/health")
    assert status == 200 and {name: task["labels"] for name, task in health["tasks"].items()} == model.tasks


@pytest.mark.serve
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        pytest.param(b"{'inputs': 1}", 400, "not valid JSON", id="quotes"),
        pytest.param(b"\xff\x00a", 400, "not valid JSON", id="bytes"),
        pytest.param(b"[" * 4000, 400, "not valid JSON", id="deep"),
        pytest.param(b'["a"]', 422, "must be an object", id="list"),
        ({"input": ["a"]}, 422, "Did you mean 'inputs'"),
        ({"inputs": "a"}, 422, "inputs is 'a'"),
        ({"inputs": ["a", 7]}, 422, "Input 2 fits no task"),
        ({"inputs": ["\ud800"]}, 422, "not valid Unicode"),
        ({"inputs": [{"text": {"a": 1}}]}, 422, "expected one value"),
        ({"inputs": ["a"], "tasks": ["color"]}, 422, "Did you mean 'colour'"),
        ({"inputs": ["a"], "tasks": ["pair"]}, 422, "takes a pair"),
        ({"inputs": ["a"], "tasks": []}, 422, "tasks is empty"),
        ({"inputs": ["a"], "top_k": 0}, 422, "top_k is 0"),
        ({"inputs": ["a"] * 21}, 413, "max_inputs is 20"),
        ({"inputs": ["a" * 5_000_000]}, 413, "max_bytes is 5,000"),
        pytest.param([b" " * 3000] * 2, 413, "max_bytes is 5,000", id="chunked"),
    ],
)
def test_bad_or_oversized_input_gets_a_4xx_with_the_cause(port, body, status, cause):
    found, content = ask(port, body)
    assert found == status and cause in content["error"]
    assert ask(port, {"inputs": ["a"]})[0] == 200


@pytest.mark.serve
def test_a_port_that_is_in_use_is_named(lockstep, trained, port):
    output = lockstep.run("serve", f"port={port}", run_dir=trained.dir, ok=False).output
    assert f"Cannot listen at host=127.0.0.1 port={port}" in output and "Traceback" not in output


def test_waiting_requests_join_one_batch_and_a_fault_stays_with_its_request():
    batches = []

    def work(queries, top_k, before_pass):
        batches.append(queries)
        return [(12 // query, top_k) for query in queries]

    async def send(*requests):
        batcher = Batcher(work, max_inputs=4)
        return await asyncio.gather(*(batcher.submit(*each, size=10) for each in requests), return_exceptions=True)

    results = asyncio.run(send(([1, 2], None), ([3], 5), ([4, 6], None), ([12], None)))
    assert results == [[(12, None), (6, None)], [(4, 5)], [(3, None), (2, None)], [(1, None)]]
    assert batches == [[1, 2, 4, 6], [3], [12]]
    good, bad = asyncio.run(send(([1], None), ([0], None)))
    assert good == [(12, None)] and isinstance(bad, ZeroDivisionError)


@pytest.mark.addon("search")
@pytest.mark.serve
def test_it_embeds_in_either_role_and_ranks(lockstep):
    run = lockstep.train(search.write(lockstep.home), "trainer.max_steps=3")
    bodies = [{"inputs": ["red"]}, {"inputs": ["red"], "role": "passage"}, {"inputs": [["red", ["a cat", "oslo"]]]}]
    with serving(lockstep, run) as port:
        found = [ask(port, body)[1] for body in bodies]
        assert ask(port, {"inputs": ["red"], "role": "document"})[0] == 422
    assert found == approximately([package.load(run.dir).predict_all(**body) for body in bodies])
    assert found[0] != found[1] and len(found[2][0]["rerank"]["relevance"]) == 2
