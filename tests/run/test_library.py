"""Both loop forms, every way out of them, and life beside the host's own OpenTelemetry."""

import asyncio
import logging
import math
import stat
import subprocess
import sys
import threading

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fullsend_otel import ConfigError, Run

from support import events, metrics, python, root_span, run_dir, run_dirs, spans

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-"


def host(**arguments):
    provider, exporter = TracerProvider(**arguments), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def leave_by_break(run):
    for iteration in run:
        iteration.record(cost_usd=1)
        break


def leave_by_return(run):
    for iteration in run:
        return iteration.record(cost_usd=1)
    return None


def leave_by_exception(run):
    for iteration in run:
        iteration.record(cost_usd=1)
        raise KeyError("a secret prompt")


def leave_by_ctrl_c(run):
    with run.iteration() as iteration:
        iteration.record(cost_usd=1)
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("leave", "raised", "stop_reason"),
    [
        (leave_by_break, None, "unverified"),
        (leave_by_return, None, "unverified"),
        (leave_by_exception, KeyError, "error"),
        (leave_by_ctrl_c, KeyboardInterrupt, "cancelled"),
    ],
)
def test_every_way_out_ends_each_span_once(leave, raised, stop_reason, caplog):
    provider, exporter = host()
    before, caught = context.get_current(), None
    try:
        with Run("test", max_iterations=3, tracer_provider=provider) as run:
            leave(run)
    except (KeyError, KeyboardInterrupt) as error:
        caught = type(error)
    assert caught == raised
    assert run.result.stop_reason == stop_reason
    assert run.result.total_cost_usd == 1
    assert context.get_current() == before
    assert [span.name for span in exporter.get_finished_spans()] == ["agent", "run"]
    assert spans(name="agent")[0]["status"]["code"] == (2 if raised else 1)
    assert "secret" not in str(spans()) + str(metrics())
    assert caplog.text == ""


def test_code_after_a_break_is_outside_the_iteration():
    provider, _ = host()
    with Run("test", tracer_provider=provider) as run:
        root = trace.get_current_span()
        for _ in run:
            assert trace.get_current_span() is not root
            break
        assert trace.get_current_span() is root


@pytest.mark.parametrize("form", ["for", "async for", "with"])
def test_a_cancelled_task_ends_its_run(form, caplog):
    async def work(iteration):
        iteration.record(cost_usd=2)
        started.set()
        await asyncio.sleep(60)

    async def loop():
        async with Run("test", max_iterations=2) as run:
            if form == "for":
                for iteration in run:
                    await work(iteration)
            elif form == "async for":
                async for iteration in run:
                    await work(iteration)
            else:
                async with run.iteration() as iteration:
                    await work(iteration)

    async def main():
        task = asyncio.create_task(loop())
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    started = asyncio.Event()
    asyncio.run(main())
    assert metrics()["stop_reason"] == "cancelled"
    assert metrics()["total_cost_usd"] == 2
    assert [span["name"] for span in spans()] == ["agent", "run"]
    assert caplog.text == ""


def test_an_abandoned_async_generator_logs_no_detach_error(caplog):
    async def tries():
        with Run("test", max_iterations=3) as run:
            for iteration in run:
                yield iteration

    async def main():
        generator = tries()
        await anext(generator)
        await asyncio.create_task(generator.aclose())

    asyncio.run(main())
    assert metrics()["stop_reason"] == "unverified"
    assert caplog.text == ""


def test_concurrent_runs_do_not_mix():
    provider, exporter = host()

    async def one(cost):
        with Run(f"run-{cost}", max_iterations=3, tracer_provider=provider) as run:
            for iteration in run:
                await asyncio.sleep(0)
                with provider.get_tracer("app").start_as_current_span(f"run-{cost}"):
                    await asyncio.sleep(0)
                iteration.record(cost_usd=cost)
        return run.result

    async def main():
        return await asyncio.gather(*map(one, range(1, 6)))

    results = asyncio.run(main())
    assert [result.total_cost_usd for result in results] == [3, 6, 9, 12, 15]
    assert len({result.trace_id for result in results}) == 5
    by_id = {span.context.span_id: span for span in exporter.get_finished_spans()}
    own = [span for span in by_id.values() if span.name.startswith("run-")]
    assert len(own) == 15
    for span in own:
        parent = by_id[span.parent.span_id]
        assert parent.name == "agent"
        assert parent.attributes["fullsend.agent"] == span.name


