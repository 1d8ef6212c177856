// The tasks, run in Chromium.

import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";
import { serve } from "./server.js";

const FLAGS = ["--enable-unsafe-webgpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];

export async function openBrowser(executablePath) {
  const { origin, mount } = await serve();
  const home = mount(fileURLToPath(new URL(".", import.meta.url)));
  const browser = await chromium.launch({ executablePath, args: FLAGS });
  const pages = new Map();

  /** A library keeps its page, because compiling its WebAssembly is slow. */
  async function run(library, name, request) {
    if (!pages.has(library)) {
      pages.set(library, await browser.newPage());
      pages.get(library).on("console", (message) => console.error(message.text()));
      await pages.get(library).goto(origin);
    }
    const page = pages.get(library);
    try {
      return await page.evaluate(inPage, [home, library, name, { ...request, folder: mount(request.folder) }]);
    } catch (error) {
      // transformers.js chains its calls, so one failure would fail every later one.
      pages.delete(library);
      await page.close();
      throw error;
    }
  }

  /** Use the example page as a visitor would, and give every state that its output went through. */
  async function visit({ examples, folder, text, screenshot }) {
    const page = await browser.newPage({ viewport: { width: 860, height: 560 } });
    try {
      await page.goto(`${origin}${mount(examples)}/web/index.html?model=${mount(folder)}`);
      await page.evaluate(() => {
        const output = document.querySelector("output");
        window.states = [];
        new MutationObserver(() => window.states.push(output.textContent)).observe(output, { childList: true });
      });
      const settled = () => page.waitForSelector("body:not([data-state=busy])", { timeout: 0 });
      await settled();
      if (await page.getByRole("button").isEnabled()) {
        await page.getByLabel("Input").fill(text);
        await page.getByRole("button").click();
        await settled();
      }
      if (screenshot) await page.screenshot({ path: screenshot });
      return { states: await page.evaluate(() => window.states), status: await page.textContent("#status") };
    } finally {
      await page.close();
    }
  }

  return { run, visit, close: () => browser.close() };
}

async function inPage([home, library, name, request]) {
  const modules = `${location.origin}${home}/node_modules`;
  const runtime = `${modules}/onnxruntime-web/dist`;
  const asyncify = `${runtime}/ort-wasm-simd-threaded.asyncify`;
  const [script, wasmPaths] = {
    v4: [
      `${modules}/@huggingface/transformers/dist/transformers.min.js`,
      { mjs: `${asyncify}.mjs`, wasm: `${asyncify}.wasm` },
    ],
    v3: [`${modules}/transformers-v3/dist/transformers.min.js`, `${modules}/transformers-v3/dist/`],
    ort: [`${runtime}/ort.wasm.min.mjs`, `${runtime}/`],
  }[library];
  const loaded = await import(script);
  if (library === "ort") {
    loaded.env.wasm.wasmPaths = wasmPaths;
  } else if (!loaded.env.allowLocalModels) {
    Object.assign(loaded.env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
    loaded.env.backends.onnx.wasm.wasmPaths = wasmPaths;
  }
  return (await import(`${home}/tasks.js`))[name](loaded, request);
}
