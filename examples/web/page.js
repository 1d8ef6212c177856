// The model runs in a worker, so the page stays responsive.

const [form, input, task, beams, button, output, status, bar] = ["form", "textarea", "#task", "#beams", "button", "output", "#status", "progress"].map(
  (selector) => document.querySelector(selector),
);
const model = new URLSearchParams(location.search).get("model") ?? "../model/text_model.onnx";
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
let loaded = false;

/** Offer the checkpoint's tasks. A translation is chosen at first, since it suits a single sentence. */
function offer(tasks) {
  const chosen = tasks.find(([name]) => name.startsWith("translation")) ?? tasks[0];
  task.prepend(...tasks.map(([name, prefix]) => new Option(name.replaceAll("_", " "), prefix)));
  task.value = chosen[1];
  task.parentElement.hidden = false;
}

/** Put the chosen task's prefix before the input, unless the visitor has typed a prefix already. */
function prefixed(text) {
  const isTyped = [...task.options].some(({ value }) => value && text.trimStart().startsWith(value.trim()));
  return isTyped || !text.trim() ? text : task.value + text;
}

function show({ state, message, progress, answer, takesBeams, tasks }) {
  if (tasks?.length) offer(tasks);
  loaded ||= state === "ready";
  button.disabled = state === "busy" || !loaded;
  bar.hidden = progress === undefined;
  bar.value = progress ?? 0;
  if (takesBeams === false) beams.parentElement.hidden = true; // the file has its own number built in
  output.textContent = answer ?? "";
  status.textContent = message;
  document.body.dataset.state = state;
}

worker.onmessage = ({ data }) => show(data);
worker.onerror = () => show({ state: "failed", message: "ONNX Runtime did not load. Run npm install in the examples folder." });

form.onsubmit = (event) => {
  event.preventDefault();
  show({ state: "busy", message: "Generating…" });
  worker.postMessage({ text: prefixed(input.value), beams: beams.value });
};
worker.postMessage({ model, page: location.href });
navigator.serviceWorker?.register("offline.js").catch(console.warn); // only on https and localhost
