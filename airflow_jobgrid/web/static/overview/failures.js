import { h, React, ui } from "../lib/airflow.js";
import { plural } from "../lib/format.js";
import { useGet } from "../lib/poll.js";
import { showJobs } from "../lib/route.js";
import { describeCause } from "../lib/states.js";
import { SmallButton, ViewLink } from "../parts/controls.js";
import { Loaded, Panel } from "../parts/panel.js";
import { Line } from "../parts/text.js";

const { Badge, Box, Flex } = ui;

const AT_FIRST = 5;

export function Failures({ scope }) {
  const failures = useGet("failures", scope);
  const [showsAll, setShowsAll] = React.useState(false);
  const aside = h(ViewLink, { changes: showJobs({ state: "failed" }), fontSize: "xs" }, "All failed jobs");
  return h(
    Panel,
    { title: "Failures", aside },
    h(Loaded, { query: failures }, (rows) =>
      h(
        React.Fragment,
        null,
        h(
          "ul",
          null,
          (showsAll ? rows : rows.slice(0, AT_FIRST)).map((row) =>
            h(Failure, { key: row.job_id, row, scope }),
          ),
        ),
        rows.length > AT_FIRST &&
          h(
            SmallButton,
            { mt: 2, onClick: () => setShowsAll(!showsAll) },
            showsAll ? "Show fewer" : `Show all ${rows.length}`,
          ),
      ),
    ),
  );
}

function Failure({ row, scope }) {
  const place = scope.dag_id ? row.task_id : `${row.dag_id} › ${row.task_id}`;
  return h(
    Box,
    { as: "li", borderTopWidth: 1 },
    h(
      ViewLink,
      {
        changes: { job: row.job_id },
        display: "flex",
        gap: 3,
        p: 1.5,
        color: "fg",
        _hover: { bg: "bg.muted", textDecoration: "none" },
      },
      h(
        Box,
        { flex: "0 0 4rem", fontWeight: "semibold", textAlign: "end", whiteSpace: "nowrap" },
        plural(row.n_jobs, "job"),
      ),
      h(Box, { flex: "0 0 7rem" }, h(Badge, { colorPalette: "failed" }, describeCause(row))),
      h(
        Flex,
        { direction: "column", flex: 1, minWidth: 0 },
        h(Line, { text: place }),
        row.message && h(Line, { text: row.message, limit: 200, color: "fg.muted", fontSize: "xs" }),
      ),
      h(Box, { color: "fg.info", fontSize: "xs", whiteSpace: "nowrap" }, "See log"),
    ),
  );
}
