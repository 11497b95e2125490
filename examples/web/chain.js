// Run a folder of parts in onnxruntime-web, as an InferenceSession runs a model.
//
//   const chain = await Chain.create(ort, "parts/", { onProgress });
//   const { scores } = await chain.run({ image });
//   await chain.release();

import { checkedFeeds, namesOf, quoted, requireRunnable } from "./checks.js";
import { withoutDefaults } from "./defaults.js";
import { failure, Folder } from "./folder.js";

// Sessions share one WebAssembly instance, in which overlapping loads lose each other's data files.
// So all chains take turns, which also makes a release wait for the runs before it.
let lastTurn = Promise.resolve();
function inTurn(work) {
  const result = lastTurn.then(work);
  lastTurn = result.then(
    () => {},
    () => {},
  );
  return result;
}

export class Chain {
  manifest;
  inputNames;
  outputNames;
  inputMetadata;
  outputMetadata;
  #ort;
  #parts = []; // each is { file, session }
  #made = new Set(); // the outputs and the boundary tensors
  #isReleased = false;

  /**
   * Download, check and load every part. Options other than these go to each part's session.
   *
   * @param ort the onnxruntime-web module
   * @param {string | URL} url the parts folder, or its manifest.json
   * @param {function} [options.onProgress] takes `{ file, loaded, total }`, in bytes of the whole folder
   * @param {AbortSignal} [options.signal] stops the loading
   * @param {function} [options.fetch] stands in for the global one
   * @param {boolean} [options.checkHashes]
   * @param {string[]} [options.overrides] inputs with a default, which each run is to feed
   * @param {object} [options.devices] more session options, by the device of a part
   */
  static async create(ort, url, options = {}) {
    if (!ort?.InferenceSession) {
      throw failure("the first argument is not onnxruntime-web", "Call Chain.create(ort, url).");
    }
    const { onProgress, signal, fetch = globalThis.fetch, checkHashes = true, ...others } = options;
    const { overrides = [], devices = {}, ...common } = others;
    const folder = await Folder.open(url, { onProgress, signal, fetch, checkHashes });
    requireRunnable(folder.manifest, overrides, devices);
    const chain = new Chain(ort, folder.manifest, overrides);
    try {
      for await (const { part, model, externalData } of folder.parts()) {
        const session = await inTurn(() => {
          const bytes = overrides.length ? withoutDefaults(model, overrides) : model;
          return ort.InferenceSession.create(bytes, { ...common, ...devices[part.device], externalData });
        }).catch(blameLoading(part.file));
        chain.#parts.push({ file: part.file, session });
        for (const name of session.outputNames) chain.#made.add(name);
        signal?.throwIfAborted();
      }
      chain.#plan(chain.outputNames);
    } catch (error) {
      await chain.release().catch(() => {}); // the first error is the one to report
      throw error;
    }
    return chain;
  }

  constructor(ort, manifest, overrides) {
    const overridden = (manifest.overridable ?? []).filter(({ name }) => overrides.includes(name));
    this.#ort = ort;
    this.manifest = manifest;
    this.inputMetadata = [...manifest.inputs, ...overridden].map(metadata);
    this.outputMetadata = manifest.outputs.map(metadata);
    this.inputNames = namesOf(this.inputMetadata);
    this.outputNames = namesOf(this.outputMetadata);
  }

