// Answers one JSON request per line, so that many tests share one process.
// `node worker.js` runs the tasks in Node, and `node worker.js PATH` in the Chromium at that path.

import { createInterface } from "node:readline";
import * as tasks from "./tasks.js";

const PACKAGES = { v4: "@huggingface/transformers", v3: "transformers-v3", ort: "onnxruntime-node" };

// Standard output carries the replies alone.
console.log = console.info = console.error;

const chromiumPath = process.argv[2];
const browser = chromiumPath && (await (await import("./browser.js")).openBrowser(chromiumPath));

async function answer({ library, name, ...request }) {
  if (browser) return ["visit", "post", "useServerPage"].includes(name) ? browser[name](request) : browser.run(library, name, request);
  const loaded = await import(PACKAGES[library]);
  if (library !== "ort") loaded.env.allowRemoteModels = false;
  return tasks[name](loaded, request);
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await answer(JSON.parse(line)).then(
    (result) => ({ result }),
    (error) => ({ error: String(error?.stack ?? error) }),
  );
  process.stdout.write(`${JSON.stringify(reply)}\n`);
}
if (browser) await browser.close();
process.exit();
