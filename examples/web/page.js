// The model runs in a worker, so the page stays responsive.

const [form, input, beams, button, output, status, bar] = ["form", "textarea", "select", "button", "output", "#status", "progress"].map(
  (selector) => document.querySelector(selector),
);
const url = new URL(new URLSearchParams(location.search).get("model") ?? "../model/text_model.onnx", location.href).pathname;
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
let loaded = false;

function show({ state, message, progress, answer, takesBeams }) {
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
  worker.postMessage({ text: input.value, beams: beams.value });
};
worker.postMessage({ url });
