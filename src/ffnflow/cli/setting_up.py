"""`ffnflow init` and `ffnflow add-horovod`."""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from ffnflow import layout
from ffnflow.errors import UserError


def init(arguments: argparse.Namespace) -> None:
    folder, starter = arguments.folder.expanduser(), layout.shipped("workflow/starter")
    files = {Path(file.name): file for file in starter.iterdir()}
    files |= {Path("slurm", file.name): file for file in layout.shipped("profiles/slurm").iterdir()}
    del files[Path("slurm/rules.yaml")]  # a copy would keep the values of this release for good
    if taken := sorted(str(name) for name in files if (folder / name).exists()):
        raise UserError(f"{folder} already has {', '.join(taken)}. Choose a new folder.")
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / name)
    print(
        f"Wrote {', '.join(sorted(map(str, files)))}. Name your volumes in config.yaml, then:\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  ffnflow check config.yaml\n"
        "  ffnflow run config.yaml                   # on this machine\n"
        "  ffnflow run config.yaml --profile slurm   # after editing slurm/site.yaml"
    )


def add_horovod(_: argparse.Namespace) -> None:
    """Build Horovod with pip, which must be handed uv's settings from pyproject.toml."""
    project = tomllib.loads(layout.shipped("pyproject.toml").read_text(encoding="utf-8"))
    if not (os.environ.get("CXX") or shutil.which("c++")) or not shutil.which("make"):
        raise UserError("Horovod needs make and a C++ compiler. environment.yaml supplies both.")
    if not importlib.util.find_spec("pip"):
        raise UserError(f"This needs pip. Add it with `{sys.executable} -m ensurepip`.")
    uv = project["tool"]["uv"]
    settings = uv["extra-build-variables"]["horovod"]
    variables = settings | dict(os.environ)
    for key in ("CXXFLAGS", "LDFLAGS"):
        variables[key] = f"{os.environ.get(key, '')} {settings[key]}"
    variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    tools = ["cmake>=3.25", "setuptools", "wheel", *uv["dependency-metadata"][0]["requires-dist"]]
    anew = ["--force-reinstall", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
    for arguments in (tools, [*anew, *project["project"]["optional-dependencies"]["horovod"]]):
        done = subprocess.run([sys.executable, "-m", "pip", "install", *arguments], env=variables)
        if done.returncode:
            raise UserError(
                "Horovod was not built. Workers will average their gradients through MPI."
            )
    print("Built Horovod. `ffnflow doctor` tries it.")
