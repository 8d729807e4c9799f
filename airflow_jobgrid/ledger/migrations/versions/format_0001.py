"""The first format."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "jobgrid_identity",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("sequence_floor", sa.BigInteger(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "jobgrid_target",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("backend", sa.JSON(none_as_null=True)),
        sa.Column("ceiling", sa.JSON(none_as_null=True)),
        sa.Column("limits", sa.JSON(none_as_null=True)),
        sa.Column("revision", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("host", sa.Text()),
        sa.Column("holder", sa.Text()),
        sa.Column("lease_token", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("lease_expires_at", sa.Double(), server_default="0", nullable=False),
        sa.Column("waiting", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "jobgrid_controller",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("sends_metrics", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "jobgrid_group",
        sa.Column("id", Id, nullable=False),
        sa.Column("parent_id", Id),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("map_index", sa.Integer(), nullable=False),
        sa.Column("cancel_after_n_failures", sa.Integer()),
        sa.Column("done_task", sa.Text(), nullable=False),
        sa.Column("member_tasks", sa.JSON(), nullable=False),
        sa.Column("job_tasks", sa.JSON(), nullable=False),
        sa.Column("webhook", sa.Text()),
        sa.Column("markers", sa.Text()),
        sa.Column("stint", sa.JSON(), nullable=False),
        sa.Column("member_tries", sa.Integer()),
        sa.Column("cancel_reason", sa.Text()),
        sa.Column("cancelled_in", sa.JSON(none_as_null=True)),
        sa.Column("ending", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("failed_at", sa.Double()),
        sa.Column("opened_at", sa.Double(), nullable=False),
        sa.Column("closed_at", sa.Double()),
        sa.Column("announced", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("jobgrid_group_ending", "jobgrid_group", ["ending"])
    op.create_index(
        "jobgrid_group_key", "jobgrid_group", ["dag_id", "run_id", "name", "map_index"], unique=True
    )
    op.create_index("jobgrid_group_parent", "jobgrid_group", ["parent_id"])
    op.create_table(
        "jobgrid_submission",
        sa.Column("id", Id, nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.Column("map_index", sa.Integer(), nullable=False),
        sa.Column("slot", sa.Text(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("instance_id", sa.Text(), nullable=False),
        sa.Column("try_number", sa.Integer(), nullable=False),
        sa.Column("max_tries", sa.Integer(), nullable=False),
        sa.Column("cancel_after_n_failures", sa.Integer()),
        sa.Column("allowed_failures", sa.Integer(), nullable=False),
        sa.Column("wait", sa.Boolean(), nullable=False),
        sa.Column("deadline", sa.Double()),
        sa.Column("shape", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("backend", sa.JSON(), nullable=False),
        sa.Column("group_id", Id),
        sa.Column("standing", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("n_blocked", sa.Integer(), server_default="0", nullable=False),
        sa.Column("n_queued", sa.Integer(), server_default="0", nullable=False),
        sa.Column("n_starting", sa.Integer(), server_default="0", nullable=False),
        sa.Column("n_running", sa.Integer(), server_default="0", nullable=False),
        sa.Column("n_succeeded", sa.Integer(), server_default="0", nullable=False),
        sa.Column("n_failed", sa.Integer(), server_default="0", nullable=False),
        sa.Column("n_cancelled", sa.Integer(), server_default="0", nullable=False),
        sa.Column("kept", sa.Integer(), server_default="0", nullable=False),
        sa.Column("stop", sa.Text()),
        sa.Column("cancel_reason", sa.Text()),
        sa.Column("last_try", sa.Boolean(), nullable=False),
        sa.Column("confirmed", sa.Boolean(), nullable=False),
        sa.Column("task_end", sa.Text()),
        sa.Column("webhook", sa.Text()),
        sa.Column("markers", sa.Text()),
        sa.Column("announced", sa.Boolean(), nullable=False),
        sa.Column("keeps_successes", sa.Boolean(), nullable=False),
        sa.Column("is_priced", sa.Boolean(), nullable=False),
        sa.Column("core_hours", sa.Double(), server_default="0", nullable=False),
        sa.Column("gib_hours", sa.Double(), server_default="0", nullable=False),
        sa.Column("gpu_hours", sa.Double(), server_default="0", nullable=False),
        sa.Column("cpu_cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("memory_cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("gpu_cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("submitted_at", sa.Double(), nullable=False),
        sa.Column("completed_at", sa.Double()),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("jobgrid_submission_announced", "jobgrid_submission", ["announced", "standing"])
    op.create_index("jobgrid_submission_group", "jobgrid_submission", ["group_id"])
    op.create_index("jobgrid_submission_state", "jobgrid_submission", ["state", "target"])
    op.create_index(
        "jobgrid_submission_task", "jobgrid_submission", ["dag_id", "run_id", "task_id", "map_index"]
    )
    op.create_table(
        "jobgrid_description",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "jobgrid_description_use",
        sa.Column("submission_id", Id, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("submission_id", "digest"),
        sqlite_with_rowid=False,
    )
    op.create_index("jobgrid_description_use_digest", "jobgrid_description_use", ["digest"])
    op.create_table(
        "jobgrid_label",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest", "key"),
    )
    op.create_index("jobgrid_label_key", "jobgrid_label", ["key"])
    op.create_table(
        "jobgrid_job",
        sa.Column("id", Id, nullable=False),
        sa.Column("submission_id", Id, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("subgroup", sa.Text()),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("description", sa.Text(), nullable=False),
        sa.Column("item", sa.Text()),
        sa.Column("cpu", sa.BigInteger(), nullable=False),
        sa.Column("memory", sa.BigInteger(), nullable=False),
        sa.Column("gpu", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("always_run", sa.Boolean(), nullable=False),
        sa.Column("has_children", sa.Boolean(), nullable=False),
        sa.Column("unfinished_parents", sa.Integer(), nullable=False),
        sa.Column("not_before", sa.Double()),
        sa.Column("launches", sa.Integer(), server_default="0", nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("interruptions", sa.Integer(), server_default="0", nullable=False),
        sa.Column("raised_memory", sa.BigInteger()),
        sa.Column("cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("core_hours", sa.Double(), server_default="0", nullable=False),
        sa.Column("handle", sa.Text()),
        sa.Column("node", sa.Text()),
        sa.Column("launched_at", sa.Double()),
        sa.Column("started_at", sa.Double()),
        sa.Column("finished_at", sa.Double()),
        sa.Column("due_at", sa.Double()),
        sa.Column("stop_cause", sa.Text()),
        sa.Column("stop_retryable", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("cause", sa.Text()),
        sa.Column("exit_code", sa.Integer()),
        sa.Column("message", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    _partial_index("jobgrid_job_failed", "jobgrid_job", ["submission_id", "finished_at"], "state = 'failed'")
    _partial_index("jobgrid_job_held", "jobgrid_job", ["target", "not_before"], "not_before IS NOT NULL")
    _partial_index("jobgrid_job_live", "jobgrid_job", ["target"], "(state = 'starting' OR state = 'running')")
    op.create_index("jobgrid_job_position", "jobgrid_job", ["submission_id", "position"])
    _partial_index(
        "jobgrid_job_ready",
        "jobgrid_job",
        ["target", "dag_id", sa.text("priority DESC"), "id"],
        "state = 'queued' AND not_before IS NULL",
    )
    op.create_table(
        "jobgrid_dependency",
        sa.Column("submission_id", Id, nullable=False),
        sa.Column("parent", sa.Integer(), nullable=False),
        sa.Column("child", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("submission_id", "parent", "child"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "jobgrid_attempt",
        sa.Column("job_id", Id, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("cpu", sa.BigInteger(), nullable=False),
        sa.Column("memory", sa.BigInteger(), nullable=False),
        sa.Column("gpu", sa.Integer(), nullable=False),
        sa.Column("node", sa.Text()),
        sa.Column("launched_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double()),
        sa.Column("ended_at", sa.Double(), nullable=False),
        sa.Column("cause", sa.Text()),
        sa.Column("exit_code", sa.Integer()),
        sa.Column("message", sa.Text()),
        sa.Column("result", sa.Text()),
        sa.Column("spot", sa.Boolean(), nullable=False),
        sa.Column("core_hours", sa.Double(), nullable=False),
        sa.Column("gib_hours", sa.Double(), nullable=False),
        sa.Column("gpu_hours", sa.Double(), nullable=False),
        sa.Column("cpu_cost", sa.Double(), nullable=False),
        sa.Column("memory_cost", sa.Double(), nullable=False),
        sa.Column("gpu_cost", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "number"),
    )
    op.create_table(
        "jobgrid_log",
        sa.Column("job_id", Id, nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "attempt", "start"),
    )
    op.create_table(
        "jobgrid_event",
        sa.Column("sequence", Id, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("submission_id", Id),
        sa.Column("group_id", Id),
        sa.Column("job_id", Id),
        sa.Column("attempt", sa.Integer()),
        sa.Column("state", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("message", sa.Text()),
        sa.PrimaryKeyConstraint("sequence"),
        sqlite_autoincrement=True,
    )
    _partial_index("jobgrid_event_group", "jobgrid_event", ["group_id"], "group_id IS NOT NULL")
    op.create_index("jobgrid_event_submission", "jobgrid_event", ["submission_id", "sequence"])
    op.create_table(
        "jobgrid_delivery",
        sa.Column("id", Id, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("channel", sa.Text(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("delivered_at", sa.Double()),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("jobgrid_delivery_due", "jobgrid_delivery", ["due_at"])
    op.create_index("jobgrid_delivery_run", "jobgrid_delivery", ["dag_id", "run_id"])
    _partial_index("jobgrid_delivery_undelivered", "jobgrid_delivery", ["dag_id"], "delivered_at IS NULL")
    op.create_table(
        "jobgrid_removal",
        sa.Column("submission_id", Id, nullable=False),
        sa.PrimaryKeyConstraint("submission_id"),
    )


def _partial_index(name: str, table: str, columns: list[str | sa.TextClause], where: str) -> None:
    op.create_index(name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))
