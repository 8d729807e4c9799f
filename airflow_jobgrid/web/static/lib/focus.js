import { React } from "./airflow.js";

/** Give the focus back to what had it. Chakra does so when a dialog closes, but not when it is unmounted. */
export function useFocusReturn() {
  const [opener] = React.useState(() => document.activeElement);
  React.useEffect(() => () => setTimeout(() => opener.focus({ preventScroll: true })), []);
}
