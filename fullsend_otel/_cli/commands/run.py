"""`fullsend-otel run`: turns its flags into a run of an agent or of fullsend, and sums it up."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration
from fullsend_otel._cli.resuming import Resumption
from fullsend_otel._cli.stopped_runs import ResumeAdvice, command_to_store, save_for_resume
from fullsend_otel._config.prices import Prices, provider_at
from fullsend_otel._core.errors import ConfigError, ProxyError
from fullsend_otel._fullsend.command import fullsend_run
from fullsend_otel._log import log
from fullsend_otel._nesting.ipc import inherited_info
from fullsend_otel._run.environment import NOTIFY_VARIABLE, PACK_KEY
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.options import Options, read_options
from fullsend_otel._run.result import describe_spend
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.stream import asks_no_model
from fullsend_otel._stores.run_directory import TELEMETRY
from fullsend_otel._supervision.agent import Display
from fullsend_otel._supervision.console import Console
from fullsend_otel._supervision.process import pass_through
from fullsend_otel._supervision.supervisor import Agent, Runner, StuckLimit, Supervisor, Validation

if TYPE_CHECKING:
    from fullsend_otel._cli.github import GitHubStep
    from fullsend_otel._config.harness import Harness

_VALIDATE_TIMEOUT_MINUTES = 30
# The help shows the flags in the order of their declarations. Each of these starts a group.
_HEADINGS = {
    "--max-cost-usd": "Most used",
    "--max-tokens": "Other limits",
    "--hard-cap": "Near a limit",
    "--retry-command": "Retries",
    "--proxy": "Counting the cost",
    "--progress": "Output and traces",
    "--harness": "fullsend harnesses",
    "--help": "Help",
}


class _Run(click.Command):
    """A command that also gets its flags as typed, in `own_flags`, to save them for `resume`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = list(args)
        rest = super().parse_args(ctx, args)
        own = typed[: len(typed) - len(ctx.params.get("argv") or ())]
        ctx.params["own_flags"] = own[:-1] if own[-1:] == ["--"] else own
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for param in self.get_params(ctx):
            heading = next((_HEADINGS[flag] for flag in param.opts if flag in _HEADINGS), heading)
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                groups.setdefault(heading, []).append(row)
        for heading, rows in groups.items():
            with formatter.section(heading):
                # One width lines the groups up. A longer flag gets a line of its own.
                formatter.write_dl([(flag.ljust(20), text) for flag, text in rows], col_max=20)


