import { h, ui } from "../lib/airflow.js";
import { number } from "../lib/format.js";
import { shown } from "../lib/text.js";
import { Loaded, Muted, Panel } from "../parts/panel.js";
import { Meter } from "../parts/state.js";
import { Line } from "../parts/text.js";

const { Box, Flex, Stack } = ui;

export function Capacity({ health }) {
  return h(
    Panel,
    { title: "Capacity in use" },
    h(Loaded, { query: health }, ({ targets }) =>
      targets.length
        ? h(
            Stack,
            { gap: 3 },
            targets.map((target) => h(Target, { key: target.target, target })),
          )
        : h(Muted, null, "No target has been used yet."),
    ),
  );
}

function Target({ target }) {
  const bounds = ["jobs", "cpu", "memory", "gpu"]
    .filter((name) => parseFloat(target.capacity[name]) > 0)
    .map((name) => `${name} ${target.in_use[name]} of ${target.capacity[name]}`);
  return h(
    Stack,
    { gap: 1 },
    h(
      Flex,
      { justify: "space-between", align: "baseline", columnGap: 2, wrap: "wrap" },
      h(Line, { text: target.target, fontWeight: "medium" }),
      h(Muted, { fontSize: "xs" }, target.by_dag.length ? bounds.join(" · ") || "no limit" : "idle"),
    ),
    target.by_dag.map((use) => h(Use, { key: use.dag_id, use })),
    target.waiting && h(Muted, { fontSize: "xs", overflowWrap: "anywhere" }, shown(target.waiting)),
  );
}

function Use({ use }) {
  return h(
    Box,
    { fontSize: "xs" },
    h(
      Flex,
      { justify: "space-between", gap: 2 },
      h(Line, { text: use.dag_id }),
      h(
        Muted,
        { whiteSpace: "nowrap" },
        `${use.in_use.jobs} running${use.queued ? `, ${number(use.queued)} queued` : ""}`,
      ),
    ),
    use.share !== null && h(Meter, { share: use.share, label: `Share of ${use.dag_id}` }),
  );
}