  /**
   * As `run(feeds, options?)` or `run(feeds, fetches, options?)` of a session. `fetches` may also name
   * boundary tensors, and only the parts that it needs are run.
   */
  async run(feeds, second, third) {
    if (this.#isReleased) throw failure("the chain has been released", "Create it again.");
    const asked = this.#fetches(second);
    const fetches = asked ?? new Map(this.outputNames.map((name) => [name, null]));
    const options = (asked ? third : second) ?? {};
    const { steps, inputs } = this.#plan(fetches.keys());
    const values = checkedFeeds(feeds, inputs, this);
    return inTurn(() => this.#follow(steps, values, fetches, options));
  }

  async release() {
    this.#isReleased = true;
    const parts = this.#parts.splice(0);
    await inTurn(() => Promise.all(parts.map(({ session }) => session.release())));
  }

  startProfiling() {
    for (const { session } of this.#parts) session.startProfiling();
  }

  endProfiling() {
    for (const { session } of this.#parts) session.endProfiling();
  }

  /** Map each name to the caller's tensor for it, or to null. Return nothing for run options. */
  #fetches(argument) {
    const isList = Array.isArray(argument);
    const entries = isList
      ? argument.map((name) => [name, null])
      : Object.entries(argument ?? {}).filter(([, to]) => to === null || to instanceof this.#ort.Tensor);
    if (typeof argument === "string" || (isList && !entries.length)) {
      throw failure("fetches is not a list of names", "Give one with at least one name, or leave it out.");
    }
    for (const [name] of entries) {
      if (!this.#made.has(name)) {
        throw failure(`no part gives out '${name}'`, `The outputs are ${quoted(this.outputNames)}.`);
      }
    }
    return entries.length ? new Map(entries) : undefined;
  }

  /** Walk back from the wanted tensors, to find what each part must make and is the last to read. */
  #plan(wanted) {
    const live = new Set(wanted);
    const steps = [];
    for (const { file, session } of this.#parts.toReversed()) {
      const makes = session.outputNames.filter((name) => live.has(name));
      if (!makes.length) continue;
      for (const name of makes) live.delete(name);
      steps.push({ file, session, makes, spends: session.inputNames.filter((name) => !live.has(name)) });
      for (const name of session.inputNames) live.add(name);
    }
    const unmade = [...live].filter((name) => !this.inputNames.includes(name));
    if (unmade.length) throw failure(`no part makes ${quoted(unmade)} in time`, "Partition the model again.");
    return { steps: steps.reverse(), inputs: [...live] };
  }

  async #follow(steps, values, fetches, options) {
    const own = new Set(); // made in this run, and not yet freed or handed over
    try {
      for (const { file, session, makes, spends } of steps) {
        const isSpent = (name) => spends.includes(name) && own.has(values.get(name));
        const feeds = byName(session.inputNames, (name) => this.#lent(values.get(name), isSpent(name)));
        // onnxruntime-web writes into a tensor of the caller's only if that is on a device.
        const targets = byName(makes, (name) => (isOnDevice(fetches.get(name)) ? fetches.get(name) : null));
        const made = await session
          .run(feeds, targets, options)
          .catch(blame(`${file} failed`, "Check the inputs' types, shapes and values."));
        for (const name of spends) {
          if (own.delete(values.get(name))) values.get(name).dispose();
          values.delete(name);
        }
        for (const name of makes) {
          values.set(name, made[name]);
          if (!targets[name]) own.add(made[name]);
        }
      }
      for (const [name, target] of fetches) {
        if (target && !isOnDevice(target)) await copyInto(target, values.get(name), name);
      }
      const results = byName([...fetches.keys()], (name) => fetches.get(name) ?? values.get(name));
      for (const tensor of Object.values(results)) own.delete(tensor);
      return results;
    } finally {
      for (const tensor of own) tensor.dispose();
    }
  }

  /** With `env.wasm.proxy`, a run takes its inputs' buffers away, so one that is still of use is copied. */
  #lent(tensor, isSpent) {
    const isTaken = this.#ort.env.wasm.proxy && !isOnDevice(tensor);
    if (!isTaken || isSpent) return tensor;
    return new this.#ort.Tensor(tensor.type, tensor.data.slice(), tensor.dims);
  }
}

const byName = (names, valueOf) => Object.fromEntries(names.map((name) => [name, valueOf(name)]));
const isOnDevice = (tensor) => ["gpu-buffer", "ml-tensor"].includes(tensor?.location);
const blame = (what, remedy) => (error) => {
  const reason = `${error?.message ?? error}`.replace(/^.*?ERROR_MESSAGE: /, "").trim();
  throw failure(`${what}: ${reason}`, remedy, error);
};

const blameLoading = (file) => (error) =>
  /no available backend/.test(error?.message)
    ? blame("the execution provider cannot start", "Choose another, such as wasm.")(error)
    : blame(`${file} will not load`, "Check that this onnxruntime-web supports its ops.")(error);

function metadata({ name, dtype, shape }) {
  if (dtype.includes("(")) return { name, isTensor: false };
  return { name, isTensor: true, type: dtype, shape: (shape ?? []).map((size) => size ?? "") };
}

async function copyInto(target, tensor, name) {
  const [given, made] = [target, tensor].map(({ type, dims }) => `${type}[${dims}]`);
  if (given !== made) {
    throw failure(`'${name}' is ${made}, and the tensor for it is ${given}`, "Give one that fits, or null.");
  }
  const data = await tensor.getData();
  if (target.type === "string") Object.assign(target.data, data);
  else target.data.set(data);
}
