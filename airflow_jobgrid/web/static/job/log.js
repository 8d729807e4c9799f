import { h, React, ui } from "../lib/airflow.js";
import { get } from "../lib/api.js";
import { plural } from "../lib/format.js";
import { usePoll } from "../lib/poll.js";
import { useRoute } from "../lib/route.js";
import { shown } from "../lib/text.js";
import { Select } from "../parts/controls.js";
import { Loaded, Muted, Panel } from "../parts/panel.js";
import { Pre } from "../parts/text.js";

const { Badge, Flex } = ui;

const MOST_LINES = 10_000;
const LONGEST_LINE = 5000;

export function Log({ job }) {
  const route = useRoute();
  const latest = job.history.at(-1);
  if (!latest)
    return h(Panel, { title: "Log" }, h(Muted, null, "There is none, since no attempt has started."));
  const attempt = job.history.find(({ number }) => number === route.attempt) ?? latest;
  const aside = h(
    Flex,
    { gap: 2, align: "center" },
    !attempt.ended_at && h(Badge, { colorPalette: "running" }, "live"),
    job.history.length > 1 &&
      h(Select, {
        label: "Attempt",
        value: attempt.number,
        options: job.history.map(({ number }) => [number, `Attempt ${number}`]),
        onChange: (number) =>
          route.go({ attempt: Number(number) === latest.number ? null : number }, { replace: true }),
      }),
  );
  return h(
    Panel,
    { title: "Log", aside },
    h(Output, { key: attempt.number, id: job.id, attempt: attempt.number }),
  );
}

function Output({ id, attempt }) {
  const query = usePoll(
    [id, attempt],
    (signal, log) => readOn(id, attempt, log, signal),
    (log) => (log.complete ? Infinity : log.hasGrown ? 300 : 1500),
  );
  return h(Loaded, { query }, (log) => {
    const lines = log.partial ? [...log.lines, shown(log.partial, LONGEST_LINE)] : log.lines;
    if (!lines.length)
      return h(Muted, null, log.complete ? "The job printed nothing." : "Nothing printed yet.");
    return h(
      React.Fragment,
      null,
      log.dropped > 0 &&
        h(
          Muted,
          { fontSize: "xs", mb: 1 },
          `${plural(log.dropped, "earlier line")} left out. For all, run: airflow jobgrid logs ${id}`,
        ),
      h(Tail, { text: lines.join("\n") }),
    );
  });
}

async function readOn(id, attempt, log = { lines: [], dropped: 0 }, signal) {
  const reply = await get(`jobs/${id}/log`, { attempt, offset: log.offset }, signal);
  const lines = log.lines.concat(reply.lines.map((line) => shown(line, LONGEST_LINE)));
  const excess = Math.max(lines.length - MOST_LINES, 0);
  return {
    ...reply,
    lines: lines.slice(excess),
    dropped: log.dropped + excess,
    hasGrown: reply.lines.length > 0,
  };
}

/** Stays at the end as text arrives, unless the reader has scrolled up. */
function Tail({ text }) {
  const ref = React.useRef();
  const isAtEnd = React.useRef(true);
  React.useLayoutEffect(() => {
    if (isAtEnd.current) ref.current.scrollTop = ref.current.scrollHeight;
  }, [text]);
  function onScroll({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) {
    isAtEnd.current = scrollHeight - scrollTop - clientHeight < 20;
  }
  return h(Pre, { ref, label: "Output", maxHeight: "45vh", onScroll }, text);
}
