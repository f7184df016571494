"""What the tests of nested runs share."""

from support import metrics, python, run_dirs


def program(body, arguments=""):
    """A process that does `body` in the one iteration of a run named inner."""
    return python(f"""
        from fullsend_otel import Run
        with Run("inner", {arguments}) as run, run.iteration() as iteration:
            {body}
    """)


def by_name():
    return {each["agent"]: each for each in map(metrics, run_dirs())}
