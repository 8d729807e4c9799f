"""Jobs as Slurm batch jobs and arrays, through Slurm's own commands and one shared folder."""
