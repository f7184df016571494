"""A real PostgreSQL server and PgBouncer of the tests' own, on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import wait_for

PASSWORD = "hunter2"
# The servers refuse to run as root.
_USER = "postgres" if os.geteuid() == 0 else None


class Postgres:
    def __init__(self):
        found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
        self._programs = Path(found).resolve().parent
        self._folder = Path(tempfile.mkdtemp())
        self._databases = 0
        self.port = _free_port()

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        if _USER:
            shutil.chown(self._folder, _USER)
        self._run("initdb", "-D", "data", "-U", "test", "-A", "scram-sha-256", "--pwfile=password")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        settings = f"-c listen_addresses=127.0.0.1 -p {self.port} -c unix_socket_directories="
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", settings, "start")

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def crash(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def new_database(self, *flags):
        self._databases += 1
        name = f"test{self._databases}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "test", *flags, name)
        return f"postgresql://test:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *args):
        subprocess.run(
            [self._programs / program, *args],
            cwd=self._folder,
            user=_USER,
            env={"PGPASSWORD": PASSWORD, "LC_ALL": "C.UTF-8"},
            stdout=subprocess.DEVNULL,
            check=True,
        )


@contextmanager
def pgbouncer(server, url):
    """Yields `url` as reached through PgBouncer, with one server connection for all clients."""
    port = _free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text(f'"test" "{PASSWORD}"\n')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=folder, user=_USER) as process:
            try:
                wait_for(lambda: _listens(port))
                yield url.replace(f":{server.port}/", f":{port}/")
            finally:
                process.kill()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
