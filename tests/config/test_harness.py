import hashlib
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from fullsend_otel import ConfigError, Run
from fullsend_otel._config import harness
from fullsend_otel._config.harness import load_harness

from support import ROOT, cli, costing, metrics, run_dirs

UPSTREAM = ROOT.parent / "shared/fullsend/harness"


def write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(content):
    return load_harness(write(".fullsend/harness/code.yaml", content))


def digest(content):
    return hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    ("spelling", "cap"),
    [
        *[("5e-2", 0.05), ("1e3", 1000), ("1.0e3", 1000), ("+.5", 0.5), (".5", 0.5), ("5.", 5)],
        *[("08", 8), ("0o10", 8), ("010", 8), ("0x10", 16), ("1_000", 1000), ("5 # dollars", 5)],
        *[("null", 0), ("~", 0), ("", 0)],
    ],
)
def test_numbers_read_as_upstream_reads_them(spelling, cap):
    assert load(f"max_cost_usd: {spelling}").max_cost_usd == cap


@pytest.mark.parametrize(
    "spelling",
    [
        *['"5"', "'5'", "!!str 5", "inf", "1e999", "true", "yes", "1:30", "$5", "[5]", "1,50"],
        *["-1", "-.5", ".nan", ".inf", "-.inf", "5\nmax_cost_usd: 6"],
    ],
)
def test_anything_else_is_an_error_that_names_the_file_and_field(spelling):
    with pytest.raises(ConfigError, match=r"code\.yaml.*max_cost_usd"):
        load(f"max_cost_usd: {spelling}")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfmax_cost_usd: 2\r\n\r\nmodel: opus\r\n",
        "max_cost_usd: 2\n".encode("utf-16"),
        b"---\nmax_cost_usd: 2\n---\n",
        b"limits: &limits {max_cost_usd: 2}\n<<: *limits\n",
    ],
)
def test_a_file_as_people_save_it(content):
    assert load(content).max_cost_usd == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"max_cost_usd: 2 # \xe9\n", "not UTF-8"),
        (b"- a list", "must be a mapping"),
        (b"max_cost_usd:5", "must be a mapping"),
        (b"a: 1\n---\nmax_cost_usd: 2", "several YAML documents"),
        (b"a: " + b"[" * 5000, "nested more than"),
        (b"#" * (2**20 + 1), "larger than"),
        (b"a: 1\n\tb: 2", "line 2"),
        (b"timeout_minutes: -1", "timeout_minutes"),
        (b"validation_loop: {feedback_mode: add}", "validation_loop.feedback_mode"),
        (b"base: missing.yaml", "missing.yaml: cannot be read"),
        (b"base: code.yaml", "cycle"),
        (b"base: ../../outside.yaml", "outside the fullsend directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_harness_that_cannot_be_resolved_never_runs(content, cause):
    done = cli("run", "--harness", write(".fullsend/harness/code.yaml", content), "touch", "ran")
    assert done.returncode == 2
    assert run_dirs() == []
    assert Path("ran").exists() is False
    assert "code.yaml" in done.stderr
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("child", "cap"), [("", 5), ("max_cost_usd: ~", 5), ("max_cost_usd: 0", 0)]
)
def test_the_cap_inherits_by_presence_and_the_timeout_by_value(child, cap):
    write(".fullsend/base.yaml", "max_cost_usd: 5\ntimeout_minutes: 7\nmodel: opus")
    harness = load(f"base: ../base.yaml\ntimeout_minutes: 0\n{child}")
    assert harness.max_cost_usd == cap
    assert harness.timeout_minutes == 7
    assert harness.model == "opus"


def test_five_ancestors_are_the_most():
    for number in range(1, 6):
        write(f".fullsend/harness/{number}.yaml", f"base: {number + 1}.yaml")
    write(".fullsend/harness/6.yaml", "max_cost_usd: 3")
    assert load("base: 2.yaml").max_cost_usd == 3
    with pytest.raises(ConfigError, match="more than 5 ancestors"):
        load("base: 1.yaml")


def test_a_link_out_of_the_fullsend_directory_is_refused():
    load("")
    Path(".fullsend/harness/link.yaml").symlink_to(write("outside.yaml", "model: x"))
    with pytest.raises(ConfigError, match="outside"):
        load("base: link.yaml")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("max-cost-usd: 5", "max-cost-usd is ignored; did you mean max_cost_usd?"),
        ("max_cost_usd:", "max_cost_usd is empty"),
        ("", "is empty, and so sets no cap"),
        ("limits: {max_cost_usd: 5}", "limits.max_cost_usd has no effect"),
        ("hard_cap: true", "hard_cap is ignored"),
        ("maxCostUSD: 5", "did you mean max_cost_usd?"),
        ("max_budget_usd: 5", "did you mean max_cost_usd?"),
        ("validation_loop: {max_iteration: 2}", "did you mean max_iterations?"),
        ("forge: {github: {max_cost_usd: 5}}", "forge.github.max_cost_usd has no effect"),
        ("overlays: [{when: x, max_cost_usd: 5}]", "overlays[0].max_cost_usd has no effect"),
        ("forge: {max_cost_usd: 5}", "forge.max_cost_usd has no effect"),
        ("overlays: [{set: {max-cost-usd: 5}}]", "overlays[0].set.max-cost-usd has no effect"),
    ],
)
def test_a_cap_that_does_nothing_is_warned_of(content, warning, caplog):
    assert load(content).max_cost_usd == 0
    assert warning in caplog.text


def test_a_cap_that_is_merged_from_an_anchor_is_not_warned_of(caplog):
    assert load("defaults: &d {max_cost_usd: 5}\n<<: *d").max_cost_usd == 5
    assert caplog.text == ""


