import { env, InferenceSession, Tensor } from "../node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

env.wasm.wasmPaths = new URL("../node_modules/onnxruntime-web/dist/", import.meta.url).href;
let session;

/** From the browser's cache, unless the server has another version of the file. */
async function fetchModel(url) {
  const cache = await self.caches?.open("seq2onnx"); // only on https and localhost
  const [stored, head] = await Promise.all([cache?.match(url), fetch(url, { method: "HEAD", cache: "no-cache" })]);
  if (!head.ok) throw new Error(`There is no model at ${url}. Name one by adding ?model=PATH to the address.`);
  const version = ({ headers }) => ["ETag", "Last-Modified", "Content-Length"].map((name) => headers.get(name)).join();
  if (stored && version(stored) === version(head)) return stored.arrayBuffer();

  const total = Number(head.headers.get("Content-Length"));
  const [reader, chunks] = [(await fetch(url, { cache: "no-store" })).body.getReader(), []];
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

async function load({ url }) {
  const file = await fetchModel(url);
  postMessage({ state: "busy", message: "Starting the model…" });
  session = await InferenceSession.create(file);
  return { message: "Ready", takesBeams: session.inputNames.includes("num_beams") };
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
  return { message, answer: new TextDecoder().decode(output.data) };
}

onmessage = async ({ data }) => {
  try {
    postMessage({ state: "ready", ...(await (data.url ? load(data) : generate(data))) });
  } catch (error) {
    // The graph refuses an input through a node that is named for the reason.
    const message = String(error.message ?? error);
    postMessage({ state: "failed", message: /Gather node\. Name:'(.*?)'/.exec(message)?.[1] ?? message });
  }
};