@click.command("run", cls=_Run, context_settings={"allow_interspersed_args": False})
@click.option(
    "--max-cost-usd",
    metavar="USD",
    type=flags.AMOUNT,
    help="The cap: the most that the run may spend, in dollars. 0 or no flag means no cap.",
)
@click.option(
    "--validate",
    metavar="CMD",
    help="A shell command that checks the work after each try, such as 'pytest -q'. Exit status 0 "
    "means that the work is done.",
)
@click.option(
    "--max-iterations",
    metavar="N",
    type=click.IntRange(min=1),
    help="How many tries the agent gets. They share one cap.  [default: 1]",
)
@click.option(
    "--feedback/--no-feedback",
    default=None,
    help="On a retry, add the output of the failed validation to the agent's stdin.",
)
@click.option(
    "--name",
    metavar="NAME",
    help="The agent's name in traces and reports.  [default: the name of the harness or program]",
)
@click.option(
    "--max-tokens",
    metavar="N",
    type=flags.COUNT,
    help="Limit the run's tokens: input, cached input and output together.",
)
@click.option("--max-turns", metavar="N", type=flags.COUNT, help="Limit the agent's turns.")
@click.option(
    "--max-tool-calls", metavar="N", type=flags.COUNT, help="Limit the agent's tool calls."
)
@click.option(
    "--max-plan-percent",
    metavar="N",
    type=flags.PERCENT,
    help="Stop once your Claude or ChatGPT subscription is N% used, counting all its sessions.",
)
@click.option(
    "--timeout-minutes",
    metavar="N",
    type=flags.AMOUNT,
    help="End the run when one try takes this long.",
)
@click.option(
    "--budgets",
    type=flags.PATH,
    help="A file of budgets that many runs share.  [env: FULLSEND_OTEL_BUDGETS]",
)
@click.option(
    "--hard-cap/--soft-cap",
    default=None,
    help="A hard cap stops the agent in the middle of a try. A soft cap is checked only between "
    "tries.  [default: hard; soft if the cap is from --harness, or COMMAND is `fullsend run`]",
)
@click.option(
    "--wrap-up/--no-wrap-up",
    default=True,
    help="Just before a limit stops the agent, ask it what is done and what remains. This adds a "
    "note to its last request.  [default: on]",
)
@click.option(
    "--warn-at",
    metavar="SHARE",
    type=flags.SHARE,
    help="Warn when this share of the cap is spent.  [default: 0.8]",
)
@click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    envvar=NOTIFY_VARIABLE,
    help="Send a message to this Apprise URL at a budget warning, and when a budget stops the "
    f"run. Repeatable.  [env: {NOTIFY_VARIABLE}]",
)
@click.option(
    "--retry-command",
    metavar="CMD",
    help="A shell command to run in place of COMMAND from the second try on.",
)
@click.option(
    "--stop-if-stuck",
    metavar="N",
    type=click.IntRange(min=1),
    help="End the run after N failed tries in a row that change no file in the git work tree. Also "
    "end it when one tool call gives the same result five times in a row.",
)
@click.option(
    "--validate-timeout-minutes",
    metavar="N",
    type=flags.AMOUNT,
    help="Fail a validation that takes this long. 0 means no limit.  [default: --timeout-minutes, "
    "or else 30]",
)
@click.option(
    "--proxy/--no-proxy",
    default=None,
    help="Check and count the agent's model requests in a local proxy. With --no-proxy, only the "
    "usage that the agent prints is counted.  [default: on with a hard cap, and for any agent "
    "that prints no usage]",
)
@click.option(
    "--proxy-host",
    "proxy_hosts",
    metavar="HOST[:PORT]",
    multiple=True,
    help="Another model host for the proxy to read, such as your own gateway. Implies --proxy. "
    "Repeatable.",
)
@flags.prices
@click.option("--model", metavar="NAME", help="The model to price, if the agent does not name it.")
@click.option(
    "--runtime",
    type=click.Choice(list(RUNTIMES)),
    help="Which agent's output format to read.  [default: detected]",
)
@click.option(
    "--progress",
    is_flag=True,
    help="Show a line for each message and tool call, in place of the agent's JSON.",
)
@click.option("--quiet", "-q", is_flag=True, help="Hide the agent's stdout. It is still saved.")
@flags.label
@click.option("--work-item-id", metavar="ID", help="The issue or pull request that the run is for.")
@flags.output_dir
@click.option(
    "--export-timeout",
    metavar="SECONDS",
    type=flags.AMOUNT,
    help="How long to wait for the collector at exit.  [default: 10]",
)
@click.option(
    "--harness",
    type=flags.PATH,
    help="Take limits from this fullsend harness file. Flags override the file.",
)
@click.option(
    "--fullsend-dir", type=flags.FOLDER, help="Where the harness's config.yaml and scripts are."
)
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def command(
    resumption: Resumption | None,
    /,
    own_flags: list[str],
    argv: tuple[str, ...],
    validate: str | None,
    validate_timeout_minutes: float | None,
    feedback: bool | None,
    retry_command: str | None,
    stop_if_stuck: int | None,
    harness: Path | None,
    fullsend_dir: Path | None,
    progress: bool,
    quiet: bool,
    **arguments: Any,
) -> None:
    """Run an agent until its work is verified or a limit stops it.

    Each run is saved as a trace. To export it, set OTEL_EXPORTER_OTLP_ENDPOINT.

    Exits 0 if the work passed --validate or, without that flag, if the agent succeeded. Exits 124
    if a limit stopped the run, and 2 on bad flags or configuration.

    \b
    Example:
      fullsend-otel run --max-cost-usd 5 -- claude -p 'Fix the failing tests' \\
          --permission-mode acceptEdits --allowedTools 'Bash(pytest:*)'
    """
    log_to()
    os.environ.pop(PACK_KEY, None)  # Not even the programs that only help us get it.
    if validate is None and not harness and asks_no_model(argv):
        raise SystemExit(pass_through(argv))
    step = _github_step()
    with refusing_bad_configuration():
        if os.name != "posix":
            raise ConfigError("run needs Linux or macOS; on Windows, use WSL or the Python library")
        agent = _agent(argv, retry_command, progress, quiet)
        stuck_limit = StuckLimit(stop_if_stuck) if stop_if_stuck else None
        given = {key: value for key, value in arguments.items() if value is not None}
        if given["proxy_hosts"] and not given.setdefault("proxy", True):
            raise ConfigError("--proxy-host needs the proxy; leave out --no-proxy")
        name = "agent" if agent.refusal else PurePath(argv[0]).name
        arguments = {"name": name} | given
        loaded = None
        if harness:
            from fullsend_otel._config.harness import load_harness

            loaded = load_harness(harness, fullsend_dir)
            arguments = loaded.run_arguments(given)
        fullsend = fullsend_run(argv)
        if fullsend and (validate is not None or feedback or retry_command or stuck_limit):
            own = fullsend.run_arguments(given, loaded)
            if retry_command:  # It may be any agent, which needs the usual cap.
                arguments["name"] = own["name"]
            else:
                arguments |= own
            hard_cap = arguments.get("hard_cap", True)
            agent.argv = fullsend.as_inner_run(hard_cap, given.get("output_dir"))
            agent.is_a_run = True
            fullsend = None
        elif fullsend:
            arguments = fullsend.run_arguments(given, loaded)
            loaded = None  # fullsend runs its harness's validation itself.
        if validate_timeout_minutes is None:
            validate_timeout_minutes = arguments.get("timeout_minutes") or _VALIDATE_TIMEOUT_MINUTES
        validation = _validation(validate, validate_timeout_minutes, feedback, loaded)
        proxy = arguments.pop("proxy", None)
        hosts = arguments.pop("proxy_hosts")
        options = read_options(arguments)
        options.stops_loops = bool(stuck_limit)
        if resumption:
            resumption.apply(options, agent)
        _choose_proxy(options, agent, proxy, hosts)
        if not options.limits.max_cost_usd and any(
            word.partition("=")[0] == "--max-cost-usd" for word in argv
        ):
            log.warning("this run has no cap: --max-cost-usd goes before the command, not after")
        if retry_command and options.limits.max_iterations < 2:
            log.warning("--retry-command will not be used: raise --max-iterations above 1")

    console = Console()
    log_to(console.say)
    if step:
        step.speak_through(console.say)
    if fullsend:
        from fullsend_otel._fullsend.wrapper import Wrapper

        runner: Runner = Wrapper(options, fullsend, console, quiet)
    else:
        runner = Supervisor(options, agent, validation, console, stuck_limit)
    stored = command_to_store(own_flags, argv, options, resumption.stopped if resumption else None)
    try:
        status = runner.run(partial(resumption.begin, stored) if resumption else None)
    except ConfigError as error:
        log.error(_proxy_failure_message(error) if isinstance(error, ProxyError) else str(error))
        runner.flush()
        raise SystemExit(2) from None
    took_the_job = bool(resumption and resumption.counts)
    resume_advice = save_for_resume(
        runner, stored, resumed=bool(resumption), took_the_job=took_the_job
    )
    if runner.held_warnings:
        _summarise_session(runner.live_run, resume_advice, runner.held_warnings.release())
    else:
        _summarise(runner.live_run, resume_advice)
    if step:
        step.finish(runner.live_run, resume_advice)
    runner.flush()
    raise SystemExit(status)


