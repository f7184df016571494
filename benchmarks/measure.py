"""Times several ways of doing one job in turn, so that a busy machine slows them all alike."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("fullsend-otel"))


def interleaved(rounds, **jobs):
    """The median seconds of each job, after one round that warms the caches."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def process(*argv, stdin=b""):
    def job():
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([*map(str, argv)], input=stdin, check=True, **quiet)

    return job


def python(source, *args):
    return process(sys.executable, "-c", source, *args)


def peak_megabytes(*argv):
    # Asked of a small new process, because a child's figure starts from its parent's size.
    probe = (
        "import resource, subprocess as s, sys\n"
        "s.run(sys.argv[1:], stdin=s.DEVNULL, stdout=s.DEVNULL, stderr=s.DEVNULL, check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    kilobytes = subprocess.check_output([sys.executable, "-S", "-c", probe, *map(str, argv)])
    return int(kilobytes) / 1024


def row(work, ours, baseline, target=None):
    def shown(seconds):
        return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"

    ratio = ours / baseline
    verdict = (
        "" if target is None else f"  target {target}x: {'met' if ratio <= target else 'MISSED'}"
    )
    print(f"{work:<52}{shown(ours):>12}{shown(baseline):>12}{ratio:>7.2f}x{verdict}", flush=True)
