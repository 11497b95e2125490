// Sorting, filtering and shortening the tables.
function element(tag, attributes, ...children) {
  const isDrawing = ["svg", "g", "rect", "path", "text", "title"].includes(tag);
  const made = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children); // strings go in as text, never as markup
  return made;
}

// Sort by a column, the worst first. A second click reverses the order.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const keyed = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, severity: Number(cell.dataset.severity) };
  });
  const isRanked = keyed.some(({ severity }) => !Number.isNaN(severity));
  const first = isRanked && !("rises" in heading.dataset) ? "descending" : "ascending";
  const isReversed = heading.getAttribute("aria-sort") === first;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isReversed === (first === "ascending") ? "descending" : "ascending");
  const byText = new Intl.Collator(undefined, { numeric: true }).compare;
  const order = (a, b) => (isRanked ? (a.severity < b.severity) - (a.severity > b.severity) : byText(a.text, b.text));
  // Rows with nothing in this column go last in either order.
  keyed.sort((a, b) => !a.text - !b.text || (isReversed ? order(b, a) : order(a, b)));
  const sorted = document.createDocumentFragment();
  body.replaceChildren();
  for (const { row } of keyed) sorted.append(row);
  body.append(sorted);
}

function setUpGrid(grid) {
  const [table, search, choice, allColumns, count, more] = [
    "table", "[type=search]", "select", "[type=checkbox]", "output", ".more",
  ].map((selector) => grid.querySelector(selector));
  const rows = table.tBodies[0].rows;
  const first = Number(grid.dataset.first);
  let showsAll = false;

  function update() {
    const words = search.value.toLowerCase().split(/\s+/);
    const wanted = [];
    for (const row of rows) {
      const name = Array.from(row.cells[0].childNodes, (node) => node.textContent.toLowerCase()).join(" ");
      const hasResult = !choice?.value || row.querySelector(".result").textContent === choice.value;
      row.hidden = !hasResult || !words.every((word) => name.includes(word));
      if (!row.hidden) wanted.push(row);
    }
    // A long table is cut short on the screen only.
    const isLong = wanted.length > first * 1.5;
    const shown = isLong && !showsAll ? first : wanted.length;
    wanted.forEach((row, at) => row.classList.toggle("later", at >= shown));
    count.replaceChildren(
      element("span", { class: "on-screen" }, `${shown}`),
      element("span", { class: "on-paper" }, `${wanted.length}`),
      ` of ${rows.length} ${count.dataset.noun}${rows.length === 1 ? "" : "s"}`,
    );
    more.hidden = !isLong;
    more.textContent = showsAll ? `Show the first ${first}` : `Show all ${wanted.length}`;
    grid.classList.toggle("all-columns", Boolean(allColumns?.checked));
  }

  const headings = Array.from(table.tHead.rows[0].cells, (cell) => cell.textContent);
  for (const row of rows) headings.forEach((heading, at) => (row.cells[at].dataset.heading = heading));
  table.tHead.addEventListener("click", (event) => {
    if (event.target.closest("th")) sortBy(event.target.closest("th"));
    update();
  });
  more.addEventListener("click", () => {
    showsAll = !showsAll;
    update();
    if (!showsAll) more.scrollIntoView({ block: "nearest" });
  });
  grid.addEventListener("input", update);
  afterRestoring(update);
}

// After Back, the browser refills the controls late, and sends them no event.
function afterRestoring(update) {
  update();
  addEventListener("pageshow", () => setTimeout(update));
}

document.querySelectorAll(".grid").forEach(setUpGrid);
