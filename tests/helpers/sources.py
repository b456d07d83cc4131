"""Builds from a copy of the sources, since one in the checkout would replace libraries in use."""

import os
import shutil
import subprocess
import sys

from tests.helpers.support import ROOT


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def copy_sources(clone):
    listing = ["git", "-c", "safe.directory=*", "ls-files", "-z", "-co", "--exclude-standard"]
    for name in filter(None, run(*listing, cwd=ROOT).split("\0")):
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    return clone


def build_wheel(folder, **variables):
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    run(*pip, "-w", folder / "dist", copy_sources(folder / "clone"), env=os.environ | variables)
    (wheel,) = (folder / "dist").iterdir()
    return wheel
