import { h, ui } from "../lib/airflow.js";
import { shown } from "../lib/text.js";

const { Box } = ui;

/** A user's text on one line, with more of it in the tooltip. */
export function Line({ text, limit = 120, ...style }) {
  const props = { as: "span", display: "block", truncate: true, title: shown(text, 1000), ...style };
  return h(Box, props, shown(text, limit));
}

/** Text as it was written, in a frame that the keyboard can scroll. */
export function Pre({ label, ...props }) {
  return h(Box, {
    as: "pre",
    role: "group",
    "aria-label": label,
    tabIndex: 0,
    bg: "bg.muted",
    borderRadius: "sm",
    p: 2,
    fontFamily: "mono",
    fontSize: "xs",
    whiteSpace: "pre-wrap",
    overflowWrap: "anywhere",
    overflow: "auto",
    maxHeight: "20rem",
    ...props,
  });
}
