// Static files on loopback, so that a page needs no network.

import { createReadStream, statSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join } from "node:path";

const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".json": "application/json",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
};

/** `mount(folder)` serves a folder and gives the path of its URL. Every reply has the given headers. */
export async function serve(headers = {}) {
  const [folders, downloads] = [[], []];
  const server = createServer((request, response) => {
    response.setHeaders(new Headers(headers));
    const [, name, ...parts] = new URL(request.url, "http://host").pathname.split("/");
    if (!name) return response.writeHead(200, { "Content-Type": "text/html" }).end("<!doctype html>");
    const folder = folders[Number(name.slice(1))];
    const path = folder && join(folder, ...parts);
    const stats = path && statSync(path, { throwIfNoEntry: false });
    if (!stats?.isFile()) return response.writeHead(404).end();
    const type = TYPES[extname(path)] ?? "application/octet-stream";
    response.writeHead(200, { "Content-Type": type, "Content-Length": stats.size, "Last-Modified": stats.mtime.toUTCString() });
    if (request.method === "HEAD") return response.end();
    downloads.push(path);
    createReadStream(path).pipe(response);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  const mount = (folder) => {
    if (!folders.includes(folder)) folders.push(folder);
    return `/f${folders.indexOf(folder)}`;
  };
  const stop = () => server.close().closeAllConnections();
  return { origin: `http://127.0.0.1:${server.address().port}`, mount, downloads, stop };
}
