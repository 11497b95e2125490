// The diagram of the plan. Parts flow from left to right, and wrap into bands as words do into lines.
const plan = JSON.parse(document.getElementById("plan-data").textContent);
const devices = [...new Set(plan.parts.map((part) => part.device))].sort((a, b) => (a === "cpu") - (b === "cpu"));
const boundaries = plan.tensors.filter((tensor) => tensor.producer !== null && tensor.readers.length);
const PAPER_WIDTH = 880;

function formatBytes(count) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(count * 1.0005, 1)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

// What is on its way after each part, and what goes from each part to each other one.
const crossings = plan.parts.map(() => ({ bytes: 0, count: 0, isKnown: true }));
const flows = new Map();
for (const tensor of boundaries) {
  for (const crossing of crossings.slice(tensor.producer, tensor.readers.at(-1))) {
    crossing.bytes += tensor.bytes;
    crossing.count += 1;
    crossing.isKnown &&= tensor.bytes !== null;
  }
  for (const to of tensor.readers) {
    const key = `${tensor.producer} ${to}`;
    flows.set(key, { from: tensor.producer, to, bytes: (flows.get(key)?.bytes ?? 0) + tensor.bytes });
  }
}
const mostCrossing = crossings.reduce((most, { bytes }) => Math.max(most, bytes), 1);

// The sizes of boxes, gaps and lanes, which shrink as the parts become more.
function scaleFor(width) {
  const count = plan.parts.length;
  const isNarrow = width < 600;
  if (count <= (isNarrow ? 4 : 8)) return { least: isNarrow ? 30 : 64, gap: isNarrow ? 26 : 56, box: 38, lane: 58 };
  if (count <= 40) return { least: 22, gap: 12, box: 22, lane: 36 };
  return count <= 200 ? { least: 6, gap: 4, box: 14, lane: 22 } : { least: 4, gap: 1, box: 12, lane: 16 };
}

// Each part has the least width that can be seen, and shares the rest by its size.
function layOut(room, { least, gap }, measure) {
  const sizes = plan.parts.map((part) => part[measure] ?? 0);
  const total = sizes.reduce((sum, size) => sum + size, 0);
  const fixed = sizes.length * (least + gap) - gap;
  const bands = Math.ceil((fixed * 1.2) / room);
  const shares = sizes.map((size) => (total ? size / total : 1 / sizes.length));
  const largest = shares.reduce((most, share) => Math.max(most, share));
  for (let spare = Math.min(bands * room - fixed, (room - least) / largest); ; spare *= 0.97) {
    let [band, x] = [0, 0];
    const places = shares.map((share) => {
      const width = least + share * spare;
      if (x + width > room + 0.01) [band, x] = [band + 1, 0];
      x += width + gap;
      return { band, x: x - width - gap, width };
    });
    if (band < bands || spare < 1) return places;
  }
}

function shortened(text, width) {
  const letters = Math.floor(width / 7.5);
  return text.length <= letters ? text : `${text.slice(0, letters - 1)}…`;
}

// Draws the parts in a lane for each device. `bands` holds one SVG for each line of the diagram.
class PlanDiagram {
  constructor(width, measure, chosen) {
    const longest = Math.max(8, ...devices.map((name) => name.length));
    this.left = Math.min(longest * 7.5 + 10, width / 5);
    this.right = width - 6;
    this.scale = scaleFor(width);
    this.hasLargeBoxes = this.scale.box > 30;
    this.places = layOut(this.right - this.left, this.scale, measure);
    this.places.forEach((place, at) => {
      place.x += this.left;
      place.y = 18 + (devices.indexOf(plan.parts[at].device) + 0.5) * this.scale.lane;
    });
    this.floor = 18 + devices.length * this.scale.lane;
    const height = this.floor + (this.hasLargeBoxes ? 36 : 20);
    this.bands = Array.from({ length: this.places.at(-1).band + 1 }, () => this.lanes(width, height));
    this.drawCrossings();
    for (const flow of flows.values()) this.drawFlow(flow, flow.from === chosen || flow.to === chosen);
    plan.parts.forEach((part, at) => this.drawPart(part, at, measure));
    for (const { from, to } of flows.values()) {
      if (!this.hasLargeBoxes && (from === chosen || to === chosen)) this.ring(from + to - chosen, "ring neighbour");
    }
    this.ring(chosen, "ring");
    this.drawNumbers();
  }

  lanes(width, height) {
    const band = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Parts by device" });
    const { lane } = this.scale;
    devices.forEach((name, at) => {
      const y = 18 + at * lane;
      band.append(
        element("rect", { class: "lane", y: y + 1, width, height: lane - 2, rx: 4 }),
        element("text", { class: "device", x: 6, y: y + lane / 2 + 4 }, shortened(name, this.left - 6)),
      );
    });
    if (boundaries.length) band.append(element("text", { x: 6, y: this.floor + 15 }, "crossing"));
    return band;
  }

