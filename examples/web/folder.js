// Read a parts folder over HTTP: its manifest, and then each part's files, checked against it.

const FORMAT = 1;
const MANIFEST = "manifest.json";
// While one part loads, the next few download. They wait in memory, so both limits apply.
const PARTS_AHEAD = 6;
const BYTES_AHEAD = 64e6;

/** The message is the cause, and on a second line the remedy. */
export function failure(cause, remedy, error) {
  return new Error(`${cause}\n${remedy}`, error && { cause: error });
}

const filesOf = (part) => [part, ...(part.data ?? [])];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export class Folder {
  manifest;
  #url;
  #options;
  #stopping = new AbortController();
  #arrived = new Map(); // bytes so far, by file
  #loaded = 0;
  #total = 0;

  /** `url` is the folder, or the manifest in it. */
  static async open(url, options) {
    if (options.checkHashes && !globalThis.crypto?.subtle) {
      throw failure(
        "this page cannot check hashes, as it is not in a secure context",
        "Serve it over HTTPS or from localhost, or pass checkHashes: false.",
      );
    }
    const folder = new Folder();
    folder.#options = options;
    folder.#url = new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
    const path = folder.#url.pathname;
    if (!path.endsWith(`/${MANIFEST}`)) folder.#url.pathname = `${path.replace(/\/$/, "")}/${MANIFEST}`;
    const bytes = await folder.#get(folder.#url, "no-cache");
    folder.manifest = parseManifest(new TextDecoder().decode(bytes), folder.#url);
    return folder;
  }

  /** Yield each part in order, as `{ part, model, externalData }`. A shared file is fetched once. */
  async *parts() {
    const { parts, file_bytes: sizes } = this.manifest;
    // Older manifests have only the sum for each part, and their parts share nothing.
    this.#total = sum(sizes ? Object.values(sizes) : parts.map((part) => part.bytes ?? 0));
    const lastReader = new Map(parts.flatMap((part) => filesOf(part).map(({ file }) => [file, part])));
    const downloads = new Map();
    const start = (entry) => {
      if (!downloads.has(entry.file)) {
        downloads.set(entry.file, this.#download(entry));
        downloads.get(entry.file).catch(() => {}); // it is thrown in its turn
      }
      return downloads.get(entry.file);
    };
    try {
      for (const [position, part] of parts.entries()) {
        const needed = filesOf(part).map(start);
        let ahead = 0;
        for (const later of parts.slice(position + 1, position + 1 + PARTS_AHEAD)) {
          if ((ahead += later.bytes) <= BYTES_AHEAD) filesOf(later).forEach(start);
        }
        const [model, ...data] = await Promise.all(needed);
        for (const { file } of filesOf(part)) if (lastReader.get(file) === part) downloads.delete(file);
        yield { part, model, externalData: data.map((data, i) => ({ path: part.data[i].file, data })) };
      }
    } finally {
      this.#stopping.abort();
    }
  }

  async #download({ file, sha256 }) {
    const url = new URL(file.split("/").map(encodeURIComponent).join("/"), this.#url);
    const { checkHashes } = this.#options;
    const size = this.manifest.file_bytes?.[file];
    const reading = { size, isLimit: checkHashes, onBytes: (count) => this.#report(file, count) };
    let fault;
    // Parts keep their names when a model is split again, so a cache may hold the earlier ones.
    for (const cache of ["default", "reload"]) {
      const bytes = await this.#get(url, cache, reading);
      fault = checkHashes && (await mismatch(bytes, size, sha256));
      if (!fault) return bytes;
    }
    throw failure(
      `${url} is not the file in the manifest: ${fault}`,
      "Upload the whole folder again. If you changed the file on purpose, pass checkHashes: false.",
    );
  }

  async #get(url, cache, reading = {}) {
    const { fetch, signal: callers } = this.#options;
    const signal = AbortSignal.any([this.#stopping.signal, callers].filter(Boolean));
    const cannot = (why, remedy, error) => failure(`cannot fetch ${url}: ${why}`, remedy, error);
    const onBreak = (error) => {
      signal.throwIfAborted();
      throw cannot(error.message, "Check the connection. A server of another origin must allow CORS.", error);
    };
    const response = await fetch(url.href, { cache, signal }).catch(onBreak);
    if (!response.ok) {
      throw cannot(`status ${response.status}`, "Check the URL, and that the whole parts folder is served.");
    }
    return readBody(response, url, onBreak, reading);
  }

  #report(file, count) {
    // A second try must not take the count back.
    const before = this.#arrived.get(file) ?? 0;
    if (count <= before) return;
    this.#arrived.set(file, count);
    this.#loaded += count - before;
    this.#options.onProgress?.({ file, loaded: this.#loaded, total: Math.max(this.#total, this.#loaded) });
  }
}

function parseManifest(text, url) {
  let manifest;
  try {
    manifest = JSON.parse(text);
  } catch (error) {
    throw failure(`${url} is not valid JSON`, "Give the URL of the folder that `partition` wrote.", error);
  }
  if (manifest?.format > FORMAT) {
    throw failure(
      `${url} has format ${manifest.format}, and this runner reads up to ${FORMAT}`,
      "Take the runner from the version of onnx-seam that wrote it.",
    );
  }
  const hasTensors = (owner) => Array.isArray(owner?.inputs) && Array.isArray(owner.outputs);
  const parts = manifest?.format === FORMAT && Array.isArray(manifest.parts) ? manifest.parts : [];
  if (!parts.length || ![manifest, ...parts].every(hasTensors)) {
    throw failure(`${url} is not a manifest of onnx-seam's`, "Partition the model again.");
  }
  for (const { file } of parts.flatMap(filesOf)) {
    if (typeof file !== "string" || file.split(/[/\\]/).some((step) => step === "" || step === "..")) {
      throw failure(`${url} refers to '${file}', which is outside its folder`, "Partition the model again.");
    }
  }
  return manifest;
}

/** Content-Length is of no use here: it may be absent, or count compressed bytes. */
async function readBody(response, url, onBreak, { size, isLimit, onBytes }) {
  let bytes = allocate(size ?? 0, url);
  let count = 0;
  const reader = response.body.getReader();
  for (let chunk; (chunk = (await reader.read().catch(onBreak)).value);) {
    if (count + chunk.length > bytes.length) {
      const full = bytes;
      bytes = allocate(Math.max(count + chunk.length, 2 * count), url);
      bytes.set(full);
    }
    bytes.set(chunk, count);
    count += chunk.length;
    if (isLimit && count > size) await reader.cancel();
    else onBytes?.(count);
  }
  return count === bytes.length ? bytes : bytes.slice(0, count);
}

function allocate(size, url) {
  try {
    return new Uint8Array(size);
  } catch (error) {
    const cause = `this browser cannot hold the ${size} bytes of ${url}`;
    throw failure(cause, "Partition the model again, with a smaller --max-size.", error);
  }
}

async function mismatch(bytes, size, sha256) {
  if (bytes.length > size) return `it has more than ${size} bytes`;
  if (bytes.length < size) return `it has ${bytes.length} bytes, not ${size}`;
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  const found = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
  return found === sha256 ? "" : `its SHA-256 is ${found}, not ${sha256}`;
}
