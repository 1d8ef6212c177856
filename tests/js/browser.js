// The tasks, run in Chromium.

import { readFile } from "node:fs/promises";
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

  /**
   * Use the example page as a visitor would, once for each of `visits`. Gives what each showed and fetched.
   * A visit has a `text`, and perhaps a `task` to choose. With `offline`, every server is gone by then.
   * With `modelHeaders`, the model is on another origin, whose replies have those headers.
   */
  async function visit({ examples, folder, visits, modelHeaders, screenshot }) {
    const uncached = { "Cache-Control": "no-store" };
    const site = await serve(uncached);
    const models = modelHeaders ? await serve({ ...uncached, ...modelHeaders }) : site;
    const model = `${modelHeaders ? models.origin : ""}${models.mount(folder)}/text_model.onnx`;
    const stopServers = () => [site, models].forEach((server) => server.stop());
    const context = await browser.newContext({ viewport: { width: 860, height: 600 } });
    try {
      const results = [];
      for (const { text, task, offline } of visits) {
        if (offline) stopServers();
        const [page, seen] = [await context.newPage(), { statuses: [] }];
        await page.exposeFunction("record", (status) => seen.statuses.push(status));
        await page.addInitScript(() => {
          const record = () => window.record(document.querySelector("#status")?.textContent);
          new MutationObserver(record).observe(document, { childList: true, subtree: true });
        });
        const downloadsBefore = models.downloads.length;
        await page.goto(`${site.origin}${site.mount(examples)}/web/index.html?model=${model}`);
        const settled = () => page.waitForSelector("body:not([data-state=busy])", { timeout: 0 });
        await settled();
        seen.tasks = await page.getByRole("combobox", { name: "Task" }).getByRole("option").allTextContents();
        if (await page.getByRole("button").isEnabled()) {
          await page.getByLabel("Input").fill(text);
          if (task) await page.getByLabel("Task").selectOption({ label: task });
          await page.getByRole("button").click();
          await settled();
        }
        await page.evaluate(async () => (await navigator.serviceWorker.getRegistration()) && navigator.serviceWorker.ready.then(() => {}));
        if (screenshot) await page.screenshot({ path: screenshot });
        seen.downloads = models.downloads.slice(downloadsBefore).filter((path) => path.endsWith(".onnx")).length;
        results.push({ ...seen, output: await page.textContent("output"), status: await page.textContent("#status") });
        await page.close();
      }
      return results;
    } finally {
      stopServers();
      await context.close();
    }
  }

  /** Call a chat API from a page of this origin. */
  async function post(request) {
    const page = await browser.newPage();
    try {
      await page.goto(origin);
      return { origin, ...(await page.evaluate(chatInPage, request)) };
    } finally {
      await page.close();
    }
  }

  /**
   * Use the server's own page on a phone's screen, and give what it shows after each of the `steps`.
   * A step has `keys` to press (a key's name, or a list of one text to type), or a `file` to choose or `drop`.
   */
  async function useServerPage({ url, steps, screenshot }) {
    const context = await browser.newContext({ viewport: { width: 360, height: 740 } });
    try {
      const [page, requested, shown] = [await context.newPage(), [], []];
      page.on("request", (request) => requested.push(request.url()));
      await page.goto(url);
      await page.waitForSelector("#model option", { state: "attached" });
      for (const { keys = [], choose = {}, file, drop } of steps) {
        for (const [label, value] of Object.entries(choose)) await page.getByLabel(label).first().selectOption(value);
        for (const key of keys) await (Array.isArray(key) ? page.keyboard.insertText(key[0]) : page.keyboard.press(key));
        if (file) await page.getByLabel("choose a document").setInputFiles(file);
        if (drop) {
          const dataTransfer = await page.evaluateHandle(({ name, text }) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([text], name));
            return transfer;
          }, drop);
          await page.dispatchEvent("textarea", "drop", { dataTransfer });
        }
        await page.waitForFunction(() => document.querySelector("#status").textContent !== "Working…");
        const state = await page.evaluate(() => ({
          output: document.querySelector("output").innerHTML,
          status: document.querySelector("#status").textContent,
          targets: [...document.querySelector("#target").options].map((option) => option.text),
          overflow: document.documentElement.scrollWidth - innerWidth,
        }));
        if (await page.getByRole("link").isVisible()) {
          const [download] = await Promise.all([page.waitForEvent("download"), page.keyboard.press("Enter")]);
          state.download = [download.suggestedFilename(), await readFile(await download.path(), "utf8")];
        }
        shown.push(state);
      }
      if (screenshot) await page.screenshot({ path: screenshot, fullPage: true });
      return { shown, requested };
    } finally {
      await context.close();
    }
  }

  return { run, visit, post, useServerPage, close: () => browser.close() };
}

async function chatInPage({ url, key, body }) {
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) }).catch((error) => error);
  if (response instanceof Error) return { error: response.name };
  if (!response.ok) return { status: response.status };
  if (!body.stream) return { text: (await response.json()).choices[0].message.content };
  const events = [...(await response.text()).matchAll(/^data: (\{.*)$/gm)];
  return { text: events.map(([, data]) => JSON.parse(data).choices[0].delta.content).join("") };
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
    ortwebgpu: [`${runtime}/ort.webgpu.min.mjs`, `${runtime}/`],
  }[library];
  const loaded = await import(script);
  if (library.startsWith("ort")) {
    loaded.env.wasm.wasmPaths = wasmPaths;
  } else if (!loaded.env.allowLocalModels) {
    Object.assign(loaded.env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
    loaded.env.backends.onnx.wasm.wasmPaths = wasmPaths;
  }
  return (await import(`${home}/tasks.js`))[name](loaded, request);
}