def test_record_is_thread_safe():
    def charge():
        for _ in range(500):
            iteration.record(cost_usd=0.25)

    with Run("test") as run, run.iteration() as iteration:
        threads = [threading.Thread(target=charge) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert run.result.total_cost_usd == 1000


@pytest.mark.parametrize(
    "bad",
    [{"cost_usd": c} for c in (-0.1, math.nan, math.inf, True, "1")]
    + [{"cost_usd": 1, "input_tokens": -1}, {"output_tokens": 1.5}, {"cache_write_1h_tokens": 1}],
)
def test_a_bad_figure_is_refused_and_changes_nothing(bad):
    with Run("test") as run, run.iteration() as iteration:
        iteration.record(cost_usd=0.5)
        with pytest.raises(ValueError, match=r"cost_usd|tokens"):
            iteration.record(**bad)
    assert run.result.total_cost_usd == 0.5
    assert run.result.spent["tokens"] == 0


def test_a_cost_that_comes_after_its_iteration_still_counts():
    with Run("test", max_cost_usd=1) as run:
        with run.iteration() as first:
            first.record(cost_usd=0.5)
        first.record(cost_usd=0.5)
        run.iteration()
    assert run.result.total_cost_usd == 1
    assert run.result.over_budget is True
    with pytest.raises(RuntimeError, match="has ended"):
        first.record(cost_usd=1)


def test_a_slow_unverified_iteration_ends_the_run_unmarked():
    with Run("test", max_cost_usd=1, max_iterations=3, timeout_minutes=1e-9) as run:
        for iteration in run:
            iteration.record(cost_usd=5)
    result = run.result
    assert result.iterations == 1
    assert result.stop_reason == "timeout"
    assert result.over_budget is False


def test_an_inner_run_does_not_swallow_the_outer_runs_refusal():
    with Run("outer", max_cost_usd=1) as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        with Run("inner") as inner:
            iteration.check()
        pytest.fail("the refusal was swallowed")
    assert outer.result.outcome == "degraded"
    assert inner.result.outcome == "failed"
    assert outer.result.trace_id == inner.result.trace_id


def over_budget_run(**arguments):
    with Run("test", max_cost_usd=1, max_iterations=5, **arguments) as run:
        for iteration in run:
            iteration.record(cost_usd=0.5)
    assert run.result.iterations == 2
    assert run.result.over_budget is True
    return run.result


def test_the_host_gets_the_same_spans_as_the_file():
    provider, exporter = host()
    over_budget_run(tracer_provider=provider)
    assert [
        (f"{span.context.span_id:016x}", dict(span.attributes), [e.name for e in span.events])
        for span in exporter.get_finished_spans()
    ] == [(s["spanId"], s["attributes"], [e["name"] for e in s["events"]]) for s in spans()]


def test_the_global_provider_is_used_but_never_set():
    program = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from fullsend_otel import Run
        with Run("first"): pass
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        with Run("second"): pass
    """
    done = subprocess.run(python(program), capture_output=True, text=True, check=True)
    assert ("second" in done.stdout) is True
    assert ("first" in done.stdout) is False
    assert done.stderr == ""


def test_a_sampler_hides_no_spend(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    provider, exporter = host(sampler=sampling.ALWAYS_OFF)
    over_budget_run(tracer_provider=provider, export_timeout=30)
    assert exporter.get_finished_spans() == ()
    assert collector.named("run")[0]["attributes"]["total_cost_usd"] == 1


def test_the_budget_works_with_the_sdk_disabled(monkeypatch, collector):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    over_budget_run()
    assert metrics()["over_budget"]
    assert not (run_dir() / "run-telemetry.jsonl").exists()
    assert collector.requests == []


def test_a_broken_provider_does_not_break_the_run(caplog):
    class Broken(sampling.ParentBased):
        def should_sample(self, parent_context, trace_id, name, *rest):
            if name == "agent":
                raise RuntimeError
            return super().should_sample(parent_context, trace_id, name, *rest)

    over_budget_run(tracer_provider=TracerProvider(Broken(sampling.ALWAYS_ON)))
    assert caplog.text.count("the tracer provider raised") == 1
    assert "fullsend.retry_suppressed" in events()


@pytest.mark.parametrize("flags", ["01", "00"])
def test_traceparent_makes_the_root_a_consumer_even_unsampled(flags, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", PARENT + flags)
    provider, exporter = host()
    over_budget_run(tracer_provider=provider)
    root = root_span()
    assert PARENT.startswith(f"00-{root['traceId']}-{root['parentSpanId']}-")
    assert root["kind"] == 5  # consumer
    assert exporter.get_finished_spans()[-1].kind == trace.SpanKind.CONSUMER


def test_a_malformed_traceparent_is_ignored(monkeypatch):
    monkeypatch.setenv("TRACEPARENT", "00-nonsense")
    over_budget_run()
    assert root_span()["kind"] == 1
    assert ("parentSpanId" in root_span()) is False


def test_the_run_directory_is_private_and_can_be_off():
    assert over_budget_run(output_dir=False).run_dir is None
    assert run_dirs() == []
    directory = over_budget_run().run_dir
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.iterdir()]}
    assert modes == {0o700, 0o600}


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_STATE_HOME is Linux's")
def test_runs_go_to_the_state_directory_by_default(monkeypatch, tmp_path):
    monkeypatch.delenv("FULLSEND_OTEL_DIR")
    assert over_budget_run().run_dir.parent == tmp_path / "state/fullsend-otel/runs"


def test_the_work_item_comes_from_ci_in_upstreams_order(monkeypatch):
    monkeypatch.setenv("ORIGINATING_URL", "https://bot:token@example.test/pr/1?key=secret")
    assert metrics(over_budget_run().run_dir)["work_item_id"] == "https://example.test/pr/1"
    monkeypatch.setenv("REPO_FULL_NAME", "acme/demo")
    monkeypatch.setenv("PR_NUMBER", "7")
    assert metrics(over_budget_run().run_dir)["work_item_id"] == "acme/demo#7"


def test_a_work_item_of_zero_is_not_taken_for_none(monkeypatch):
    monkeypatch.setenv("ORIGINATING_URL", "https://example.test/pr/1")
    with Run(work_item_id=0) as run:
        pass
    assert metrics(run.result.run_dir)["work_item_id"] == "0"


@pytest.mark.parametrize(
    "bad",
    [{"max_iterations": 0}, {"max_tokens": -1}, {"warn_at": 80}, {"runtime": "x"}, {"steps": "ab"}],
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Run("test", **bad)


def test_the_library_runs_without_posix_only_modules():
    program = """
        for name in ("fcntl", "termios", "pwd", "grp", "resource", "pty", "tty"):
            sys.modules[name] = None
        del os.fork, os.register_at_fork
        from fullsend_otel import Run
        with Run("test", max_cost_usd=1, max_iterations=3) as run:
            for iteration in run:
                iteration.record(cost_usd=1)
    """
    subprocess.run(python(program), check=True)
    assert metrics()["over_budget"]


@pytest.mark.parametrize(
    "bad", [{"steps": 5}, {"budgets": {"a": 1}}, {"budgets": ""}, {"hard_cap": "false"}], ids=str
)
def test_an_argument_of_the_wrong_kind_is_named(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Run("test", **bad)


def test_a_tilde_in_the_output_directory_is_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with Run("test", output_dir="~/mine") as run:
        pass
    assert run.result.run_dir.parent == tmp_path / "mine"


def test_a_log_handler_or_span_processor_may_wait_for_another_thread_that_uses_the_run():
    answers, runs = [], []

    def ask_from_another_thread(*_):
        thread = threading.Thread(target=lambda: answers.append(runs[0].remaining_usd))
        thread.start()
        thread.join(20)

    class Processor(SpanProcessor):
        on_end = staticmethod(ask_from_another_thread)

    provider, handler = TracerProvider(), logging.Handler()
    provider.add_span_processor(Processor())
    handler.emit = ask_from_another_thread
    logging.getLogger("fullsend_otel").addHandler(handler)
    try:
        with Run(max_cost_usd=1, tracer_provider=provider) as run, run.iteration() as iteration:
            runs.append(run)
            iteration.record(cost_usd=0.875)
    finally:
        logging.getLogger("fullsend_otel").removeHandler(handler)
    assert answers == [0.125] * 3  # the budget warning, and two spans


def test_a_steps_name_is_printed_as_it_is():
    with Run(steps=["a.py::test_x"], max_cost_usd=1) as run:
        for iteration in run:
            iteration.record(cost_usd=2)
    assert "a.py::test_x" in str(run.result)


def test_a_hard_cap_that_counts_tokens_is_quiet(caplog):
    caplog.set_level(logging.INFO, "fullsend_otel")
    with Run(max_cost_usd=5, max_iterations=3, hard_cap=True) as run:
        for iteration in run:
            iteration.record(model="gpt-5.5", input_tokens=1000)
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert metrics()["zero_cost_iterations"] == 3


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_cost_is_asked_for_unless_it_was_recorded_as_zero(caplog, is_recorded):
    with Run(max_cost_usd=1) as run, run.iteration() as iteration:
        if is_recorded:
            iteration.record(cost_usd=0)
    assert ("given as $0" if is_recorded else "Call iteration.record()") in caplog.text
