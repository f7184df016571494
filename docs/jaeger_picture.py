"""Makes jaeger.png: the trace of tracing.md's Python loop, in Jaeger's own page.

Run it with `make picture-jaeger`. Only conda-forge's Jaeger 1.31 comes with its page built. That
release reads no OTLP, so the trace is opened as a file in Jaeger's own format.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from backends.round_trip import serving
from playwright.sync_api import sync_playwright

from support import example, root_span, run_dir, spans

DOCS = Path(__file__).parent
URL = "http://127.0.0.1:16686"
# Shows every tag without scrolling, and hides the icons whose font is on the internet.
STYLE = ".KeyValueTable {max-height: none !important} .anticon {visibility: hidden}"


def tags(attributes):
    return [{"key": key, "value": value} for key, value in attributes.items()]


def microseconds(nanoseconds):
    return int(nanoseconds) // 1000


def as_jaegers(span):
    start = microseconds(span["startTimeUnixNano"])
    parent = {"refType": "CHILD_OF", "traceID": span["traceId"], "spanID": span.get("parentSpanId")}
    failed = {"error": True} if span["status"]["code"] == 2 else {}
    return {
        "traceID": span["traceId"],
        "spanID": span["spanId"],
        "operationName": span["name"],
        "references": [parent] if parent["spanID"] else [],
        "startTime": start,
        "duration": microseconds(span["endTimeUnixNano"]) - start,
        "tags": tags(span["attributes"] | failed),
        "logs": [
            {
                "timestamp": microseconds(event["timeUnixNano"]),
                "fields": tags({"event": event["name"], **event["attributes"]}),
            }
            for event in span["events"]
        ],
        "processID": "p",
    }


def write_trace(folder):
    """Run the page's loop, and return the file that has its trace."""
    program = example("guides/tracing.md", "python")
    # Each iteration takes a second, so that its bar can be seen.
    program = f"import time\n{program}            time.sleep(1)\n"
    subprocess.run([sys.executable, "-c", program], env={"FULLSEND_OTEL_DIR": folder}, check=True)
    root = root_span(run_dir(folder))
    trace = {
        "traceID": root["traceId"],
        "spans": list(map(as_jaegers, spans(run_dir(folder)))),
        "processes": {"p": {"serviceName": root["resource"]["service.name"], "tags": []}},
    }
    path = Path(folder, "trace.json")
    path.write_text(json.dumps({"data": [trace]}))
    return path


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        serving([Path(sys.argv[1]).absolute()], {}, URL),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 1490})
        page.goto(f"{URL}/search")
        page.get_by_text("JSON File").click()
        page.set_input_files("input[type=file]", write_trace(folder))
        page.locator(".ResultItemTitle").click()
        page.add_style_tag(content=STYLE)
        page.locator(".TracePageHeader--titleLink").click()
        page.locator(".span-name").nth(2).click()
        page.locator(".AccordianLogs--header").click()
        page.locator(".span-name").first.click()
        page.locator(".AccordianKeyValues--header").first.click()
        page.mouse.move(0, 0)
        page.screenshot(path=DOCS / "jaeger.png")


if __name__ == "__main__":
    main()
