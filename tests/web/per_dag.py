"""An auth manager with permissions on single DAGs, which Airflow's simple one lacks."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    """`ann` has only DAGs whose id starts with her name. `lou` may read no logs and no XComs."""

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username == "ann" and details and details.id and not details.id.startswith("ann"):
            return False
        if user.username == "lou" and access_entity and access_entity.name in {"TASK_LOGS", "XCOM"}:
            return False
        return super().is_authorized_dag(
            method=method, user=user, access_entity=access_entity, details=details
        )
