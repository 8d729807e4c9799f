"""An attempt as one script to read: the options of `sbatch`, its ticket, and the files that this names."""

from __future__ import annotations

import shlex

from airflow_jobgrid.backends.base import Launch
from airflow_jobgrid.backends.slurm import options
from airflow_jobgrid.backends.slurm.config import Slurm
from airflow_jobgrid.backends.slurm.tickets import Ticket


def as_one_script(config: Slurm, launch: Launch) -> str:
    folder = f"{config.workdir}/{launch.name}"
    lines = ["#!/usr/bin/env bash"]
    for option in options.for_job(config, launch.spec, launch.owner):
        name, equals, value = option.partition("=")
        lines.append(f"#SBATCH {name}{equals}{shlex.quote(value) * bool(equals)}")
    for role, text in launch.spec.texts.items():
        lines += ["", f"# The file {role}:", *(f"#   {line}" for line in text.splitlines())]
    lines += ["", "# The wrapper claims the attempt, calls these functions, and records the end."]
    return "\n".join([*lines, Ticket(launch, folder).text()])
