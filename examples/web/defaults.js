// onnxruntime-web refuses a value for an input that has a default. Once the default is taken out of the
// model's bytes, it is an input like any other.

// Field numbers in onnx.proto.
const GRAPH = 7;
const PATHS_TO_NAME = new Map([
  [5, [8]], // initializer: name
  [15, [1, 8]], // sparse_initializer: values, name
]);
const [VARINT, FIXED64, NESTED, FIXED32] = [0, 1, 2, 5];

/** Return an .onnx file without the initializers of these names. */
export function withoutDefaults(model, names) {
  const isKept = ({ number, body }) =>
    !PATHS_TO_NAME.has(number) || !names.includes(textAt(body, PATHS_TO_NAME.get(number)));
  const pieces = fields(model).flatMap(({ number, whole, body }) => {
    if (number !== GRAPH) return [whole];
    const kept = fields(body)
      .filter(isKept)
      .map((field) => field.whole);
    return [varint((GRAPH << 3) | NESTED), varint(lengthOf(kept)), ...kept];
  });
  const joined = new Uint8Array(lengthOf(pieces));
  let offset = 0;
  for (const piece of pieces) {
    joined.set(piece, offset);
    offset += piece.length;
  }
  return joined;
}

const lengthOf = (pieces) => pieces.reduce((total, piece) => total + piece.length, 0);

function textAt(message, [wanted, ...rest]) {
  const body = fields(message).findLast(({ number }) => number === wanted)?.body ?? new Uint8Array();
  return rest.length ? textAt(body, rest) : new TextDecoder().decode(body);
}

function fields(message) {
  let at = 0;
  const readVarint = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      value += (message[at] & 127) * scale;
      if (!(message[at++] & 128)) return value;
    }
  };
  const found = [];
  while (at < message.length) {
    const start = at;
    const key = readVarint();
    const kind = key & 7;
    if (kind === VARINT) readVarint();
    const length = kind === NESTED ? readVarint() : { [VARINT]: 0, [FIXED64]: 8, [FIXED32]: 4 }[kind];
    const end = at + length;
    if (!(end <= message.length)) throw new Error("it is not an ONNX model");
    found.push({ number: key >>> 3, whole: message.subarray(start, end), body: message.subarray(at, end) });
    at = end;
  }
  return found;
}

function varint(value) {
  return value < 128 ? [value] : [128 | (value % 128), ...varint(Math.floor(value / 128))];
}
