import { env, InferenceSession, Tensor } from "../node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

env.wasm.wasmPaths = new URL("../node_modules/onnxruntime-web/dist/", import.meta.url).href;
let session;

/** Give a file's bytes, from the browser's cache unless the server has another version. Null if there is none. */
async function fetchFile(url) {
  const cache = await self.caches?.open("seq2onnx"); // only on https and localhost
  const [stored, head] = await Promise.all([cache?.match(url), fetch(url, { method: "HEAD", cache: "no-cache" }).catch(() => null)]);
  if (!head || head.status >= 500) {
    if (stored) return stored.arrayBuffer();
    throw new Error(`Cannot reach ${url}. Check the connection. A server on another origin must allow this page (CORS).`);
  }
  if (!head.ok) return null;
  const version = ({ headers }) => ["ETag", "Last-Modified", "Content-Length"].map((name) => headers.get(name)).join();
  if (stored && version(stored) === version(head)) return stored.arrayBuffer();

  const total = Number(head.headers.get("Content-Length"));
  const response = await fetch(url, { cache: "no-store" });
  if (!response.ok) throw new Error(`The download of ${url} failed with HTTP ${response.status}. Reload to try again.`);
  const [reader, chunks] = [response.body.getReader(), []];
  for (let done = 0, chunk; (chunk = (await reader.read()).value); chunks.push(chunk)) {
    done += chunk.length;
    const message = `Downloading: ${(done / 1e6).toFixed(0)}${total ? ` of ${(total / 1e6).toFixed(0)}` : ""} MB`;
    postMessage({ state: "busy", message, progress: total ? done / total : undefined });
  }
  const file = new Blob(chunks);
  // With no room to store it, the next visit downloads it again.
  await cache?.put(url, new Response(file, { headers: head.headers })).catch(console.warn);
  return file.arrayBuffer();
}

/** List the checkpoint's tasks as [name, prefix], from the config.json beside the model if there is one. */
async function fetchTasks(modelUrl) {
  const config = await fetchFile(new URL("config.json", modelUrl))
    .then((file) => JSON.parse(new TextDecoder().decode(file)))
    .catch(() => ({}));
  if (config.seq2onnx_generation_overrides?.prefix) return []; // exported with --prefix, which the graph adds itself
  const presets = Object.entries({ default: config, ...config.task_specific_params });
  return presets.filter(([, preset]) => preset?.prefix).map(([name, preset]) => [name, preset.prefix]);
}

async function load({ model, page }) {
  const url = new URL(model, page);
  const file = await fetchFile(url);
  if (!file) throw new Error(`There is no model at ${url}. Name one by adding ?model=URL to the address.`);
  const tasks = await fetchTasks(url);
  postMessage({ state: "busy", message: "Starting the model…" });
  session = await InferenceSession.create(file);
  return { message: "Ready", tasks, takesBeams: session.inputNames.includes("num_beams") };
}

async function generate({ text, beams }) {
  const bytes = new TextEncoder().encode(text);
  const feed = {
    text: new Tensor("uint8", bytes, [1, bytes.length]),
    // Only a file exported with --required-inputs has the rest. An empty value means the default.
    num_beams: new Tensor("int64", [BigInt(beams)], [1]),
    max_new_tokens: new Tensor("int64", [], [0]),
    tgt_lang: new Tensor("uint8", [], [0]),
  };
  const started = performance.now();
  const { output, sequences } = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, feed[name]])));
  const message = `${sequences.dims[1] - 1} tokens in ${((performance.now() - started) / 1000).toFixed(1)} s`;
  const answer = new TextDecoder().decode(output.data);
  return { message: answer.trim() ? message : `${message}, all blank. The model may need a task's prefix before the text.`, answer };
}

onmessage = async ({ data }) => {
  try {
    postMessage({ state: "ready", ...(await ("model" in data ? load(data) : generate(data))) });
  } catch (error) {
    // The graph refuses an input through a node that is named for the reason.
    const message = String(error.message ?? error);
    postMessage({ state: "failed", message: /Gather node\. Name:'(.*?)'/.exec(message)?.[1] ?? message });
  }
};
