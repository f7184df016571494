"""The whole trace and metrics.json of one run."""

from inline_snapshot import snapshot

from support import RECORDINGS, cli, metrics, root_span, spans

VARYING = {"fullsend.run_id", "duration_seconds", "run_id", "trace_id", "started_at", "ended_at"}
VARYING |= {"host"}


def steady(values):
    """Return the values with those that vary from run to run masked, and floats rounded."""

    def steadied(key, value):
        if key in VARYING:
            return "*"
        if isinstance(value, dict):
            return steady(value)
        return round(value, 9) if isinstance(value, float) else value

    return {key: steadied(key, value) for key, value in values.items()}


def tree(all_spans, parent=None):
    children = [span for span in all_spans if span.get("parentSpanId") == parent]
    return [
        {
            "name": span["name"],
            "status": span["status"],
            "attributes": steady(span["attributes"]),
            "events": {event["name"]: steady(event["attributes"]) for event in span["events"]},
            "children": tree(all_spans, span["spanId"]),
        }
        for span in children
    ]


def test_a_run_that_goes_over_budget():
    flags = "--name fix --max-cost-usd 0.03 --max-iterations 3 --work-item-id demo#1 --label team=a"
    recording = RECORDINGS / "claude/budget_side_effect.jsonl"
    assert cli("run", *flags.split(), "--validate", "exit 3", "cat", recording).returncode == 124
    assert tree(spans()) == snapshot(
        [
            {
                "name": "run",
                "status": {"code": 2, "message": "max_cost_usd"},
                "attributes": {
                    "fullsend.run_id": "*",
                    "fullsend.agent": "fix",
                    "fullsend.work_item_id": "demo#1",
                    "total_cost_usd": 0.03585,
                    "fullsend.spend_usd": 0.03585,
                    "fullsend.zero_cost_iterations": 0,
                    "fullsend.unknown_cost_iterations": 0,
                    "fullsend.mismatch_iterations": 0,
                    "fullsend.near_cap": True,
                    "fullsend.interrupted": True,
                    "fullsend.max_cost_usd": 0.03,
                    "fullsend.hard_cap": True,
                    "fullsend.metered": True,
                    "fullsend.label.team": "a",
                    "fullsend.usage.input_tokens": 9200,
                    "fullsend.usage.output_tokens": 150,
                    "fullsend.usage.cache_read.input_tokens": 0,
                    "fullsend.usage.cache_creation.input_tokens": 8000,
                    "fullsend.usage.reasoning_tokens": 0,
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.agent.name": "fix",
                    "exit_code": 1,
                    "duration_seconds": "*",
                    "fullsend.over_budget": True,
                    "fullsend.outcome": "degraded",
                    "fullsend.stop_reason": "max_cost_usd",
                    "fullsend.iterations": 1,
                    "fullsend.cost_source": "reported",
                    "fullsend.cost_usd": 0.04,
                    "fullsend.num_turns": 2,
                    "fullsend.tool_calls": 1,
                    "fullsend.limits_hit": "max_cost_usd",
                    "fullsend.largest_cause": "$0.03 for cache writes",
                },
                "events": {"fullsend.retry_suppressed": {"fullsend.suppressed_iteration": 2}},
                "children": [
                    {
                        "name": "agent",
                        "status": {"code": 2, "message": "stopped by max_cost_usd"},
                        "attributes": {
                            "fullsend.run_id": "*",
                            "fullsend.agent": "fix",
                            "fullsend.work_item_id": "demo#1",
                            "total_cost_usd": 0.03585,
                            "fullsend.spend_usd": 0.03585,
                            "fullsend.zero_cost_iterations": 0,
                            "fullsend.unknown_cost_iterations": 0,
                            "fullsend.mismatch_iterations": 0,
                            "fullsend.near_cap": True,
                            "fullsend.interrupted": True,
                            "fullsend.max_cost_usd": 0.03,
                            "fullsend.hard_cap": True,
                            "fullsend.metered": True,
                            "fullsend.label.team": "a",
                            "fullsend.usage.input_tokens": 9200,
                            "fullsend.usage.output_tokens": 150,
                            "fullsend.usage.cache_read.input_tokens": 0,
                            "fullsend.usage.cache_creation.input_tokens": 8000,
                            "fullsend.usage.reasoning_tokens": 0,
                            "gen_ai.operation.name": "invoke_agent",
                            "gen_ai.agent.name": "fix",
                            "iteration": 1,
                            "exit_code": 0,
                            "fullsend.cost_source": "reported",
                            "fullsend.tool_calls": 1,
                            "fullsend.cost_usd": 0.04,
                            "fullsend.iteration.cost_usd": 0.03585,
                            "fullsend.iteration.spend_usd": 0.03585,
                            "gen_ai.request.model": "claude-sonnet-4-6",
                            "gen_ai.system": "anthropic",
                            "gen_ai.provider.name": "anthropic",
                            "fullsend.runtime": "claude",
                            "fullsend.transcript_error": True,
                            "fullsend.stop_reason": "max_cost_usd",
                        },
                        "events": {
                            "fullsend.budget_warning": {
                                "fullsend.spend_usd": 0.03585,
                                "fullsend.max_cost_usd": 0.03,
                            },
                            "fullsend.cap_reached": {
                                "fullsend.spend_usd": 0.03585,
                                "fullsend.max_cost_usd": 0.03,
                            },
                        },
                        "children": [
                            {
                                "name": "chat claude-sonnet-4-6",
                                "status": {"code": 1},
                                "attributes": {
                                    "fullsend.run_id": "*",
                                    "fullsend.work_item_id": "demo#1",
                                    "fullsend.agent": "fix",
                                    "fullsend.label.team": "a",
                                    "gen_ai.operation.name": "chat",
                                    "gen_ai.request.model": "claude-sonnet-4-6",
                                    "gen_ai.system": "anthropic",
                                    "gen_ai.provider.name": "anthropic",
                                    "gen_ai.response.model": "claude-sonnet-4-6",
                                    "gen_ai.response.id": "msg_mock_1",
                                    "gen_ai.usage.input_tokens": 9200,
                                    "gen_ai.usage.output_tokens": 150,
                                    "gen_ai.usage.cache_read.input_tokens": 0,
                                    "gen_ai.usage.cache_write.input_tokens": 8000,
                                    "gen_ai.usage.cache_creation.input_tokens": 8000,
                                    "fullsend.request.spend_usd": 0.03585,
                                    "mlflow.llm.cost": '{"total_cost": 0.03585}',
                                    "fullsend.request.input_usd": 0.0036,
                                    "fullsend.request.cache_write_usd": 0.03,
                                    "fullsend.request.output_usd": 0.00225,
                                    "fullsend.conversation": 1,
                                },
                                "events": {},
                                "children": [],
                            },
                            {
                                "name": "execute_tool Bash",
                                "status": {"code": 1},
                                "attributes": {
                                    "fullsend.run_id": "*",
                                    "fullsend.work_item_id": "demo#1",
                                    "fullsend.agent": "fix",
                                    "fullsend.label.team": "a",
                                    "gen_ai.operation.name": "execute_tool",
                                    "gen_ai.tool.name": "Bash",
                                },
                                "events": {},
                                "children": [],
                            },
                        ],
                    },
                    {
                        "name": "validation",
                        "status": {"code": 2, "message": "failed (exit status 3)"},
                        "attributes": {"iteration": 1, "exit_code": 3},
                        "events": {},
                        "children": [],
                    },
                ],
            }
        ]
    )
    assert steady(metrics()) == snapshot(
        {
            "format_version": 1,
            "run_id": "*",
            "trace_id": "*",
            "agent": "fix",
            "work_item_id": "demo#1",
            "labels": {"team": "a"},
            "started_at": "*",
            "ended_at": "*",
            "outcome": "degraded",
            "stop_reason": "max_cost_usd",
            "reason": "max_cost_usd reached ($0.0359 of $0.03)",
            "next_step": "narrow the task or raise max_cost_usd, then run again",
            "limits_hit": ["max_cost_usd"],
            "hard_cap": True,
            "total_cost_usd": 0.03585,
            "spend_usd": 0.03585,
            "unconfirmed_usd": 0.0,
            "plan_usd": 0.0,
            "cost_source": "reported",
            "iterations": 1,
            "zero_cost_iterations": 0,
            "unknown_cost_iterations": 0,
            "mismatch_iterations": 0,
            "num_turns": 2,
            "tool_calls": 1,
            "spent": {"usd": 0.03585, "tokens": 9350, "turns": 2, "tool_calls": 1, "iterations": 1},
            "token_usage": {
                "input": 1200,
                "output": 150,
                "reasoning": 0,
                "cache_creation": 8000,
                "cache_read": 0,
            },
            "model": "claude-sonnet-4-6",
            "runtime": "claude",
            "over_budget": True,
            "duration_seconds": "*",
            "max_cost_usd": 0.03,
            "per_model_usage": {
                "claude-sonnet-4-6": {
                    "requests": 1,
                    "input_tokens": 1200,
                    "output_tokens": 150,
                    "cache_creation_input_tokens": 8000,
                    "cache_read_input_tokens": 0,
                    "cost_usd": 0.03585,
                    "spend_usd": 0.03585,
                    "unpriced_tokens": 0,
                    "provider": "anthropic",
                    "plan_usd": 0.0,
                }
            },
            "job_spend_usd": 0.03585,
            "verified": False,
            "usd_by_token_kind": {"input": 0.0036, "cache_write": 0.03, "output": 0.00225},
            "followed_usd": 0.03585,
            "largest_cause": "$0.03 for cache writes",
            "host": "*",
        }
    )


