"""The command lines that run a job's image. They run in the batch's folder, and hold no variable's value."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence

from airflow_jobgrid.core.spec import JobSpec

FOLDER = "/jobgrid"  # where a container sees the batch's folder
PROGRAMS = {"apptainer": "apptainer", "pyxis": "srun"}
VARIABLE_PREFIXES = {"apptainer": "APPTAINERENV_"}  # Without it, the image's own values would win.

_NEEDS_NO_SCHEME = re.compile(r"/|\w[\w-]*://")


def command_line(engine: str, spec: JobSpec, argv: Sequence[str], workdir: str, names: Sequence[str]) -> str:
    """`names` are those of the job's variables."""
    image = spec.image or ""
    mounts = ",".join(_mounts(spec, workdir))
    if engine == "apptainer":
        is_own_command = not (spec.command or spec.script) and list(argv) == list(spec.args)
        words = ["apptainer", "--quiet", "run" if is_own_command else "exec", "--no-eval"]
        words += ["--nv"] * bool(spec.gpu) + ["--bind", mounts, "--pwd", workdir]
        return shlex.join([*words, image if _NEEDS_NO_SCHEME.match(image) else f"docker://{image}", *argv])
    words = ["srun", "--quiet", "--overlap", "--nodes=1", "--ntasks=1"]
    words += [f"--container-image={_for_enroot(image)}", f"--container-workdir={workdir}"]
    words += [f"--container-env={','.join(names)}", f"--container-mounts={mounts}"]
    return f'{shlex.join(words)} --nodelist="$SLURMD_NODENAME" {shlex.join(argv)}'


def _mounts(spec: JobSpec, workdir: str) -> list[str]:
    # Relative, since the absolute path might hold the commas and colons that separate mounts.
    mounts = [f"./:{FOLDER}"]
    mounts += [f"{mount.host_path}:{mount.path}{':ro' * mount.read_only}" for mount in spec.mounts]
    for number, secret in enumerate(spec.secrets):
        if secret.path and not spec.is_in_own_folder(secret.path):
            mounts.append(f"./secrets/{number}:{posixpath.join(workdir, secret.path)}:ro")
    return mounts


def _for_enroot(image: str) -> str:
    """Enroot writes `#` after a registry's host."""
    host, slash, rest = image.partition("/")
    is_registry = slash and "#" not in image and not rest.startswith("/") and set(host) & set(".:")
    return f"{host}#{rest}" if is_registry else image
