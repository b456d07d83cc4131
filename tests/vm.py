"""Boots Debian's kernel and systemd under QEMU, on a copy-on-write view of this host's files."""

import shlex
import shutil
import subprocess

from support import BUILD, need

_MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay"]
_INIT = """#!/busybox sh
/busybox mkdir /bin /host /upper /new; /busybox --install /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t tmpfs tmpfs /upper; mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/host,upperdir=/upper/files,workdir=/upper/work overlay /new
mount -t tmpfs tmpfs /new/tmp; mkdir /new/results
mount -t 9p -o trans=virtio,version=9p2000.L results /new/results
rm -f /new/etc/fstab /new/.dockerenv; cp /guest.service /new/etc/systemd/system
exec switch_root /new /lib/systemd/systemd --unit=guest.service
"""
_UNIT = """[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
ExecStart={}
StandardOutput=file:/results/log
"""


def run_in_vm(folder, *command):
    """The command finds the folder at /results. The machine has no network."""
    home, initial = BUILD / "vm", folder / "initramfs"
    need((home / ".installed").exists(), "Debian's kernel; run make test-full")
    (kernel,) = home.glob("boot/vmlinuz-*")
    release = kernel.name.removeprefix("vmlinuz-")
    subprocess.run(["depmod", "-b", home, release], check=True)
    listing = ["modprobe", "-d", home, "-S", release, "--show-depends", "--all", *_MODULES]
    lines = subprocess.check_output(listing, text=True).splitlines()
    (initial / "modules").mkdir(parents=True)
    for number, module in enumerate(dict.fromkeys(line.split()[1] for line in lines)):
        shutil.copy(module, initial / f"modules/{number:02}.ko")
    shutil.copy(home / "bin/busybox", initial)
    (initial / "guest.service").write_text(_UNIT.format(shlex.join(map(str, command))))
    (initial / "init").write_text(_INIT)
    (initial / "init").chmod(0o755)
    subprocess.run(
        "find . | cpio --quiet -o -H newc >../initrd", shell=True, cwd=initial, check=True
    )

    qemu = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "3G"]
    qemu += ["-nodefaults", "-no-reboot", "-display", "none", "-serial", f"file:{folder}/console"]
    qemu += ["-kernel", kernel, "-initrd", folder / "initrd", "-append", "console=ttyS0 panic=-1"]
    share = "local,security_model=none,multidevs=remap,mount_tag="
    qemu += [
        "-virtfs",
        f"{share}host,path=/,readonly=on",
        "-virtfs",
        f"{share}results,path={folder}",
    ]
    subprocess.run(qemu, check=True, timeout=1800)
