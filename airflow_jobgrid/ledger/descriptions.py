"""Job descriptions. Each is stored once, under the digest of its content."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

import sqlalchemy as sa

from airflow_jobgrid.core.spec import JobSpec
from airflow_jobgrid.ledger.schema import description_uses, descriptions, labels

_MOST_CACHED_BYTES = 48 * 2**20
_BYTES_PER_SPEC = 4096
_PAGE = 5000
_CONTENT = sa.select(descriptions.c.content).where(descriptions.c.digest == sa.bindparam("digest"))


def store(connection: sa.Connection, contents: Mapping[str, str], submission_id: int) -> None:
    """Store those descriptions that are new, with their labels apart, for filters to find."""
    digests = list(contents)
    for start in range(0, len(digests), _PAGE):
        page = digests[start : start + _PAGE]
        stored = connection.scalars(sa.select(descriptions.c.digest).where(descriptions.c.digest.in_(page)))
        new = [{"digest": digest, "content": contents[digest]} for digest in set(page).difference(stored)]
        new_labels = [
            {"digest": row["digest"], "key": key, "value": value}
            for row in new
            for key, value in json.loads(row["content"]).get("labels", {}).items()
        ]
        uses = [{"submission_id": submission_id, "digest": digest} for digest in page]
        for table, rows in ((descriptions, new), (labels, new_labels), (description_uses, uses)):
            if rows:
                connection.execute(table.insert(), rows)


def delete_unused(connection: sa.Connection, digests: Collection[str]) -> None:
    """Writers take turns, so a submission has either recorded its use by now or will store them again."""
    for table in (labels, descriptions):
        is_used = sa.exists().where(description_uses.c.digest == table.c.digest)
        connection.execute(table.delete().where(table.c.digest.in_(digests), ~is_used))


class SpecCache:
    """A description never changes, so it is read once while memory allows."""

    def __init__(self) -> None:
        self._specs: dict[str, JobSpec] = {}
        self._size = 0

    def get(self, connection: sa.Connection, digest: str) -> JobSpec:
        if spec := self._specs.get(digest):
            return spec
        content: str = connection.execute(_CONTENT, {"digest": digest}).scalar_one()
        if self._size > _MOST_CACHED_BYTES:
            self._specs, self._size = {}, 0
        self._size += _BYTES_PER_SPEC + len(content)
        self._specs[digest] = spec = JobSpec.from_description(json.loads(content))
        return spec