def _choose_proxy(
    options: Options, agent: Agent, wants_proxy: bool | None, hosts: Sequence[str]
) -> None:
    """Give the run a proxy, unless its spend is to be counted from the agent's output alone."""
    outer_run = inherited_info()
    is_limited_outside = bool(outer_run and outer_run.has_hard_limit)
    if mode := agent.background_mode:
        if options.limits_spend or is_limited_outside:
            raise ConfigError(
                f"{mode} hands its work to a service, where no limit can hold; run the agent in "
                "the foreground"
            )
        return  # The service would be left with a proxy that ends with this run.
    own_prices = options.prices.own or (outer_run.prices if outer_run else {})
    # No output says which host a request went to.
    priced_hosts = Prices(own_prices).hosts
    needs_proxy = options.has_hard_limit or is_limited_outside or priced_hosts
    output_will_do = agent.shows_usage and not needs_proxy
    if wants_proxy is False and (unseen := [url for url in priced_hosts if not provider_at(url)]):
        log.warning(f"without the proxy, the price of {unseen[0]} is not used; price its models")
    if options.limits.max_plan_percent:  # Only the replies' headers have its figure.
        if wants_proxy is False:
            raise ConfigError(
                "--max-plan-percent needs the proxy, so it works neither with --no-proxy nor "
                "around fullsend"
            )
        wants_proxy = True
    if wants_proxy is False or (wants_proxy is None and output_will_do):
        return
    from fullsend_otel._proxy.settings import ProxySettings

    options.may_fork = False
    options.works_elsewhere = agent.works_elsewhere
    options.proxy_is_optional = not wants_proxy and (
        agent.shows_usage or not options.has_hard_limit
    )
    try:
        options.proxy = ProxySettings(hosts, os.environ, agent.argv, agent.retry_argv)
    except ProxyError as error:
        if not options.proxy_is_optional:
            raise ConfigError(_proxy_failure_message(error)) from None
        options.proxy_fault = str(error)


def _proxy_failure_message(error: ProxyError) -> str:
    return (
        f"the agent is not started, as its model requests cannot be read: {error}. With "
        "--no-proxy it runs, and only the usage that it prints is counted"
    )


