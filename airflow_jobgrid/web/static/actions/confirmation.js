import { h, React, ui } from "../lib/airflow.js";
import { getPage, post } from "../lib/api.js";
import { usePoll } from "../lib/poll.js";
import { shown } from "../lib/text.js";
import { Loaded, Notice } from "../parts/panel.js";
import { KINDS } from "./kinds.js";

const { Button, Dialog, Field, Input, Portal, Stack, Text } = ui;

export function Confirmation({ kind, target, onClose, onDone }) {
  const action = KINDS[kind];
  const { field } = action;
  const count = usePoll([kind, target.filters], (signal) => countJobs(action, target.filters, signal));
  const first = React.useRef();
  const [text, setText] = React.useState("");
  const [{ isSending, error }, setProgress] = React.useState({});
  // A group between two of its tasks has no jobs, and is still worth cancelling.
  const canConfirm = count.data > 0 || (kind === "cancel" && target.isGroup && count.data === 0);

  async function submit(event) {
    event.preventDefault();
    setProgress({ isSending: true });
    const answer = field && { [field.name]: (field.parse ?? String)(text) };
    try {
      onDone(action.done(await post(kind, { ...target.filters, ...answer })));
    } catch (caught) {
      setProgress({ error: caught });
    }
  }

  const body = h(
    Stack,
    { gap: 3 },
    h(Loaded, { query: count }, (jobs) => h(Text, null, jobs ? action.effect(jobs) : action.none)),
    kind === "cancel" &&
      !target.filters.job_id &&
      !target.filters.submission &&
      h(Text, null, "A group that is cancelled whole refuses new jobs until one of its tasks is cleared."),
    field &&
      h(
        Field.Root,
        null,
        h(Field.Label, null, field.label),
        h(Input, {
          ref: first,
          size: "sm",
          value: text,
          onChange: (event) => setText(event.target.value),
          ...field.input,
        }),
      ),
    error && h(Notice, { status: "error", title: "That did not work" }, error.message),
  );
  const form = h(
    "form",
    { onSubmit: submit },
    h(
      Dialog.Header,
      null,
      h(Dialog.Title, { overflowWrap: "anywhere" }, `${action.label}: ${shown(target.subject, 300)}`),
    ),
    h(Dialog.Body, null, body),
    h(
      Dialog.Footer,
      null,
      h(Button, { ref: field ? undefined : first, variant: "outline", onClick: onClose }, "Go back"),
      h(
        Button,
        {
          type: "submit",
          colorPalette: action.palette,
          disabled: !canConfirm || isSending,
          loading: isSending,
        },
        action.confirm,
      ),
    ),
  );
  return h(
    Dialog.Root,
    {
      open: true,
      role: "alertdialog",
      size: "md",
      onOpenChange: onClose,
      initialFocusEl: () => first.current,
    },
    h(Portal, null, h(Dialog.Backdrop), h(Dialog.Positioner, null, h(Dialog.Content, null, form))),
  );
}

async function countJobs(action, filters, signal) {
  const state = action.states.filter((each) => filters.state?.includes(each) ?? true);
  return state.length ? (await getPage("jobs", { ...filters, state, limit: 1 }, signal)).total : 0;
}
