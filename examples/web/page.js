// The model runs in a worker, so the page can paint each word as it arrives.

const [form, input, button, output, status] = ["form", "textarea", "button", "output", "#status"].map((selector) =>
  document.querySelector(selector),
);
const folder = new URL(new URLSearchParams(location.search).get("model") ?? "../model", location.href).pathname;
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
let loaded = false;

function show(state, message) {
  loaded ||= state === "ready";
  button.disabled = state === "busy" || !loaded;
  status.textContent = message;
  document.body.dataset.state = state;
}

worker.onmessage = ({ data }) => (data.piece ? output.append(data.piece) : show(data.state, data.message));
worker.onerror = () => show("failed", "transformers.js did not load. Run npm install in the examples folder.");

form.onsubmit = (event) => {
  event.preventDefault();
  output.replaceChildren();
  show("busy", "Generating…");
  worker.postMessage({ text: input.value });
};
worker.postMessage({ folder });
