// Choosing a part, in the diagram, in the list or by a link, and what is then said of it.
const [diagram, widthChoice, partChoice] = ["plan", "plan-width", "part-choice"].map((id) => document.getElementById(id));
const MOST_LISTED = 6;

function drawPlan(width = diagram.clientWidth) {
  const { bands, hasLargeBoxes } = new PlanDiagram(Math.max(width, 260), widthChoice.value, partChoice.selectedIndex);
  const scale = `The most that crosses at once is ${formatBytes(mostCrossing)}, for the largest sample.`;
  diagram.replaceChildren(...bands);
  document.getElementById("crossing-scale").textContent = hasLargeBoxes || !boundaries.some((tensor) => tensor.bytes) ? "" : scale;
}

function partLinks(places) {
  const links = (some) => some.flatMap((at) => [", ", element("a", { href: `#part-${at}` }, plan.parts[at].file)]);
  if (places.length <= 3) return links(places).slice(1);
  const more = element("button", { type: "button", class: "inline" }, `and ${places.length - 3} more`);
  const holder = element("span", {}, " ", more);
  more.addEventListener("click", () => {
    holder.replaceChildren(...links(places.slice(3)));
    holder.querySelector("a").focus();
  });
  return [...links(places.slice(0, 3)).slice(1), holder];
}

function tensorItem(tensor, ...way) {
  const size = tensor.bytes === null ? "" : `, ${formatBytes(tensor.bytes)}`;
  return [element("code", {}, tensor.name), " ", ...way, element("small", {}, tensor.type + size)];
}

function origin(tensor) {
  if (tensor.producer !== null) return ["from ", ...partLinks([tensor.producer])];
  return [tensor.is_input ? "from the model's inputs" : "from no part"];
}

function destination(tensor) {
  if (!tensor.readers.length) return [tensor.is_output ? "for the model's outputs" : "for no other part"];
  return ["for ", ...partLinks(tensor.readers), tensor.is_output ? " and the model's outputs" : ""];
}

// A headed list that folds away all but its first items.
function listing(heading, items, kind = "") {
  if (!items.length) return "";
  const list = (some) => element("ul", {}, ...some.map((item) => element("li", {}, ...[item].flat())));
  const rest = items.length > MOST_LISTED + 1 ? items.splice(MOST_LISTED) : [];
  const more = rest.length ? element("details", {}, element("summary", {}, `${rest.length} more`), list(rest)) : "";
  return element("div", { class: kind }, element("h3", {}, heading), list(items), more);
}

// Fill in the card of the chosen part, and draw the diagram again to outline it.
function showPart() {
  const at = partChoice.selectedIndex;
  const part = plan.parts[at];
  const facts = [`on ${part.device}`, part.backend];
  if (part.backend) facts.push(nodesOf(part), `${formatBytes(part.weight_bytes)} of weights`, part.running);
  const status = element("span", { class: `status ${part.color}` }, part.status);
  document.getElementById("part-line").replaceChildren(status, ` · ${facts.filter(Boolean).join(" · ")}`);
  const largestFirst = (wanted) => plan.tensors.filter(wanted).sort((a, b) => b.bytes - a.bytes);
  const reads = largestFirst((tensor) => tensor.readers.includes(at));
  const makes = largestFirst((tensor) => tensor.producer === at);
  const ops = part.ops.map(([op, count]) => (count > 1 ? `${op}\u00a0×${count}` : op)).join(", ");
  const unlisted = part.finding_count - part.findings.length;
  const rest = unlisted ? [`and ${unlisted} more, which report.json lists`] : [];
  document.getElementById("part-details").replaceChildren(
    listing("Reads", reads.map((tensor) => tensorItem(tensor, ...origin(tensor)))),
    listing("Makes", makes.map((tensor) => tensorItem(tensor, ...destination(tensor)))),
    listing("Ops", ops ? [ops] : [], ops.length > 80 ? "wide" : ""),
    listing(`Why its nodes fell back to ${part.device}`, [...part.fallbacks], "wide"),
    listing("Rewritten", [...part.rewrites], "wide"),
    listing("Problems and changes", [...part.findings, ...rest], "wide"),
    listing("Notes", [...part.notes], "wide"),
  );
  drawPlan();
}

function choose(at) {
  if (!plan.parts[at]) return;
  partChoice.selectedIndex = at;
  showPart();
  document.getElementById("part").scrollIntoView({ block: "nearest" });
}

// The address follows the choice, so that it can be copied, and so that Back returns to it.
const noteInAddress = () => history.replaceState(null, "", `#part-${partChoice.selectedIndex}`);
const partIn = (address) => Number(/^#part-(\d+)$/.exec(address)?.[1]);

plan.parts.forEach((part) => partChoice.add(new Option(part.file)));
partChoice.selectedIndex = plan.culprit ?? 0;
if (!plan.parts.some((part) => part.weight_bytes)) widthChoice.value = "nodes";
partChoice.addEventListener("change", showPart);
partChoice.addEventListener("change", noteInAddress);
widthChoice.addEventListener("change", () => drawPlan());
document.addEventListener("click", (event) => {
  const [drawn, link] = [event.target.closest("[data-part]"), event.target.closest("a[href^='#part-']")];
  // A link to the address that the page has already sends no event.
  if (drawn || link?.hash === location.hash) choose(drawn ? Number(drawn.dataset.part) : partIn(link.hash));
  if (drawn) noteInAddress();
});
addEventListener("hashchange", () => {
  if (plan.parts[partIn(location.hash)]) {
    choose(partIn(location.hash));
    partChoice.focus({ preventScroll: true });
  } else if (!location.hash) {
    partChoice.selectedIndex = plan.culprit ?? 0;
    showPart();
  }
});
let drawnWidth = diagram.clientWidth;
new ResizeObserver(() => {
  if (drawnWidth !== diagram.clientWidth && !matchMedia("print").matches) drawPlan((drawnWidth = diagram.clientWidth));
}).observe(diagram);
addEventListener("beforeprint", () => drawPlan(PAPER_WIDTH));
addEventListener("afterprint", () => drawPlan());
afterRestoring(showPart);
choose(partIn(location.hash));
