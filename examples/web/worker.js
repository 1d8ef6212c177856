import { env, pipeline, TextStreamer } from "../node_modules/@huggingface/transformers/dist/transformers.min.js";

// Everything comes from this server, and a folder that is exported again is never hidden by a stale copy.
const runtime = new URL("../node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify", import.meta.url);
env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });

const MAX_NEW_TOKENS = 256;
let generator;

async function load(folder) {
  if (!(await fetch(`${folder}/config.json`)).ok) {
    throw new Error(`There is no export at ${folder}. Name one by adding ?model=PATH to the address.`);
  }
  generator = await pipeline("text2text-generation", folder);
  return "Ready";
}

async function generate(text) {
  const { tokenizer, model } = generator;
  const streamer = new TextStreamer(tokenizer, { skip_prompt: true, callback_function: (piece) => postMessage({ piece }) });
  const started = performance.now();
  const ids = await model.generate({ ...tokenizer(text), streamer, max_new_tokens: MAX_NEW_TOKENS });
  const [tokens, seconds] = [ids.dims[1] - 1, (performance.now() - started) / 1000];
  return `${tokens} tokens in ${seconds.toFixed(1)} s${tokens === MAX_NEW_TOKENS ? ", stopped at the limit" : ""}`;
}

onmessage = async ({ data }) => {
  try {
    postMessage({ state: "ready", message: await (data.folder ? load(data.folder) : generate(data.text)) });
  } catch (error) {
    postMessage({ state: "failed", message: error.message ?? String(error) });
  }
};
