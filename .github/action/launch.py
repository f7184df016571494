"""Turns the inputs of action.yml into `fullsend-otel run`. No shell reads them."""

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


# GitHub does not enforce `required`, and a variable that is not set arrives as an empty input.
for name in ("command", "max-cost-usd"):
    if not inputs.get(name, "").strip():
        refuse(f"the input {name} is required, but is empty")

named = ("max-cost-usd", "max-iterations", "validate")
flags = [f"--{name}={inputs[name]}" for name in named if inputs.get(name)]
argv = ["run", *words("flags"), *flags, f"--output-dir={work}/runs", "--", *words("command")]

with tempfile.TemporaryFile() as prompt:
    prompt.write(inputs.get("prompt", "").encode())
    prompt.seek(0)
    os.dup2(prompt.fileno(), 0)
os.execv(f"{work}/bin/fullsend-otel", ["fullsend-otel", *argv])
