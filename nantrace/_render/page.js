"use strict";
const body = document.querySelector("#layers tbody");
const rows = [...body.rows];
const search = document.getElementById("search");
const branches = new Map([...document.querySelectorAll("#tree [data-name]")].map((b) => [b.dataset.name, b]));

function show(keep) {
  for (const row of rows) row.hidden = !keep(row);
  document.getElementById("count").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} layers`;
}

function showMatches() {
  const wanted = search.value.trim().toLowerCase();
  show((row) => [0, 1, 2].some((column) => row.cells[column].textContent.toLowerCase().includes(wanted)));
}

// A box stands for the modules from its first to its last, and all inside them.
function explore(box) {
  const last = branches.get(box.dataset.last);
  const names = new Set();
  for (let branch = branches.get(box.dataset.first); branch; branch = branch.nextElementSibling) {
    for (const inner of [branch, ...branch.querySelectorAll("[data-name]")]) names.add(inner.dataset.name);
    for (let open = branch.closest("details"); open; open = open.parentElement.closest("details")) open.open = true;
    if (branch === last) break;
  }
  search.value = "";
  show((row) => names.has(row.dataset.name));
  search.scrollIntoView({ block: "start" });
}

for (const box of document.querySelectorAll("#picture [data-first]")) {
  box.tabIndex = 0;
  box.addEventListener("click", () => explore(box));
  box.addEventListener("keydown", (event) => event.key === "Enter" && explore(box));
}

const headers = [...document.querySelectorAll("#layers th")];
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
headers.forEach((header, column) => {
  header.addEventListener("click", () => {
    const numeric = column >= 2;
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const keyed = rows.map((row) => [numeric ? Number(row.cells[column].dataset.key) : row.cells[column].textContent, row]);
    keyed.sort(([a], [b]) => (descending ? -1 : 1) * (numeric ? (a > b) - (a < b) : byName(a, b)));
    body.replaceChildren();
    for (const [, row] of keyed) body.append(row);
  });
});

search.addEventListener("input", showMatches);
document.getElementById("all").addEventListener("click", () => {
  search.value = "";
  showMatches();
});
showMatches();
