"use strict";
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isNumber = heading.classList.contains("number");
  const current = heading.getAttribute("aria-sort");
  const descending = current ? current === "ascending" : isNumber;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const keyed = Array.from(body.rows, (row) => {
    const text = row.cells[heading.cellIndex].textContent;
    const number = Number(text.replace("inf", "Infinity"));
    return [isNumber ? (Number.isNaN(number) ? -Infinity : number) : text, row];
  });
  const compare = isNumber ? (a, b) => (a > b) - (a < b) : collator.compare;
  keyed.sort((a, b) => (descending ? -1 : 1) * compare(a[0], b[0]));
  const sorted = document.createDocumentFragment();
  body.replaceChildren();
  for (const [, row] of keyed) sorted.append(row);
  body.append(sorted);
}

function filter(controls) {
  const rows = document.getElementById(controls.dataset.table).tBodies[0].rows;
  const text = controls.querySelector("input").value.toLowerCase();
  const choices = Array.from(controls.querySelectorAll("select")).filter((select) => select.value);
  let shown = 0;
  for (const row of rows) {
    const wanted = row.textContent.toLowerCase().includes(text);
    row.hidden = !wanted || choices.some((select) => row.dataset[select.name] !== select.value);
    shown += !row.hidden;
  }
  controls.querySelector("output").textContent = `${shown} of ${rows.length}`;
}

for (const heading of document.querySelectorAll("th")) {
  heading.tabIndex = 0;
  heading.addEventListener("click", () => sortBy(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
}
for (const controls of document.querySelectorAll(".filters")) {
  controls.addEventListener("input", () => filter(controls));
  filter(controls);
}
