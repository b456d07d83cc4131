"""A cluster in PID, mount, network and IPC namespaces of its own, on an overlay file system."""

import subprocess
from contextlib import suppress

import psutil
import psycopg
from psycopg.conninfo import make_conninfo

from pgsonde_probes.server import find_server
from pgsonde_workloads.cluster import Cluster
from tests.helpers.support import wait_until

DATA = "/pgsonde-test/data"
# As in the usual images, /var/run is an absolute link, and the socket is behind it.
_SCRIPT = f"""
mkdir "$1/layers"; mount -t tmpfs tmpfs "$1/layers"; cd "$1/layers"
mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
install -d -o nobody root/pgsonde-test root/pgsonde-test/sockets
ln -s /pgsonde-test/sockets root/pgsonde-test/run
cp -a "$1/data" root{DATA}
mkdir root/pgsonde-test/pg
cp -aL "$2/../bin" "$2/../lib" "$2/../share" root/pgsonde-test/pg
mount -t proc proc root/proc; mount --rbind /dev root/dev
shift 2
exec chroot root setpriv --reuid=nobody --regid=nogroup --clear-groups --pdeathsig=KILL \\
    /pgsonde-test/pg/bin/postgres -D {DATA} -k /pgsonde-test/run --listen_addresses= "$@"
"""


class Container(Cluster):
    def start(self):
        namespaces = ["--mount", "--pid", "--net", "--ipc", "--fork", "--kill-child"]
        options = [f"--{name}={value}" for name, value in self.settings.items()]
        command = [
            "unshare",
            *namespaces,
            "sh",
            "-ec",
            _SCRIPT,
            "sh",
            self.sandbox.path,
            self.bindir,
        ]
        with self.log.open("a") as log:
            self.runtime = subprocess.Popen([*command, *options], stderr=log)
        self.pid = wait_until(psutil.Process(self.runtime.pid).children)[0].pid
        self.root = f"/proc/{self.pid}/root/pgsonde-test"
        self.conninfo = make_conninfo(self.conninfo, host=f"{self.root}/sockets")
        self.major_version = wait_until(self._version)
        self.data_directory = DATA

    def _version(self):
        assert self.runtime.poll() is None, self.log.read_text()
        with suppress(psycopg.OperationalError), self.session() as session:
            return session.info.server_version // 10000

    @property
    def server(self):
        return find_server(pid=self.pid)

    def __exit__(self, *error):
        self.runtime.kill()
        self.runtime.wait()
        super().__exit__(*error)
