// The page: load a parts folder, fill its inputs, run it and show the outputs.

import { Chain } from "./chain.js";

const RUNTIME = "./node_modules/onnxruntime-web/dist";
const VALUES_SHOWN = 6;

const $ = (selector) => document.querySelector(selector);
let ort, chain, fields;

async function load() {
  $("main").hidden = $("#results").hidden = true;
  $("#time").textContent = "";
  $("#status").textContent = "Starting";
  Object.assign($("#progress"), { value: 0, hidden: false });
  try {
    await chain?.release();
    const [url, provider] = [$("#url").value, $("#provider").value];
    history.replaceState(null, "", `?${new URLSearchParams({ parts: url, provider })}`);
    const start = performance.now();
    ort = await runtime(provider);
    let bytes = 0;
    chain = await Chain.create(ort, url, {
      executionProviders: [provider],
      onProgress({ file, loaded, total }) {
        bytes = loaded;
        $("#progress").value = loaded / total;
        $("#status").textContent = `${size(loaded)} of ${size(total)}: ${file}`;
      },
    });
    showChain(`${size(bytes)} checked and loaded in ${timeSince(start)}`);
  } finally {
    $("#progress").hidden = true;
    $("#status").textContent = "";
  }
}

async function runtime(provider) {
  if (provider === "webgpu" && !(await navigator.gpu?.requestAdapter())) {
    throw new Error("this browser has no WebGPU adapter\nChoose WebAssembly, or use a browser with a GPU.");
  }
  const module = await import(`${RUNTIME}/ort.${provider}.bundle.min.mjs`).catch(() => {
    throw new Error("onnxruntime-web is not beside this page\nRun `npm install` in its folder, and reload.");
  });
  // The parts then load and run in a worker, and the page stays responsive.
  module.env.wasm.proxy = provider === "wasm";
  return module;
}

function showChain(loading) {
  const { source, parts } = chain.manifest;
  $("#summary").textContent =
    `${source.name} in ${parts.length} part${parts.length > 1 ? "s" : ""}: ${loading}`;
  fill(
    "#parts",
    parts.map((part) => [part.file, part.device, part.nodes, size(part.bytes)]),
  );

  const sizes = new Map();
  const sizeField = (label) => {
    // A decoder starts with an empty cache, which is what a mask of length 1 goes with.
    const value = /^past\w*$/.test(label) ? 0 : 1;
    if (!sizes.has(label)) sizes.set(label, element("input", { type: "number", min: 0, value, required: true }));
    return sizes.get(label);
  };
  fields = chain.inputMetadata.map(({ name, type, shape = [] }) => ({
    name,
    type,
    label: `${type}[${shape.map((dim) => (dim === "" ? "?" : dim))}]`,
    dims: shape.map((dim, axis) =>
      typeof dim === "number" ? { value: dim } : sizeField(dim || `${name}[${axis}]`),
    ),
    values: element("input", { ariaLabel: `Values of ${name}`, placeholder: isFloat(type) ? "noise" : "1" }),
  }));
  $("#sizes").replaceChildren(
    ...[...sizes].map(([label, field]) => element("label", {}, `${label} `, field)),
  );
  fill(
    "#inputs",
    fields.map(({ name, label, values }) => [name, label, values]),
  );
  $("main").hidden = false;
}

async function run() {
  $("#results").hidden = true;
  $("#time").textContent = "Running";
  try {
    const feeds = Object.fromEntries(fields.map((field) => [field.name, tensorFrom(field)]));
    const tensors = chain.outputMetadata.filter(({ isTensor }) => isTensor).map(({ name }) => name);
    const start = performance.now();
    const outputs = await chain.run(feeds, tensors);
    $("#time").textContent = `Ran in ${timeSince(start)}`;
    fill(
      "#outputs",
      Object.entries(outputs).map(([name, tensor]) => [name, ...described(tensor)]),
    );
    $("#results").hidden = false;
  } catch (error) {
    $("#time").textContent = "";
    throw error;
  }
}

function tensorFrom({ name, type, dims: sizeFields, values }) {
  const dims = sizeFields.map(({ value }) => Number(value));
  const length = dims.reduce((product, dim) => product * dim, 1);
  const words = values.value.split(type === "string" ? "," : /[\s,[\]]+/).filter(Boolean);
  if (words.length && length % words.length) {
    throw new Error(
      `'${name}' holds ${length} values, and ${words.length} are given\nChange them, or its sizes.`,
    );
  }
  const given = words.map((word) => parsed(word, type, name));
  const unset = isFloat(type) ? () => 2 * Math.random() - 1 : () => parsed("1", type, name);
  const items = Array.from({ length }, (_, index) => given[index % given.length] ?? unset());
  return new ort.Tensor(type, type === "float16" ? Float16Array.from(items) : items, dims);
}

function parsed(word, type, name) {
  if (type === "string") return word;
  const value = Number(type === "bool" ? ({ true: 1, false: 0 }[word] ?? word) : word);
  if (Number.isNaN(value) || !(isFloat(type) || Number.isInteger(value))) {
    throw new Error(`'${name}' is ${type}, which '${word}' is not\nGive numbers, with commas between them.`);
  }
  return value;
}

function described({ type, dims, data }) {
  const shown = (value) => String(isFloat(type) ? Number(value.toPrecision(5)) : value);
  // NaN wins, so that one among the values is seen.
  const extreme = (beats) =>
    data.reduce((best, value) => (beats(value, best) || value !== value ? value : best));
  const range = data.length ? [extreme((a, b) => a < b), extreme((a, b) => a > b)].map(shown) : ["", ""];
  const first = Array.from(data.slice(0, VALUES_SHOWN), shown).join(", ");
  return [`${type}[${dims}]`, ...range, data.length > VALUES_SHOWN ? `${first}, …` : first];
}

const isFloat = (type) => type.startsWith("float");

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}`;
}

function timeSince(start) {
  const milliseconds = performance.now() - start;
  return milliseconds < 1000 ? `${milliseconds.toFixed(0)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}

/** Names come from a model, so they are only ever added as text. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fill(body, rows) {
  $(body).replaceChildren(
    ...rows.map((row) => element("tr", {}, ...row.map((cell) => element("td", {}, cell)))),
  );
}

function onSubmit(form, work) {
  const setBusy = (isBusy) =>
    document.querySelectorAll("button").forEach((button) => (button.disabled = isBusy));
  $(form).onsubmit = async (event) => {
    event.preventDefault();
    $("#error").hidden = true;
    setBusy(true);
    try {
      await work();
    } catch (error) {
      $(form).after(Object.assign($("#error"), { textContent: error.message, hidden: false }));
    } finally {
      setBusy(false);
    }
  };
}

onSubmit("#load", load);
onSubmit("#run", run);
const query = new URLSearchParams(location.search);
if (query.get("provider") === "webgpu") $("#provider").value = "webgpu";
if (query.has("parts")) {
  $("#url").value = query.get("parts");
  $("#load").requestSubmit();
}
