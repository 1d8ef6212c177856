// A service worker that keeps the page and ONNX Runtime, so that a reload works with no network.
// worker.js keeps the model.

const CACHE = "seq2onnx-page";
const RUNTIME = ["ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"];
const FILES = ["./", "index.html", "page.js", "style.css", "worker.js", ...RUNTIME.map((name) => `../node_modules/onnxruntime-web/dist/${name}`)].map(
  (path) => new URL(path, location.href).href,
);

/** Fetch a file and store it, or give the stored copy when the network fails. */
async function fetchOrStored(url) {
  const cache = await caches.open(CACHE);
  try {
    const response = await fetch(url);
    if (response.ok) await cache.put(url, response.clone()).catch(console.warn);
    return response;
  } catch {
    return (await cache.match(url)) ?? Response.error();
  }
}

addEventListener("install", (event) => event.waitUntil(Promise.all(FILES.map(fetchOrStored))));
addEventListener("fetch", (event) => {
  const { origin, pathname } = new URL(event.request.url);
  if (FILES.includes(origin + pathname)) event.respondWith(fetchOrStored(origin + pathname));
});
