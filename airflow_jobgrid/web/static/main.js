import { App } from "./app.js";

// Airflow looks for a view under its name first. A module runs only once, and all three views share this one.
globalThis.Jobs = App;
globalThis.AirflowPlugin = App;
