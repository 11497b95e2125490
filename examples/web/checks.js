// Hold a caller's options and feeds to the manifest.

import { failure } from "./folder.js";

// What onnxruntime-web can give out. It also takes in 4-bit integers.
const DTYPES = /^(float(16|32|64)|u?int(8|16|32|64)|bool|string)$/;
const INPUT_ONLY_DTYPES = ["int4", "uint4"];
const NAMES_SHOWN = 8;
const NON_FINITE = { inf: Infinity, "-inf": -Infinity, nan: NaN }; // as a manifest spells them

export const namesOf = (tensors = []) => tensors.map(({ name }) => name);

export function quoted(names) {
  const shown = names.slice(0, NAMES_SHOWN).map((name) => `'${name}'`);
  const more = names.length - shown.length;
  return (shown.join(", ") || "none") + (more ? ` and ${more} more` : "");
}

/** Refuse what cannot work, before anything large is downloaded. */
export function requireRunnable(manifest, overrides, devices) {
  for (const { file, inputs } of manifest.parts) {
    for (const { name, dtype } of inputs) {
      const isFed = namesOf(manifest.inputs).includes(name);
      if (DTYPES.test(dtype) || (isFed && INPUT_ONLY_DTYPES.includes(dtype))) continue;
      throw failure(
        `${file} reads '${name}', and onnxruntime-web cannot pass its type, ${dtype}`,
        isFed ? "Export the model with another type." : "Cut elsewhere.",
      );
    }
  }
  if (!Array.isArray(overrides)) {
    throw failure(
      "overrides is not a list of names",
      "Name the inputs here, and give their values to run().",
    );
  }
  const overridable = namesOf(manifest.overridable);
  const fixed = overrides.filter((name) => !overridable.includes(name));
  if (fixed.length) {
    throw failure(
      `${quoted(fixed)} cannot be overridden`,
      manifest.overridable
        ? `The inputs with a default are ${quoted(overridable)}.`
        : "This manifest is too old to list such inputs. Partition the model again.",
    );
  }
  const used = [...new Set(manifest.parts.map(({ device }) => device))];
  const unused = Object.keys(devices).filter((device) => !used.includes(device));
  if (unused.length) throw failure(`no part is on ${quoted(unused)}`, `The devices are ${quoted(used)}.`);
}

/** Return the feeds as a Map, if the chain takes them all and they include the `needed` ones. */
export function checkedFeeds(feeds, needed, { manifest, inputNames }) {
  const remedy = `The inputs are ${quoted(inputNames)}.`;
  const values = new Map(Object.entries(feeds ?? {}));
  for (const [name, tensor] of values) {
    if (typeof tensor?.type !== "string" || !tensor.dims) {
      throw failure(`the feed '${name}' is not a tensor`, "Give an object with an ort.Tensor by each name.");
    }
    if (inputNames.includes(name)) continue;
    if (namesOf(manifest.overridable).includes(name)) {
      throw failure(`'${name}' has a default`, `To feed it, create the chain with overrides: ['${name}'].`);
    }
    const fixed = manifest.values?.find((item) => item.name === name);
    if (!fixed) throw failure(`the chain has no input named '${name}'`, remedy);
    if (!repeats(tensor, fixed)) {
      throw failure(
        `'${name}' was fixed at ${JSON.stringify(fixed.value).slice(0, 80)}, in the shape [${fixed.shape}]`,
        "Give that value or leave the input out, or partition again with another --value.",
      );
    }
  }
  const missing = needed.filter((name) => !values.has(name));
  if (missing.length) throw failure(`the feeds lack ${quoted(missing)}`, remedy);
  return values;
}

/** Tell whether a feed has the value that `partition --value` fixed. One item may stand for all. */
function repeats(tensor, { dtype, shape, value }) {
  const comparable = dtype === "string" ? String : (item) => NON_FINITE[item] ?? Number(item);
  const items = [value].flat(Infinity).map(comparable);
  // Without Float16Array, and at a caller's choice, a float16 tensor holds its bit patterns.
  const hasBits = dtype === "float16" && tensor.data instanceof Uint16Array;
  const data = hasBits ? Array.from(tensor.data, fromFloat16Bits) : tensor.data;
  const isSame = (one, other) => one === other || Object.is(one, other); // so that NaN is NaN, and 0 is -0
  return (
    `${tensor.dims}` === `${shape}` &&
    data.every((item, index) => isSame(comparable(item), items[index % items.length]))
  );
}

function fromFloat16Bits(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? 2 ** (exponent - 15) * (1 + fraction) : 2 ** -14 * fraction);
}
