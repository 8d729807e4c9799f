"""Slurm from real Airflow. The ways in which its jobs go wrong are in `tests/backends/slurm`."""

import json


def test_the_example_runs_over_ssh(airflow, slurm_cluster, tmp_path):
    login = slurm_cluster.connections["login"]
    ssh = {"host": login["host"], "port": int(login["port"]), "login": login["login"]}
    ssh["extra"] = json.dumps({name: login[name] for name in ("key_file", "known_hosts")})
    airflow.api("POST", "/connections", {"connection_id": "login_node", "conn_type": "ssh", **ssh})
    extra = json.dumps({"backend": "slurm", "workdir": str(tmp_path), "ssh_conn_id": "login_node"})
    airflow.api("POST", "/connections", {"connection_id": "hpc", "conn_type": "jobgrid", "extra": extra})
    assert airflow.trigger("words_on_slurm").wait() == "success"
