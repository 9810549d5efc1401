// The report's page. The graph, the chart and the table show the same selection.
// Either a search or a box narrows the list of layers, and one layer in that list may be the current one.

for (const block of document.querySelectorAll(".paste")) {
  const [code, button] = [block.querySelector("pre"), block.querySelector("button")];
  let reset;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    button.textContent = copied ? "Copied" : "Press Ctrl+C";
    clearTimeout(reset);
    reset = setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

const RISK_COLUMN = 2;

if (byId("history")) new Timeline(byId("history"));
if (byId("layers")) explore(byId("layers"), byId("search"), byId("chart"));

function explore(table, search, chart) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headers = [...table.tHead.rows[0].cells];
  const marks = [...(chart?.querySelectorAll(".mark") ?? [])];
  const risks = table.dataset.risks.split(" ");
  const places = JSON.parse(chart?.dataset.chart ?? "{}");
  const scroller = table.parentElement;
  const state = { order: null, box: null, current: null, mark: null };
  const graph = byId("graph") && new Graph(byId("graph"), pickBox);

  function pickBox(node) {
    search.value = "";
    Object.assign(state, { box: node.rows.length ? node : null, current: node.own ?? null, mark: null });
    update();
    scrollToCurrent();
  }

  function pickLayer(at, { fromTable = false, mark = null } = {}) {
    if (!fromTable && rows[at].hidden) [search.value, state.box] = ["", null];
    Object.assign(state, { current: at, mark });
    const before = scroller.getBoundingClientRect().top;
    graph?.reveal(at);
    update();
    // The graph and the panel above the table may have changed their height. The row stays under the pointer.
    if (fromTable) scrollBy(0, scroller.getBoundingClientRect().top - before);
    else scrollToCurrent();
  }

  function scrollToCurrent() {
    scroller.scrollTop = state.current === null ? 0 : rows[state.current].offsetTop - scroller.clientHeight / 2;
  }

  // A word that names a risk means that risk, so "near" does not find every Linear.
  function matches(row, word) {
    const { risk, holds } = row.dataset;
    if (risks.includes(word)) return risk === word || risk.split("_").includes(word);
    if (word === "nan" || word === "inf") return holds.split(" ").includes(word);
    if (word.length > 1 && risk.includes(word.replaceAll("-", "_"))) return true;
    const [name, type] = row.cells;
    return [name, type].some((cell) => cell.textContent.toLowerCase().includes(word));
  }

  // A risk's name is one word, however it is typed: "far off" is far_off.
  function wordsOf(query) {
    const spelt = (text, risk) => text.replace(new RegExp(`\\b${risk.replaceAll("_", "[\\s-]+")}\\b`, "g"), risk);
    return risks.reduce(spelt, query.toLowerCase()).split(/\s+/).filter(Boolean);
  }

  function update() {
    const words = wordsOf(search.value);
    const shown = new Set(state.box?.rows ?? [...rows.keys()].filter((at) => words.every((word) => matches(rows[at], word))));
    if (!shown.has(state.current)) state.current = null;
    rows.forEach((row, at) => {
      row.hidden = !shown.has(at);
      at === state.current ? row.setAttribute("aria-current", "true") : row.removeAttribute("aria-current");
    });
    const looksForDamage = words.includes("inf") || words.includes("nan");
    arrange(state.order ?? (looksForDamage ? sorted(RISK_COLUMN, -1) : rows));
    const stop = rows[state.current] ?? [...body.rows].find((row) => !row.hidden); // the table is one stop for Tab
    for (const row of rows) row.tabIndex = row === stop ? 0 : -1;
    const why = state.box ? `, in ${state.box.text[0]}` : words.length ? `, matching “${words.join(" ")}”` : "";
    byId("count").textContent = `${shown.size} of ${rows.length} layers${why}`;
    graph?.show(shown, graph.byRow.get(state.current) ?? state.box);
    for (const mark of marks) mark.classList.toggle("dim", !rowsOf(mark).some((at) => shown.has(at)));
    showCurrent();
  }

  function arrange(order) {
    if (order.every((row, at) => row === body.rows[at])) return; // moving a row would take its focus away
    for (const row of order) body.append(row);
  }

  function details(at) {
    const [name, ...cells] = rows[at].cells;
    const pairs = cells.flatMap((cell, column) => cell.textContent === "–" ? [] : [
      make("dt", "", headers[column + 1].textContent), make("dd", "", ...cell.cloneNode(true).childNodes)]);
    return [make("b", "", name.textContent), make("dl", "", ...pairs)];
  }

  function showCurrent() {
    const at = state.current;
    for (const id of ["ring", "ring-dot"]) byId(id)?.remove();
    if (at === null) return byId("current").replaceChildren();
    const goTo = (text, find) => Object.assign(make("button", "", text), { onclick: () => find()?.focus() });
    byId("current").replaceChildren(...details(at), goTo("Go to its row", () => rows[at]), goTo("Go to its box", () => graph?.reveal(at)?.button));
    drawRing(at);
  }

  // The ring goes round the mark that was clicked, or else round the layer's own value.
  // Layers that share a column also share a mark, so that value may need a dot of its own.
  function drawRing(at) {
    const mark = state.mark ?? (places[at] ? null : marks.find((each) => Number(each.dataset.row) === at));
    const box = mark?.getBBox();
    const [cx, cy] = box ? [box.x + box.width / 2, box.y + box.height / 2] : places[at] ?? [];
    if (cx === undefined) return;
    if (!marks.some((each) => Number(each.dataset.row) === at && (mark || each.querySelector("circle")))) {
      chart.append(shape("circle", { id: "ring-dot", cx, cy, r: 2 }));
    }
    chart.append(shape("circle", { id: "ring", cx, cy, r: 8 }));
  }

  function rowsOf(mark) {
    return mark.dataset.rows.split(" ").map(Number);
  }

  function followChart() {
    for (const title of chart.querySelectorAll("title")) title.remove(); // the tip says more
    function nearest({ clientX, clientY }) {
      const distances = marks.map((mark) => mark.getBoundingClientRect())
        .map((box) => Math.hypot(box.left + box.width / 2 - clientX, box.top + box.height / 2 - clientY));
      const least = Math.min(...distances);
      return least < 16 ? marks[distances.indexOf(least)] : null;
    }
    chart.addEventListener("pointermove", (event) => {
      const mark = nearest(event);
      if (mark) showTip(event.clientX, event.clientY, details(Number(mark.dataset.row)));
      else hideTip();
    });
    chart.addEventListener("pointerleave", hideTip);
    chart.addEventListener("click", (event) => {
      const mark = nearest(event);
      if (mark) pickLayer(Number(mark.dataset.row), { mark });
    });
    const order = [...new Set([...Object.keys(places), ...marks.map((mark) => mark.dataset.row)].map(Number))].sort((a, b) => a - b);
    chart.tabIndex = 0;
    chart.setAttribute("aria-description", "The left and right arrows go from layer to layer.");
    chart.addEventListener("keydown", (event) => {
      const now = state.current ?? -1;
      const next = { ArrowRight: order.find((at) => at > now), ArrowLeft: order.findLast((at) => at < now) }[event.key];
      if (next !== undefined) pickLayer(next);
    });
  }

  function isNumeric(column) {
    return "place" in rows[0].cells[column].dataset;
  }

  // Returns the rows in the order of a column, with the empty cells last. A `sign` of -1 puts the largest first.
  function sorted(column, sign) {
    const numeric = isNumeric(column);
    const byName = new Intl.Collator(undefined, { numeric: true }).compare;
    const keyed = rows.map((row) => [numeric ? row.cells[column].dataset.place : row.cells[column].textContent, row]);
    keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * (numeric ? a - b : byName(a, b)));
    return keyed.map(([, row]) => row);
  }

  function sortBy(header, column) {
    const before = header.getAttribute("aria-sort");
    const sign = (before ? before === "ascending" : isNumeric(column)) ? -1 : 1;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign < 0 ? "descending" : "ascending");
    state.order = sorted(column, sign);
    update();
    scroller.scrollTop = 0;
  }

  headers.forEach((header, column) => header.addEventListener("click", () => sortBy(header, column)));
  body.addEventListener("click", (event) => pickLayer(rows.indexOf(event.target.closest("tr")), { fromTable: true }));
  body.addEventListener("keydown", (event) => {
    const listed = [...body.rows].filter((row) => !row.hidden);
    const next = listed[listed.indexOf(event.target) + { ArrowDown: 1, ArrowUp: -1, Enter: 0, " ": 0 }[event.key]];
    if (!next) return;
    event.preventDefault();
    pickLayer(rows.indexOf(next), { fromTable: true });
    next.focus();
  });
  search.addEventListener("input", () => {
    state.box = null;
    update();
    scroller.scrollTop = 0;
  });
  byId("all").addEventListener("click", () => {
    [search.value, state.box] = ["", null];
    update();
    scrollToCurrent();
  });
  if (marks.length) followChart();
  scroller.style.minHeight = `min(${scroller.offsetHeight}px, 70vh)`; // so that the page does not jump during a search
  const origin = rows.findIndex((row) => row.dataset.risk === "origin");
  if (origin < 0) update();
  else pickLayer(origin);
  graph?.centreOnRiskiest();
}
