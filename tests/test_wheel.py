import subprocess
import sys
from pathlib import Path

from support import ROOT, cli, costing


def test_the_wheel_is_typed_and_runs_outside_the_checkout():
    dist, site = Path("dist").absolute(), Path("site").absolute()
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", dist]
    subprocess.run(build, cwd=ROOT, check=True)
    install = "-m pip install --quiet --no-index --no-deps --disable-pip-version-check --target"
    subprocess.run([sys.executable, *install.split(), site, *dist.iterdir()], check=True)
    env = {"PYTHONPATH": str(site)}

    where = [sys.executable, "-c", "import fullsend_otel; print(*fullsend_otel.__path__)"]
    assert subprocess.check_output(where, env=env, text=True) == f"{site}/fullsend_otel\n"
    assert (site / "fullsend_otel/py.typed").exists() and (site / "bin/fullsend-otel").exists()
    assert cli("run", *costing(1.25), env=env).returncode == 0
    assert "$1.25" in cli("report", "--format", "html", env=env).stdout
