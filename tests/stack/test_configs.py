"""The configs pass their programs' checks, and agree with each other and with the docs."""

import re
import runpy
import subprocess

import pytest
import yaml
from local_stack import CONFIG, program

from stack.grafana_queries import DASHBOARD, PANELS

RULE_TESTS = sorted((CONFIG / "rule-tests").glob("*.yml"))
RULES = [
    rule
    for group in yaml.safe_load((CONFIG / "rules.yml").read_text())["groups"]
    for rule in group["rules"]
]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}


@pytest.mark.stack
@pytest.mark.parametrize(
    "argv",
    [
        ["promtool", "test", "rules", *RULE_TESTS],
        ["promtool", "check", "config", "prometheus.yml"],
        ["amtool", "check-config", "alertmanager.yml"],
    ],
    ids=["rules", "prometheus", "alertmanager"],
)
def test_tools_accept_the_configs(argv):
    done = subprocess.run([program(argv[0]), *argv[1:]], cwd=CONFIG, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", ALERTS)
def test_alert_is_tested_silent_then_firing_then_recovered(name):
    stories = [
        "".join(
            "F" if check["exp_alerts"] else "-"
            for check in case["alert_rule_test"]
            if check["alertname"] == name
        )
        for path in RULE_TESTS
        for case in yaml.safe_load(path.read_text())["tests"]
    ]
    assert any(re.search("-F+-", story) for story in stories)


@pytest.mark.parametrize("name", ALERTS)
def test_alert_links_to_its_section_of_the_runbook(name):
    assert ALERTS[name]["annotations"]["runbook_url"].endswith(f"#{name.lower()}")
    runbook = (CONFIG.parent / "docs" / "runbook.md").read_text()
    assert re.search(rf"^## {name}\n\n[^#]+^1\. ", runbook, re.M), "no section with steps"


def test_every_series_that_a_rule_reads_is_made_somewhere():
    collector = yaml.safe_load((CONFIG / "collector.yaml").read_text())
    made = {metric["name"] for metric in collector["connectors"]["signal_to_metrics"]["spans"]}
    made |= {rule["record"] for rule in RULES if "record" in rule}
    read = set(re.findall(r"[\w:]*fullsend[_:][\w:]+\b(?!=)", str(RULES)))  # but no label
    assert read - made == set()


def test_dashboard_is_what_its_script_builds():
    script = runpy.run_path(str(CONFIG / "grafana" / "build_dashboard.py"))
    assert script["OUTPUT"].read_text() == script["render"]()


def test_dashboard_refreshes_names_its_bars_and_starts_with_what_needs_action():
    assert DASHBOARD["refresh"]
    top = {title for title, panel in PANELS.items() if panel["gridPos"]["y"] == 0}
    assert {"Alerts firing", "How full each shared budget is"} <= top
    budgets = PANELS["How full each shared budget is"]["fieldConfig"]["defaults"]
    assert [step["value"] for step in budgets["thresholds"]["steps"]] == [None, 0.8, 1]
    assert budgets["color"]["mode"] == "thresholds"
    for panel in PANELS.values():
        shown = panel["fieldConfig"]["defaults"]
        assert shown["unit"] != "currencyUSD" or "decimals" not in shown
        if panel["type"] == "bargauge":
            label = re.fullmatch(r"{{(\w+)}}", panel["targets"][0]["legendFormat"])[1]
            assert shown["displayName"] == f"${{__field.labels.{label}}}"


def test_compose_pins_images_mounts_real_files_and_publishes_on_loopback():
    services = yaml.safe_load((CONFIG / "compose.yaml").read_text())["services"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        sources = [volume.split(":")[0] for volume in service["volumes"]]
        assert all((CONFIG / source).exists() for source in sources if source.startswith("."))

    manifest = (CONFIG / "builder-manifest.yaml").read_text()
    assert set(re.findall(r" v(0\.\S+)", manifest)) == {
        services["collector"]["image"].split(":")[1]
    }


def test_compose_pins_the_releases_that_the_alert_tests_are_built_from():
    services = yaml.safe_load((CONFIG / "compose.yaml").read_text())["services"]
    targets = (CONFIG.parent / "tests/backends/backends.mk").read_text()
    for name in ("prometheus", "alertmanager"):
        assert f".tools/{name}-{services[name]['image'].split(':v')[1]}/" in targets
