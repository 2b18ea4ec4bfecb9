"use strict";
// Sorts, filters and shortens the tables. Without it the page shows every row.

const FIRST_ROWS = 12;
const search = document.querySelector("input");

function enliven(section) {
  const body = section.querySelector("tbody");
  const more = section.querySelector(".more");
  const headings = [...section.querySelectorAll("th")];
  const rows = [...body.rows];
  const texts = new Map(rows.map((row) => [row, row.textContent.toLowerCase()]));
  let showsAll = false;

  function show() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matches = rows.filter((row) => words.every((word) => texts.get(row).includes(word)));
    const shown = new Set(showsAll ? matches : matches.slice(0, FIRST_ROWS));
    for (const row of rows) row.hidden = !shown.has(row);
    const kind = matches.length < rows.length ? "matching rows" : "rows";
    section.querySelector("output").value = `${shown.size} of ${matches.length} ${kind}.`;
    more.hidden = matches.length <= FIRST_ROWS;
    more.textContent = showsAll ? "Show fewer" : "Show all";
  }

  function sortBy(heading, column) {
    const isNumeric = heading.className === "figures";
    const isDescending = heading.ariaSort ? heading.ariaSort === "ascending" : isNumeric;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = isDescending ? "descending" : "ascending";
    const order = new Intl.Collator("en", { numeric: true });
    const compare = isNumeric
      ? (left, right) => left.dataset.number - right.dataset.number
      : (left, right) => order.compare(left.textContent, right.textContent);
    rows.sort((a, b) => compare(a.cells[column], b.cells[column]) * (isDescending ? -1 : 1));
    for (const row of rows) body.append(row);
    show();
  }

  headings.forEach((heading, column) => {
    heading.addEventListener("click", () => sortBy(heading, column));
  });
  more.addEventListener("click", () => {
    showsAll = !showsAll;
    show();
  });
  search.addEventListener("input", show);
  show();
}

function reveal(fragment) {
  const launch = document.getElementById(fragment.slice(1));
  const row = launch?.closest("tr");
  if (!row) return;
  row.hidden = false;
  launch.closest("details").open = true;
  launch.scrollIntoView({ block: "center" });
}

for (const table of document.querySelectorAll("table")) enliven(table.closest("section"));
for (const bar of document.querySelectorAll("svg a")) {
  bar.addEventListener("click", () => reveal(bar.getAttribute("href")));
}
reveal(location.hash);
