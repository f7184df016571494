"""Starts the command by forking a process that has its imports done, as they are most of its time.

The command is still a process of its own, with the caller's streams, directory and environment.
Signals do not reach it, so a test that sends one starts `COMMAND`.
"""

import marshal
import os
import socket
import sys

_LIBRARIES = (
    *("opentelemetry.exporter.otlp.proto.http.trace_exporter", "apprise", "psutil", "psycopg"),
    *("opentelemetry.exporter.otlp.proto.grpc.trace_exporter", "platformdirs"),
    "sqlalchemy.dialects.postgresql.psycopg",
)


def call(address, *args):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps((args, os.getcwd(), dict(os.environ))))
        server.shutdown(socket.SHUT_WR)
        sys.exit(int(server.makefile().read() or 137))


def serve(address):
    import gc
    import importlib
    import pkgutil
    import select
    import signal

    import fullsend_otel
    from fullsend_otel._config import prices

    ours = [each.name for each in pkgutil.walk_packages(fullsend_otel.__path__, "fullsend_otel.")]
    for name in (*_LIBRARIES, *ours):
        if not name.endswith("__main__"):
            importlib.import_module(name)
    prices.preload_prices()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(flush=True)
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            with listener.accept()[0] as caller:
                if not os.fork():
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _run_command(caller)
    os.unlink(address)
    os.rmdir(os.path.dirname(address))


def _run_command(caller):
    import atexit
    import tempfile
    import threading
    import traceback

    from fullsend_otel._cli import main

    for number, fd in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(fd, number)
        os.close(fd)
    args, folder, env = marshal.loads(caller.makefile("rb").read())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir, status = None, 1
    try:
        main(args, prog_name="fullsend-otel")
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        # As at any exit, but without freeing every module, which takes longer than most commands.
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        caller.sendall(b"%d" % status)
        os._exit(status)


if __name__ == "__main__":
    {"call": call, "serve": serve}[sys.argv[1]](*sys.argv[2:])
