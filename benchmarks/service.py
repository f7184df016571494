"""A service with a `Run` for each request: 200 runs, 50 at once, each with two calls of 0.3 s."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import httpx

from fullsend_otel import Run, instrument_http

from support.postgres import Postgres

RUNS, AT_ONCE, CUSTOMERS = 200, 50, 20
ASKED = {
    "model": "gpt-5",
    "max_tokens": 500,
    "messages": [{"role": "user", "content": "Hi " * 300}],
}
REPLY = {"model": "gpt-5", "choices": [], "usage": {"prompt_tokens": 300, "completion_tokens": 200}}


async def model():
    async def answer(reader, writer):
        body = json.dumps(REPLY).encode()
        while not reader.at_eof() and (first := await reader.read(1)):
            head = (first + await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            await asyncio.sleep(0.3)
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=256)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


async def service(url, way):
    """Print the runs that are served in a second, once the process is warm."""

    async def serve(client, number):
        async def work():
            for _ in range(2):
                (await client.post(url, json=ASKED)).raise_for_status()

        if way == "no product":
            await work()
            return
        labels = {"customer": number % CUSTOMERS}
        async with Run("support", max_cost_usd=0.25, labels=labels, output_dir=False) as run:
            async for iteration in run:
                await work()
                iteration.succeed()
        assert run.result.outcome == "complete"

    async def one_after_another(client, numbers):
        for number in numbers:
            await serve(client, number)

    # A client for each, as one httpx pool of 50 connections is slower than all the rest.
    clients = [httpx.AsyncClient(verify=False, trust_env=False) for _ in range(AT_ONCE)]
    with nullcontext() if way == "no product" else instrument_http():
        await serve(clients[0], 0)
        numbers, started = iter(range(RUNS)), time.perf_counter()
        await asyncio.gather(*(one_after_another(client, numbers) for client in clients))
    print(RUNS / (time.perf_counter() - started))


def compare():
    with (
        tempfile.TemporaryDirectory() as scratch,
        Postgres() as postgres,
        subprocess.Popen([sys.executable, __file__, "model"], stdout=subprocess.PIPE) as server,
    ):
        budgets = Path(scratch, "budgets.yaml")
        budgets.write_text("budgets: [{name: each, per: [customer], window: day, max_cost_usd: 5}]")
        stores = {"SQLite": f"sqlite:///{scratch}/store", "PostgreSQL": postgres.new_database()}
        rates = {way: [] for way in ("no product", "a cap", *stores)}
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1/chat/completions"
            for way in [*rates] * 5:
                env = {
                    "FULLSEND_OTEL_BUDGETS": str(budgets),
                    "FULLSEND_OTEL_STORE": stores.get(way),
                }
                env = os.environ | (env if way in stores else {})
                printed = subprocess.check_output([sys.executable, __file__, url, way], env=env)
                rates[way].append(float(printed))
        finally:
            server.kill()
    rate = {way: statistics.median(each) for way, each in rates.items()}
    for way, baseline, target in [
        ("a cap", "no product", 0.9),
        *((s, "a cap", 0.7) for s in stores),
    ]:
        ratio = rate[way] / rate[baseline]
        print(
            f"a service, {way} / {baseline}: {rate[way]:.1f} and {rate[baseline]:.1f} a second, "
            f"{ratio:.2f}x  target {target}x: {'met' if ratio >= target else 'MISSED'}"
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["model"]:
        asyncio.run(model())
    elif sys.argv[1:]:
        asyncio.run(service(*sys.argv[1:]))
    else:
        compare()
