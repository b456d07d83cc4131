"""A fresh Debian 12 in a folder. Its processes end with the script that started them."""

import shutil
from contextlib import contextmanager

from tests.helpers.sources import run

# No service manager runs, so a script starts the server by itself.
_PRELUDE = """set -eu
mount -t proc proc /proc; mount -t sysfs sysfs /sys
export DEBIAN_FRONTEND=noninteractive
echo 'APT::Get::Assume-Yes "true"; APT::Get::allow-downgrades "true";' >/etc/apt/apt.conf.d/yes
apt-get -qq update
apt-get -qq install --no-install-recommends postgresql-common >/dev/null
echo "listen_addresses = ''" >>/etc/postgresql-common/createcluster.conf
"""


@contextmanager
def bare_debian(root):
    """Yields a function that runs a shell script in it, and returns what that printed."""
    mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    enter = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "chroot", root, "bash", "-xc"]
    try:
        run("debootstrap", "--variant=minbase", "--include=sudo", "bookworm", root, mirror)
        shutil.copy("/etc/hosts", root / "etc")  # the way to the registries is this host's
        yield lambda script: run(*enter, _PRELUDE + script, env={"PATH": "/usr/sbin:/usr/bin"})
    finally:
        shutil.rmtree(root)
