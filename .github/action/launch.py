"""Turns the inputs of action.yml into `fullsend-otel run` or `resume`. No shell reads them."""

import json
import os
import shlex
import sys
import tempfile
from typing import NoReturn

inputs = json.loads(os.environ.pop("FULLSEND_ACTION_INPUTS"))
work = os.environ.pop("FULLSEND_ACTION_WORK")


def refuse(message: str) -> NoReturn:
    print(f"::error title=fullsend-otel::{message}")
    sys.exit(2)


def words(name: str) -> list[str]:
    try:
        return shlex.split(inputs.get(name, "").replace("\\\n", ""))
    except ValueError as error:
        refuse(f"the input {name} cannot be split into words: {error}")


def require(*names: str) -> None:
    # GitHub does not enforce `required`, and a variable that is not set arrives as an empty input.
    for name in names:
        if not inputs.get(name, "").strip():
            refuse(f"the input {name} is required, but is empty")


def run_arguments() -> list[str]:
    require("command", "max-cost-usd")
    named = ("max-cost-usd", "max-iterations", "validate")
    flags = [f"--{name}={inputs[name]}" for name in named if inputs.get(name)]
    return ["run", *words("flags"), *flags, f"--output-dir={work}/runs", "--", *words("command")]


def resume_arguments() -> list[str]:
    require("pack-key", "max-cost-usd")
    for name in ("command", "max-iterations", "validate", "flags"):
        if inputs.get(name):
            print(f"::warning title=fullsend-otel::{name} is not used: the pack has its own")
    pack = os.path.join(os.environ["GITHUB_WORKSPACE"], inputs["resume-from"])
    if os.path.isdir(pack):
        pack = os.path.join(pack, "job.pack")
    os.environ["FULLSEND_OTEL_PACK_KEY"] = inputs["pack-key"]
    usd = inputs["max-cost-usd"]
    return ["resume", f"--from={pack}", f"--usd={usd}", f"--output-dir={work}/runs"]


# `pack` would refuse it too, but only once the money is spent.
if 0 < len(inputs.get("pack-key", "").strip()) < 16:
    refuse("pack-key must have at least 16 characters: make one with `openssl rand -base64 32`")
argv = resume_arguments() if inputs.get("resume-from") else run_arguments()
sys.stdout.flush()

with tempfile.TemporaryFile() as prompt:
    prompt.write(inputs.get("prompt", "").encode())
    prompt.seek(0)
    os.dup2(prompt.fileno(), 0)
os.execv(f"{work}/bin/fullsend-otel", ["fullsend-otel", *argv])