  // Show what crosses after each part: in words if there is room, and otherwise as a bar.
  drawCrossings() {
    const { gap } = this.scale;
    let taken = { band: 0, x: this.left };
    crossings.forEach(({ bytes, count, isKnown }, at) => {
      const { band, x, width } = this.places[at];
      if (!count) return;
      const size = isKnown ? formatBytes(bytes) : bytes ? `≥ ${formatBytes(bytes)}` : "";
      const tensors = `${count} tensor${count === 1 ? "" : "s"}`;
      const middle = Math.min(x + width + gap / 2, this.right - (this.hasLargeBoxes ? 26 : 0));
      if (this.hasLargeBoxes) {
        const hasRoom = band > taken.band || middle - 28 >= taken.x;
        const lines = [size, hasRoom ? tensors : ""].filter(Boolean);
        const line = (text, row) => element("text", { class: "middle", x: middle, y: this.floor + 15 + row * 15 }, text);
        this.bands[band].append(...lines.map(line));
        taken = { band, x: hasRoom ? middle + 28 : taken.x };
        return;
      }
      const height = Math.max(1, (16 * bytes) / mostCrossing);
      const next = this.places[at + 1];
      const reach = (beside) => gap / 2 + Math.min(beside / 2, 8);
      const [start, end] = [middle - reach(width), middle + reach(next.band === band ? next.width : 0)];
      const bar = { class: "crossing", x: start, y: this.floor + 19 - height, width: end - start, height };
      this.bands[band].append(element("rect", bar, element("title", {}, `After part ${at}: ${tensors} ${size}`)));
    });
  }

  // A flow to the next part goes straight there. One that skips parts runs along the top of a lane.
  drawFlow({ from, to, bytes }, isChosen) {
    const [start, end, { box, lane, gap }] = [this.places[from], this.places[to], this.scale];
    const skips = to > from + 1;
    if (!isChosen && (skips ? plan.parts.length > 40 : gap < 2)) return;
    const thickness = 1 + Math.sqrt(bytes / mostCrossing) * (this.hasLargeBoxes ? 2.5 : gap > 4 ? 1 : 0);
    const draw = (band, d) =>
      this.bands[band].append(element("path", { class: isChosen ? "link chosen" : "link", d, "stroke-width": thickness }));
    const curve = (x0, y0, x1, y1) => `C${(x0 + x1) / 2} ${y0} ${(x0 + x1) / 2} ${y1} ${x1} ${y1}`;
    const [x0, x1] = [start.x + start.width, end.x];
    const track = start.y - (box + lane) / 4 - 1;
    const leave = `M${x0} ${start.y}${skips ? curve(x0, start.y, x0 + gap, track) : ""}`;
    const height = skips ? track : start.y;
    const arrive = `H${x1 - gap}${curve(x1 - gap, height, x1, end.y)}`;
    if (start.band === end.band) return draw(start.band, leave + arrive);
    draw(start.band, `${leave}H${this.right + 6}`);
    draw(end.band, end.x > this.left ? `M${this.left - 6} ${height}${arrive}` : `M${x1 - 6} ${end.y}H${x1}`);
  }

  drawPart(part, at, measure) {
    const [{ band, x, y, width }, { box, gap }] = [this.places[at], this.scale];
    const size = { weight_bytes: formatBytes(part.weight_bytes), seconds: part.running ?? "", nodes: nodesOf(part) }[measure];
    const fitting = (...texts) => texts.find((text) => text.length * 7.2 + 6 <= width) ?? "";
    const lines = box > 20 ? [fitting(part.file, `${at}`)] : [];
    if (this.hasLargeBoxes) lines.push(fitting(`${part.status} · ${size}`, part.status));
    const line = (text, row, all) => element("text", { x: x + width / 2, y: y + 4 + 15 * (row - (all.length - 1) / 2) }, text);
    this.bands[band].append(
      element(
        "g",
        { class: `part ${part.color}${box > 20 ? " labelled" : ""}`, "data-part": at },
        element("title", {}, `${part.file}: ${part.status}, ${size}`),
        element("rect", { class: "reach", x: x - gap / 2, y: 18, width: width + gap, height: this.floor - 18 }),
        element("rect", { class: "box", x, y: y - box / 2, width, height: box, rx: box > 20 ? 5 : 1 }),
        ...lines.filter(Boolean).map(line),
      ),
    );
  }

  // Outline a part, to show that it is chosen or is wired to the chosen one.
  ring(at, kind) {
    const [{ band, x, y, width }, { box }] = [this.places[at], this.scale];
    const shape = { x: x - 2, y: y - box / 2 - 2, width: width + 4, height: box + 4, rx: box > 20 ? 7 : 2 };
    this.bands[band].append(element("rect", { class: kind, ...shape }));
  }

  // Mark the culprit, and number the parts that are too small to carry their own numbers.
  drawNumbers() {
    const culprit = this.places[plan.culprit];
    const middle = culprit && culprit.x + culprit.width / 2;
    if (culprit) {
      const isLate = middle > this.right - 64;
      const place = { x: middle + (isLate ? 5 : -5), y: 12, "text-anchor": isLate ? "end" : "start" };
      this.bands[culprit.band].append(element("text", { class: "culprit", ...place }, isLate ? "culprit ▼" : "▼ culprit"));
    }
    let last = { band: -1, x: 0 };
    this.places.forEach((place, at) => {
      const isClear = place.band > last.band || place.x > last.x + 70;
      const isBesideCulprit = place.band === culprit?.band && Math.abs(place.x - middle) < 90;
      if (this.scale.box > 20 || at % 10 || !isClear || isBesideCulprit || place.x > this.right - 24) return;
      this.bands[place.band].append(element("text", { x: place.x, y: 12 }, `${at}`));
      last = place;
    });
  }
}

function nodesOf(part) {
  return `${part.nodes.toLocaleString("en")} node${part.nodes === 1 ? "" : "s"}`;
}