def test_duration_is_the_agents_time_without_validation():
    cli("run", "--max-iterations", 2, "--validate", "sleep 0.1; false", "true")
    agents, checks = spans(name="agent"), spans(name="validation")
    total = sum(int(s["endTimeUnixNano"]) - int(s["startTimeUnixNano"]) for s in agents) / 1e9
    assert abs(root_span()["attributes"]["duration_seconds"] - total) < 1e-9
    assert int(agents[0]["endTimeUnixNano"]) <= int(checks[0]["startTimeUnixNano"]) + 1000


def test_upstreams_cost_attribute_rounds_halves_up():
    cli("run", "echo", '{"total_cost_usd": 0.125}')
    assert root_span()["attributes"]["fullsend.cost_usd"] == 0.13


def test_no_prompt_argument_or_variable_reaches_the_trace():
    script = 'cat "$1"; echo SECRET; echo SECRET >&2; exit 1'
    agent = ["sh", "-c", script, "-m", RECORDINGS / "claude/success.jsonl", "-m", "a SECRET plan"]
    cli("run", "--validate", "echo SECRET; false", "--", *agent, env={"API_KEY": "SECRET"})
    recorded = str(spans()) + str(metrics())
    assert "execute_tool Read" in recorded
    assert not any(text in recorded for text in ("SECRET", "README", "tiny demo"))
