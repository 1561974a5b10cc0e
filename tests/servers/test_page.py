from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dvfsd.errors import DvfsdError
from dvfsd.records import Latency
from dvfsd.servers.page import parse_page
from testbed.pages import sglang, vllm

REAL_PAGES = Path(__file__).parents[1] / "data" / "pages"
OLD_NAME = "time_per_output_token_seconds"


def means(page):
    return {latency: timing.seconds / timing.count for latency, timing in page.timings.items()}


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
    assert (page.engine.title, page.tokens, page.waiting) == (title, 17, 3)
    assert means(page) == pytest.approx({Latency.TIME_PER_TOKEN: 0.02, Latency.TIME_TO_FIRST_TOKEN: 0.3})


def test_a_version_with_both_names_is_counted_once():
    new, old = vllm(), vllm(OLD_NAME)
    for engine in (new, old):
        engine.serve(0.2, 0.01, tokens=11)
    old_lines = [line for line in old.render().splitlines(True) if f"vllm:{OLD_NAME}".encode() in line]
    assert parse_page(new.render() + b"".join(old_lines)).timings[Latency.TIME_PER_TOKEN].count == 10


@pytest.mark.parametrize(("engine", "waiting"), [(vllm(), 6), (sglang(), 3)])
def test_data_parallel_engines_add_up_and_tensor_parallel_ranks_do_not(engine, waiting):
    for rank in "01":
        engine.waiting.labels("a model", rank).set(3)
    assert parse_page(engine.render()).waiting == waiting


def test_the_real_pages_of_llama_cpp():
    busy, after = (
        parse_page((REAL_PAGES / f"llamacpp-b9222-{n}.prom").read_bytes()) for n in ("busy", "after")
    )
    assert (busy.engine.title, busy.waiting, busy.tokens) == ("llama.cpp", 1, 0)
    assert list(after.timings) == [Latency.TIME_PER_TOKEN]
    assert after.timings[Latency.TIME_PER_TOKEN].count == after.tokens > 0


def test_line_ends_and_odd_labels_make_no_difference():
    engine = vllm()
    engine.serve(0.2, 0.01, tokens=11, labels=('a "} 9\nvllm:num_requests_waiting 7', "é"))
    page = parse_page(engine.render())
    assert (page.tokens, page.waiting) == (11, 0)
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
        (b'vllm:num_requests_waiting{engine="0"} 1\n' * 3000, "limit of 64 KiB"),
    ],
    ids=range(8),
)
def test_a_page_that_cannot_be_used_gets_its_cause(body, cause):
    with pytest.raises(DvfsdError, match=cause):
        parse_page(body)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text('{}",=\\ a1e.#\t\r_', max_size=14))
def test_no_line_raises_anything_else(rest):
    try:
        assert parse_page(f"vllm:num_requests_waiting{rest}".encode()).waiting >= 0
    except DvfsdError as error:
        assert "its page" in str(error)
