from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dvfsd.base.errors import DvfsdError
from dvfsd.config.records import Latency
from dvfsd.servers import page as module
from dvfsd.servers.page import PageParser
from testbed.pages import sglang, vllm

REAL_PAGES = Path(__file__).parents[1] / "data" / "pages"
NEW_NAME = "inter_token_latency_seconds"
OLD_NAME = "time_per_output_token_seconds"


def parse_page(body):
    (section,) = PageParser().parse([body])
    return section


def total(values):
    return sum(values.values())


def means(section):
    return {latency: timing.seconds / timing.count for (latency, _), timing in section.timings.items()}


@pytest.mark.parametrize(
    ("title", "engine"),
    [
        ("vLLM", vllm()),
        ("vLLM", vllm(OLD_NAME)),
        ("SGLang", sglang()),
        ("SGLang", sglang(OLD_NAME, prefix="sglang_")),
    ],
)
def test_an_engine_is_known_by_its_page(title, engine):
    engine.serve(0.2, 0.01, tokens=11)
    engine.serve(0.4, 0.04, tokens=6)
    engine.waiting.labels("a model", "0").set(3)
    page = parse_page(engine.render())
    assert (page.engine.name, total(page.tokens), total(page.waiting)) == (title, 17, 3)
    assert means(page) == pytest.approx({Latency.TIME_PER_TOKEN: 0.02, Latency.TIME_TO_FIRST_TOKEN: 0.3})


def test_a_version_with_both_names_is_counted_once():
    new, old = vllm(), vllm(OLD_NAME)
    for engine in (new, old):
        engine.serve(0.2, 0.01, tokens=11)
    old_lines = [line for line in old.render().splitlines(True) if f"vllm:{OLD_NAME}".encode() in line]
    assert parse_page(new.render() + b"".join(old_lines)) == parse_page(new.render())


@pytest.mark.parametrize(("engine", "waiting"), [(vllm(), 6), (sglang(), 3)])
def test_data_parallel_engines_add_up_and_tensor_parallel_ranks_do_not(engine, waiting):
    for rank in "01":
        engine.waiting.labels("a model", rank).set(3)
    assert total(parse_page(engine.render()).waiting) == waiting


def test_the_real_pages_of_llama_cpp():
    busy, after = (
        parse_page((REAL_PAGES / f"llamacpp-b9222-{n}.prom").read_bytes()) for n in ("busy", "after")
    )
    assert (busy.engine.name, total(busy.waiting), total(busy.tokens)) == ("llama.cpp", 1, 0)
    assert (total(busy.running), total(busy.steps)) == (2, 280)
    assert means(after) == pytest.approx({Latency.TIME_PER_TOKEN: 0.01}, rel=0.01)


@pytest.mark.parametrize(
    ("name", "prefix", "tokens", "per_token", "running"),
    [
        ("TensorRT-LLM", "trtllm_", "generation_tokens_total", OLD_NAME, "num_requests_running"),
        ("NIM", "", "generation_tokens_total", OLD_NAME, "num_requests_running"),
        ("vLLM on Ray Serve", "ray_vllm:", "generation_tokens_total", OLD_NAME, "num_requests_running"),
        ("vLLM on Ray Serve", "ray_vllm_", "generation_tokens_total", NEW_NAME, "num_requests_running"),
        ("Dynamo", "dynamo_frontend_", "output_tokens_total", NEW_NAME, "active_requests"),
        (
            "TGI",
            "tgi_",
            "request_generated_tokens_sum",
            "request_mean_time_per_token_duration",
            "batch_current_size",
        ),
    ],
)
def test_the_other_engines_are_known_by_their_names(name, prefix, tokens, per_token, running):
    values = {tokens: 90, f"{per_token}_sum": 2, f"{per_token}_count": 80, running: 4}
    lines = (f'{prefix}{metric}{{model="a"}} {value}\n' for metric, value in values.items())
    page = parse_page("".join(["process_open_fds 9\n", *lines]).encode())
    assert (page.engine.name, total(page.tokens), total(page.running)) == (name, 90, 4)
    assert means(page) == {Latency.TIME_PER_TOKEN: 0.025}


def test_a_queue_that_is_given_whole_and_by_priority_is_counted_once():
    body = "".join(f'sglang:num_queue_reqs{{priority="{key}"}} {n}\n' for key, n in [("", 3), (0, 1), (5, 2)])
    assert list(parse_page(body.encode()).waiting.values()) == [3]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_where_a_page_is_cut_into_pieces_makes_no_difference(size):
    body = (REAL_PAGES / "llamacpp-b9222-after.prom").read_bytes().rstrip()
    assert PageParser().parse(body[at : at + size] for at in range(0, len(body), size)) == [parse_page(body)]


def test_each_of_64_servers_has_its_labels_parsed_once(monkeypatch):
    pages = {PageParser(): b'vllm:num_requests_waiting{model_name="%d"} 1' % n for n in range(64)}
    first = [parser.parse([page]) for parser, page in pages.items()]
    monkeypatch.setattr(module, "text_string_to_metric_families", None)
    assert [parser.parse([page]) for parser, page in pages.items()] == first


def test_line_ends_and_odd_labels_make_no_difference():
    engine = vllm()
    engine.serve(0.2, 0.01, tokens=11, labels=('a "} 9\nvllm:num_requests_waiting 7', "é"))
    page = parse_page(engine.render())
    assert (total(page.tokens), total(page.waiting)) == (11, 0)
    assert parse_page(engine.render().replace(b"\n", b"\r\n")) == page


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "no engine that dvfsd knows.*SGLang with --enable-metrics"),
        (b"<html>vllm: hello</html>", "no engine that dvfsd knows"),
        (b"python_gc_objects_collected_total 3\n", "vLLM without --disable-log-stats"),
        (b"vllm:num_requests_waiting many\n", "not in Prometheus's text format"),
        (b"vllm:num_requests_waiting NaN\n", "num_requests_waiting as nan"),
        (b"vllm:generation_tokens_total -1\n", "cannot be"),
        (b"vllm:generation_tokens_total 1e308\n", "cannot be"),
        (b'vllm:num_requests_waiting{engine="0"} 1\n' * 20_000, "limit of 512 KiB"),
        (
            b"".join(b'vllm:num_requests_waiting{engine="%d"} 1\n' % n for n in range(300)),
            "256 sets of labels",
        ),
        (b'[{"iter": 3}]', "TensorRT-LLM's path is /prometheus/metrics"),
    ],
    ids=range(10),
)
def test_a_page_that_cannot_be_used_gets_its_cause(body, cause):
    with pytest.raises(DvfsdError, match=cause):
        parse_page(body)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text('{}",=\\ a1e.#\t\r_', max_size=14))
def test_no_line_raises_anything_else(rest):
    try:
        assert total(parse_page(f"vllm:num_requests_waiting{rest}".encode()).waiting) >= 0
    except DvfsdError as error:
        assert "its page" in str(error)