def _agent(argv: tuple[str, ...], retry_command: str | None, progress: bool, quiet: bool) -> Agent:
    if retry_command is not None and not retry_command.strip():
        raise ConfigError("--retry-command is empty")
    if progress and quiet:
        raise ConfigError("--progress shows what --quiet hides; give one of them")
    retry_argv = ("/bin/sh", "-c", retry_command) if retry_command else ()
    display: Display = "raw"
    if progress:
        display = "progress"
    elif quiet:
        display = "quiet"
    return Agent(argv, retry_argv=retry_argv, display=display, refusal=_mistake_in(argv[0]))


def _mistake_in(program: str) -> str:
    """Return advice if the command's first word is no program and may hold a secret, or else ""."""
    if not re.search(r"[=\s]|^sk-", program) or shutil.which(program) or os.path.lexists(program):
        return ""
    if re.match(r"\w+=", program):
        return "it starts with NAME=VALUE; set the variable before fullsend-otel, or put env first"
    return "its first word is no program; leave out the quotes around it, or give it to sh -c"


def _github_step() -> GitHubStep | None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return None
    from fullsend_otel._cli.github import GitHubStep

    return GitHubStep()


def _validation(
    shell_command: str | None, minutes: float, feedback: bool | None, harness: Harness | None
) -> Validation | None:
    """Return the check of the agent's work: `--validate`, or else the harness's script, if any."""
    gives_feedback = bool(harness and harness.feedback) if feedback is None else feedback
    env = {"TARGET_REPO_DIR": os.getcwd()} if harness else {}
    if harness and harness.schema:
        env["FULLSEND_OUTPUT_SCHEMA"] = str(harness.schema)
    if shell_command is not None:
        if not shell_command.strip():
            raise ConfigError("--validate is empty, so any work would pass it")
        argv = ["/bin/sh", "-c", shell_command]
        return Validation(argv, timeout_minutes=minutes, feedback=gives_feedback, env=env)
    if harness and harness.remote_script:
        raise ConfigError(
            f"{harness.path}: validation_loop.script comes from a remote base, and is never run; "
            "give the check with --validate"
        )
    if harness and harness.script:
        if not (harness.script.is_file() and os.access(harness.script, os.X_OK)):
            raise ConfigError(
                f"{harness.path}: validation_loop.script {harness.script} is not an executable "
                "file; correct it, or give --validate"
            )
        argv = [str(harness.script)]
        return Validation(argv, timeout_minutes=minutes, feedback=gives_feedback, env=env)
    if feedback:
        raise ConfigError("--feedback needs --validate, whose output it passes on")
    return None


def _summarise_session(run: LiveRun, resume_advice: ResumeAdvice, warnings: Sequence[str]) -> None:
    """Log at most two lines for a person who leaves a session: its result, and what to do."""
    result, status = run.result, run.status()
    money = describe_spend(result)
    verdict = "" if result.outcome == "complete" else f"{result.outcome}: {result.reason}"
    log.info("; ".join(filter(None, [verdict, f"spent: {money}", status.budget_text])))
    steps = []
    may_go_on = result.stop_reason == "shared_budget" and not status.stopped_by
    has_own_next_step = run.state.advice or not resume_advice.command
    if result.outcome == "degraded" and has_own_next_step and not may_go_on:
        steps.append(f"next: {result.next_step}")
    if resume_advice.note:
        steps.append(resume_advice.note)
    if resume_advice.command:
        steps.append(f"to go on: {resume_advice.command}")
    if warnings:
        log.warning("; ".join([*warnings, *steps]))
    elif steps:
        log.info("; ".join(steps))


def _summarise(run: LiveRun, resume_advice: ResumeAdvice) -> None:
    """Log how the run ended, where its files are, and how to go on with it."""
    result = run.result
    if resume_advice.command and result.stop_reason == "max_cost_usd" and not run.state.advice:
        result = dataclasses.replace(result, next_step="")  # The usual advice is to start again.
    verdict, spent, *more = str(result).splitlines()
    note = f" ({run.last.cost_note})" if run.last and run.last.cost_note else ""
    if result.outcome == "complete":
        money = describe_spend(result)
        lines = [f"{verdict}; spent: {money}, {result.duration_seconds:.1f} s{note}"]
    else:
        lines = [verdict, spent + note]
    if result.outcome == "degraded" and result.largest_cause:
        lines.append(f"largest cause: {result.largest_cause}")
    for line in (*lines, *more):
        log.info(line)
    trace = result.run_dir / TELEMETRY if result.run_dir else None
    if trace and trace.exists():
        log.info(f"trace: {result.trace_id} in {trace}")
    elif result.run_dir:
        log.info(f"files: {result.run_dir}")
    if resume_advice.note:
        log.info(resume_advice.note)
    if resume_advice.command:
        log.info(f"to go on: {resume_advice.command}")
