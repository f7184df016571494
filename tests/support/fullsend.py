"""Stand-ins for `fullsend`, `openshell` and the agent in its sandbox.

`fullsend` replays the timeline of a real run: it prints those lines, makes those folders and spans,
and makes those calls of `openshell`, in that order. It repeats the first iteration as often as the
scenario asks. Each request of the agent costs $0.10, and the agent outlives its `openshell` client.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "recordings/fullsend"
NAME = "fs-fix-a34107750e7f"
COMMAND = ["fullsend", "run", "--offline", "--fullsend-dir", ".fullsend", "fix"]
COMMAND += ["--target-repo", "repo", "--output-dir=output"]
SANDBOX, SERVED, PUBLISHED = Path("sandbox"), Path("served"), Path("published")
SLOW_SCRIPT = ["sh", "-c", "touch validating; exec sleep 60"]
FAILED = "  ✗ Validation failed: 2 tests failed\n✓ Validation passed for the schema"


def install(plan, *, passes=0, loop=True, harness="", **scenario):
    """Put the programs in ./bin. `plan` has each iteration's requests, and `passes` validates.

    `hangs`: the last iteration waits for the sandbox's end. `pi`: the agent is pi.
    `ignores_budget`: Claude Code does not stop itself.
    `direct`: fullsend does not look on PATH. `output`: it writes elsewhere.
    `times_out`: fullsend gives up on each agent after a minute, as its spans tell it.
    `failed_deletes`: how many deletions of the sandbox fail at first.
    `program`: what stands for `claude --print ... stream-json` in the launch.
    `falls_back`: the first model is not served, so each iteration starts its agent twice.
    `kills_late_agent`: with `times_out`, it does not retry, and its error names the timeout.
    `untraced`: it writes no spans. `unshown_usd`: spend that only its spans and totals have.
    `slow_metrics`, `empty_metrics`: its metrics.json is empty for a second, or for good.
    `slow_validation`: the validation in the loop takes a minute.
    `copies`: it only leaves that recorded run, and exits 0.
    """
    scenario |= {"plan": plan, "passes": passes, "loop": loop}
    Path("scenario.json").write_text(json.dumps(scenario))
    Path(".fullsend/harness").mkdir(parents=True)
    Path(".fullsend/config.yaml").write_text("agents: [{name: fix, source: harness/mine.yaml}]")
    validation = "validation_loop: {script: check.sh}" if loop else ""
    Path(".fullsend/harness/mine.yaml").write_text(f"role: coder\n{validation}\n{harness}")
    Path("bin").mkdir()
    for program in (Path("bin/fullsend"), Path("bin/openshell")):
        start = shlex.join([sys.executable, "-IS", __file__, program.name])
        program.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        program.chmod(0o755)
    SERVED.touch()
    for number in range(scenario.get("failed_deletes", 0)):
        Path(f"failed-delete-{number}").touch()
    return {"PATH": f"{Path('bin').absolute()}{os.pathsep}{os.defpath}"}


def requests_served():
    return len(SERVED.read_text())


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Fullsend:
    def __init__(self):
        self.folder = Path(SCENARIO.get("output", "output"), NAME)
        self.openshell = "bin/openshell" if SCENARIO.get("direct") else "openshell"
        self.number = self.status = self.reported = 0
        self.client, self.cancelled, self.error, self.cost = None, False, "", 0

    def run(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.cancel)
        timeline = (RECORDED / "pass-second/timeline.txt").read_text()
        start, agent, validation, _, end, post_script = re.split(
            r"(?m)^(?=.*(?:→ Iteration 1|Running validation|✗ Valid|post-agent|Running post-s))",
            re.sub(r"(?s)\n[^\n]*✗ Valid.*✓ Validation passed[^\n]*", "\n✗ Valid", timeline),
        )
        self.replay(start)
        for self.number in range(1, len(SCENARIO["plan"]) + 1):
            if self.cancelled:
                self.error = "context canceled"
                break
            self.replay(agent if SCENARIO["loop"] else agent.partition("\n")[2])
            if self.call("sandbox", "download", NAME, "repo", "."):
                self.error = "validation failed" if SCENARIO["loop"] else "extracting target repo"
            elif SCENARIO["loop"]:
                self.replay(validation)
                killed = SCENARIO.get("slow_validation") and subprocess.call(SLOW_SCRIPT)
                passed = self.number == SCENARIO["passes"] and not killed
                self.error = "" if passed else "validation failed"
                print(FAILED if self.error else "  ✓ Validation passed", flush=True)
            if not self.error or SCENARIO.get("kills_late_agent"):
                break
        if self.error == "validation failed" and self.passes_after_the_loop():
            self.error = ""
        if self.error and SCENARIO.get("kills_late_agent"):
            self.error = "agent timed out after 55s without completing (timeout: 1m0s)"
        self.replay(end)
        if not self.error:
            self.replay(post_script)
            PUBLISHED.touch()
        self.span("run", self.error or (self.status and not SCENARIO["loop"] and "agent failed"))
        sys.exit(bool(self.error))

    def passes_after_the_loop(self):
        return (self.folder / f"iteration-{SCENARIO['passes']}").is_dir()

    def cancel(self, *_):
        self.cancelled = True
        if self.client:
            self.client.kill()

    def replay(self, part):
        for kind, text in re.findall(r"(?m)^ *[\d.]+ (\w+) +(.*)", part):
            text = re.sub(r"(?<=teration[- ])1\b", str(self.number), text)
            path = Path(text.replace("output", str(self.folder.parent), 1))
            if kind == "stdout":
                print(text, flush=True)
            elif kind == "new" and text.endswith("/"):
                path.mkdir(exist_ok=True)
            elif kind == "new" and "metrics.json" in text:
                totals = {"total_cost_usd": self.reported, "iterations": self.number}
                with open(self.folder / "metrics.json", "w") as file:
                    if SCENARIO.get("slow_metrics"):
                        time.sleep(1)
                    file.write("" if SCENARIO.get("empty_metrics") else json.dumps(totals))
            elif kind == "shell" and " exec " in text:
                self.agent(*text.removeprefix("openshell ").split(" sh -c "))
            elif kind == "shell":
                self.call(*text.split()[1:])
            elif kind == "grew" and "telemetry" in text and not self.number:
                self.span("sandbox_create")

    def call(self, *arguments):
        return subprocess.call([self.openshell, *arguments])

    def agent(self, arguments, command):
        if SCENARIO.get("pi"):
            command = command.partition("claude --")[0] + "pi --print --mode json 'Run the task'"
        if program := SCENARIO.get("program"):
            command = re.sub("claude --print .* stream-json", program, command)
        for served in [False] * SCENARIO.get("falls_back", 0) + [True]:
            self.launch([*arguments.split(), "sh", "-c", command], served)
        self.cost += SCENARIO.get("unshown_usd", 0)
        self.status, self.reported = max(-1, self.client.wait()), self.reported + self.cost
        self.status = -1 if SCENARIO.get("times_out") else self.status
        self.span("agent", self.status and f"agent exited with code {self.status}")
        if SCENARIO.get("kills_late_agent"):
            print("  → Agent exceeded its budget; terminating its processes", flush=True)

    def launch(self, arguments, served):
        env = os.environ | {"ITERATION": str(self.number), "SERVED": "1" * served}
        self.cost = 0
        with (self.folder / f"iteration-{self.number}/output.jsonl").open("wb", 0) as output:
            argv = [self.openshell, *arguments]
            self.client = subprocess.Popen(argv, stdout=subprocess.PIPE, env=env)
            for line in self.client.stdout:
                event = json.loads(line)
                # A fallback empties the file so soon that a reader may never see the error.
                if served or event["type"] != "result":
                    output.write(line)
                self.cost = event.get("total_cost_usd", self.cost)

    def span(self, name, error=""):
        if SCENARIO.get("untraced"):
            return
        for request in _lines(RECORDED / "pass-second" / NAME / "run-telemetry.jsonl"):
            (span,) = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
            if span["name"] == name:
                break
        ours = {
            "iteration": {"intValue": self.number},
            "fullsend.iterations": {"intValue": self.number},
            "exit_code": {"intValue": self.status},
            "fullsend.cost_usd": {"doubleValue": self.cost if name == "agent" else self.reported},
        }
        span["attributes"] = [
            {"key": each["key"], "value": ours.get(each["key"], each["value"])}
            for each in span["attributes"]
            if "usage" not in each["key"]
        ]
        if name == "agent":
            span["spanId"] = f"{self.number:016x}"
        seconds = 55 if SCENARIO.get("kills_late_agent") else 60 if SCENARIO.get("times_out") else 5
        span["endTimeUnixNano"] = str(time.time_ns())
        span["startTimeUnixNano"] = str(time.time_ns() - seconds * 10**9)
        span["status"] = {"code": 2, "message": error} if error else {"code": 1}
        with (self.folder / "run-telemetry.jsonl").open("a") as file:
            print(json.dumps(request), file=file)


def openshell(_, verb, *arguments):
    if verb == "create":
        SANDBOX.write_text(arguments[1])
    elif not SANDBOX.exists() or SANDBOX.read_text() not in arguments:
        sys.exit("sandbox not found")
    elif verb == "delete":
        if failure := next(Path().glob("failed-delete-*"), None):
            failure.unlink()
            sys.exit("the gateway is busy")
        SANDBOX.unlink()
    elif verb == "exec":
        argv = [sys.executable, "-IS", __file__, "agent", arguments[-1]]
        inside = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True)
        for line in inside.stdout:
            os.write(1, line)
        sys.exit(inside.wait())


def agent(command):
    def say(event):
        with suppress(OSError):
            os.write(1, json.dumps(event).encode() + b"\n")

    case = "pi-pass-second" if SCENARIO.get("pi") else "pass-second"
    first, *events, last = _lines(next(RECORDED.glob(f"{case}/*/iteration-1/output.jsonl")))
    reply = next(
        event
        for event in events
        if event["type"] in ("assistant", "message_end") and "usage" in event["message"]
    )
    number, given = int(os.environ["ITERATION"]), re.search(r"--max-budget-usd (\S+)", command)
    budget = float(given[1]) if given and not SCENARIO.get("ignores_budget") else float("inf")
    if not os.environ["SERVED"]:
        say(first | {"session_id": "abandoned", "uuid": "init"})
        time.sleep(0.1)  # the wait for the provider
        failure = {"type": "result", "subtype": "success", "is_error": True, "total_cost_usd": 0}
        say(failure | {"session_id": "abandoned", "result": "The model is not available."})
        sys.exit(1)
    say(first)
    made = 0
    while made < SCENARIO["plan"][number - 1] and made / 10 < budget - 1e-9:
        if not SANDBOX.exists():
            sys.exit(137)
        made += 1
        with SERVED.open("a") as log:
            log.write(".")
        if SCENARIO.get("pi"):
            say(reply | {"type": "message_start"})
        name = f"msg_{number}_{made}"
        say(reply | {"uuid": name, "message": reply["message"] | {"id": name, "responseId": name}})
    if SCENARIO.get("hangs") and number == len(SCENARIO["plan"]):
        while SANDBOX.exists():
            time.sleep(0.02)
        sys.exit(137)
    if SCENARIO.get("pi"):
        return say({"type": "agent_end"})
    stopped = made < SCENARIO["plan"][number - 1]
    result = {key: value for key, value in last.items() if "usage" not in key.lower()}
    result |= {"total_cost_usd": made / 10, "num_turns": made, "is_error": stopped}
    say(result | {"subtype": "error_max_budget_usd" if stopped else "success"})
    sys.exit(stopped)


if __name__ == "__main__":
    SCENARIO = json.loads(Path("scenario.json").read_text())
    program, *arguments = sys.argv[1:]
    if program != "fullsend":
        {"openshell": openshell, "agent": agent}[program](*arguments)
    elif "copies" in SCENARIO:
        shutil.copytree(RECORDED / SCENARIO["copies"], "output")
    else:
        Fullsend().run()