def test_the_command_takes_all_from_the_harness_and_a_flag_outranks_it():
    write(".fullsend/scripts/my check.sh", '#!/bin/sh\necho "in $TARGET_REPO_DIR"; exit 1').chmod(
        0o755
    )
    loop = "{script: scripts/my check.sh, max_iterations: 3.9, feedback_mode: append}"
    path = write(".fullsend/harness/code.yaml", f"max_cost_usd: 2\nvalidation_loop: {loop}")
    agent = ["sh", "-c", 'cat; "$@"', "sh", *costing(1)]
    done = cli("run", "--harness", path, *agent)
    assert done.returncode == 124
    assert metrics()["iterations"] == 2
    assert metrics()["agent"] == "code"
    assert f"in {Path.cwd()}" in done.stdout
    done = cli("run", "--harness", path, "--max-cost-usd", 0, "--output-dir", "b", *agent)
    assert done.returncode == 1
    assert metrics(run_dirs("b")[0])["iterations"] == 3


def test_from_harness_takes_overrides():
    path = write("code.yaml", "max_cost_usd: 2\nvalidation_loop: {max_iterations: 9}")
    with Run.from_harness(path, name="mine", max_cost_usd=None) as run:
        for iteration in run:
            iteration.record(cost_usd=1)
    assert run.result.iterations == 2
    assert metrics()["agent"] == "mine"


BASE = b"max_cost_usd: 4\nvalidation_loop: {script: check.sh, max_iterations: 2}\n"


@pytest.fixture
def origin(monkeypatch):
    """An https server on loopback, whose /ok/ is on the allow-list."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if "moved" in self.path else 200)
            self.send_header("location", "/other/base.yaml")
            self.end_headers()
            with suppress(OSError):
                for _ in range(100 if "slow" in self.path else 0):
                    self.wfile.write(b"#")
                    time.sleep(0.05)
                self.wfile.write(b"#" * 2**21 if "huge" in self.path else BASE)

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(write("ca.pem", authority.cert_pem.bytes())))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"https://127.0.0.1:{server.server_address[1]}"
        write(".fullsend/config.yaml", f"allowed_remote_resources: ['{url}/ok/', '{url[:-1]}']")
        yield url, asked
        server.shutdown()


def test_a_remote_base_is_fetched_but_its_script_is_never_run(origin):
    write(".fullsend/check.sh", "#!/bin/sh\ntouch ran").chmod(0o755)
    harness = load(f"base: {origin[0]}/ok/base.yaml#sha256={digest(BASE)}")
    assert harness.max_cost_usd == 4
    assert harness.max_iterations == 2
    done = cli("run", "--harness", harness.path, "true")
    assert done.returncode == 2
    assert ("--validate" in done.stderr) is True
    assert cli("run", "--harness", harness.path, "--validate", "true", "true").returncode == 0
    assert not Path("ran").exists()


def test_the_base_layer_may_allow_a_fetch_and_an_empty_list_above_it_forbids_all(origin):
    reference = f"base: {origin[0]}/ok/base.yaml#sha256={digest(BASE)}"
    Path(".fullsend/config.yaml").rename(".fullsend/config.base.yaml")
    write(".fullsend/config.yaml", "allowed_remote_resources: ['https://other.test/']")
    assert load(reference).max_cost_usd == 4
    write(".fullsend/config.yaml", "allowed_remote_resources: []")
    with pytest.raises(ConfigError, match="allowed_remote_resources"):
        load(reference)


def test_upstreams_cache_comes_first_and_is_checked(origin):
    reference = f"base: {origin[0]}/other/base.yaml#sha256={digest(BASE)}"
    cached = write(f".fullsend/.fullsend-cache/resources/sha256/{digest(BASE)}/content", BASE)
    assert load(reference).max_cost_usd == 4
    cached.write_text("max_cost_usd: 0")
    with pytest.raises(ConfigError, match="does not match"):
        load(reference)
    assert origin[1] == []


@pytest.mark.parametrize(
    ("path", "pin", "cause", "requests"),
    [
        ("/other/base.yaml", digest(BASE), "allowed_remote_resources", 0),
        ("/ok/%2e%2e/other/base.yaml", digest(BASE), "allowed_remote_resources", 0),
        ("/ok/base.yaml", "", "must be pinned", 0),
        ("/ok/base.yaml", digest(b"other"), "does not match", 1),
        ("/ok/moved.yaml", digest(BASE), "HTTP 302", 1),
        ("/ok/huge.yaml", digest(BASE), "larger than", 1),
        ("/ok/slow.yaml", digest(BASE), "not fetched within", 1),
    ],
)
def test_a_remote_base_is_refused(origin, path, pin, cause, requests, monkeypatch):
    if "slow" in path:
        monkeypatch.setattr(harness, "FETCH_SECONDS", 2)
    with pytest.raises(ConfigError, match=cause):
        load(f"base: {origin[0]}{path}#sha256={pin}")
    assert len(origin[1]) == requests


@pytest.mark.skipif(not UPSTREAM.is_dir(), reason="needs ../shared")
def test_every_upstream_harness_whose_base_is_at_hand_loads(caplog):
    files = sorted(UPSTREAM.glob("*/*.yaml"))
    for file in files:
        content = file.read_bytes()
        write(f".fullsend/.fullsend-cache/resources/sha256/{digest(content)}/content", content)
    loaded = {
        f"{file.parent.name}/{file.stem}": load(file.read_bytes())
        for file in files
        if file.parent.name != "adopters"
    }
    inherited = loaded["rhdh-overlays/review"]
    assert inherited.timeout_minutes == 20
    assert inherited.max_iterations == 2
    assert inherited.model == "opus"
    assert loaded["agents-feedback-mode/fix"].feedback
    assert "did you mean" not in caplog.text
