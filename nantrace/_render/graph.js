// The model's graph. The browser places the boxes, row by row; only the edges are worked out here.

class Graph {
  constructor(root, onPick) {
    Object.assign(this, { root, onPick, viewport: root.parentElement, zoom: 1, nodes: [], allNodes: [], sheets: [], byRow: new Map() });
    const top = JSON.parse(root.dataset.sheet);
    this.index(top, null);
    root.append(this.build(top));
    this.drawEdges();
    this.setZoom(Math.max(Math.min((this.viewport.clientWidth - 2) / root.offsetWidth, 1), 0.8));
    this.listen();
  }

  // Gives each node its parent and `rows`: those of the table that it stands for.
  index(sheet, parent) {
    return sheet.boxes.flatMap((node) => {
      node.parent = parent;
      this.allNodes.push(node);
      node.rows = [...("own" in node ? [node.own] : []), ...(node.sheet ? this.index(node.sheet, node) : [])];
      if ("own" in node) this.byRow.set(node.own, node);
      return node.rows;
    });
  }

  build(sheet) {
    const rowOf = (box) => sheet.rows.findIndex((row) => row.includes(box));
    sheet.detours = sheet.edges.filter(([tail, head]) => rowOf(head) - rowOf(tail) !== 1);
    sheet.wires = shape("svg", { "aria-hidden": true });
    const rows = sheet.rows.map((row) => make("div", "row", ...row.map((at) => this.box(sheet.boxes[at]))));
    sheet.element = make("div", "sheet", sheet.wires, ...rows);
    sheet.element.style.paddingRight = `${sheet.detours.length ? 10 + 6 * sheet.detours.length : 0}px`;
    this.sheets.push(sheet);
    return sheet.element;
  }

  box(node) {
    node.button = make("button");
    node.element = make("div", "node", node.button);
    this.paint(node);
    node.button.addEventListener("click", () => {
      const before = node.button.getBoundingClientRect().top;
      this.setOpen(node, !node.open);
      this.drawEdges();
      this.viewport.scrollTop += node.button.getBoundingClientRect().top - before;
      this.onPick(node);
    });
    this.nodes.push(node);
    this.setOpen(node, Boolean(node.open));
    return node.element;
  }

  paint(node) {
    const [title, ...rest] = node.text;
    const heading = make("b", "", make("i", "", node.mark && `${node.mark} `), title);
    node.button.replaceChildren(heading, ...rest.map((text) => make("span", "", text)));
    node.element.classList.remove(node.riskClass);
    node.riskClass = /^\w+$/.test(node.risk) ? node.risk : "ok";
    node.element.classList.add(node.riskClass);
  }

  // Gives each box the risk, the mark and the figures that `describe` returns for its rows.
  repaint(describe) {
    for (const node of this.allNodes) {
      const { risk, mark, figures } = describe(node.rows);
      Object.assign(node, { risk, mark, text: [...node.text.slice(0, 2), figures] });
      if (node.element) this.paint(node);
    }
    this.drawEdges();
  }

  setOpen(node, open) {
    if (!node.sheet) return;
    if (open && !node.sheet.element) node.element.append(this.build(node.sheet));
    if (node.sheet.element) node.sheet.element.style.display = open ? "" : "none";
    node.open = open;
    node.element.classList.toggle("open", open);
    node.button.setAttribute("aria-expanded", open);
  }

  // Opens the way to a layer's box, and brings that into the middle of the viewport.
  reveal(row) {
    const node = this.byRow.get(row);
    const way = [];
    for (let above = node?.parent; above; above = above.parent) way.unshift(above);
    for (const above of way) this.setOpen(above, true);
    this.drawEdges();
    if (node) this.centre(node.button);
    return node;
  }

  centre(element) {
    const [box, view] = [element, this.viewport].map((each) => each.getBoundingClientRect());
    this.viewport.scrollBy((box.left + box.right - view.left - view.right) / 2, (box.top + box.bottom - view.top - view.bottom) / 2);
  }

  // The origin may be a box of code, with no row of its own.
  centreOnRiskiest() {
    const { focus } = this.root.dataset;
    const box = this.root.querySelector(".node.origin:not(.open)") ?? (focus && this.byRow.get(Number(focus))?.button);
    if (box) this.centre(box);
  }

  show(shown, picked) {
    for (const node of this.nodes) {
      node.element.classList.toggle("dim", node.rows.length > 0 && !node.rows.some((row) => shown.has(row)));
      node.element.classList.toggle("picked", node === picked);
    }
  }

  drawEdges() {
    for (const sheet of this.sheets.filter((each) => each.element.offsetParent)) {
      const paths = sheet.edges.flatMap((edge) => {
        const [points, kind] = [this.route(sheet, edge), edge[2]];
        if (kind === "backward") points.reverse();
        const [x, y] = points.at(-1);
        const wing = kind === "backward" ? 6 : -6;
        return [
          shape("path", { class: `edge ${kind}`, d: `M${points.join("L")}` }),
          shape("path", { class: `edge ${kind === "loop" ? "" : kind}`, d: `M${x - 4},${y + wing}L${x},${y}L${x + 4},${y + wing}` }),
        ];
      });
      sheet.wires.replaceChildren(...paths);
    }
  }

  // Returns the corners of an edge. It goes sideways only in the gaps between the rows, so it never passes behind a box.
  route(sheet, edge) {
    const sides = ({ offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height }) => (
      { left, top, width, right: left + width, bottom: top + height, x: left + width / 2 });
    const [tail, head] = [sheet.boxes[edge[0]].element, sheet.boxes[edge[1]].element];
    const [from, to, fromRow, toRow] = [tail, head, tail.parentElement, head.parentElement].map(sides);
    const detour = sheet.detours.indexOf(edge);
    if (detour >= 0) { // it goes round the rows between, on the right
      const x = sheet.element.offsetWidth - 6 * (sheet.detours.length - detour);
      const [out, back] = [fromRow.bottom + 4, toRow.top - 8];
      return [[from.right - 16, from.bottom], [from.right - 16, out], [x, out], [x, back], [to.right - 16, back], [to.right - 16, to.top]];
    }
    // Neighbouring boxes turn at different heights, so that their edges do not merge.
    const turn = toRow.top - 12 - 4 * ([...tail.parentElement.children].indexOf(tail) % 2);
    const middle = from.width < to.width ? from.x : to.x;
    const [start, end] = [from, to].map((box) => Math.min(Math.max(middle, box.left + 12), box.right - 12));
    return [[start, from.bottom], [start, turn], [end, turn], [end, to.top]];
  }

  setZoom(zoom) {
    const { viewport } = this;
    const factor = Math.min(Math.max(zoom, 0.1), 3) / this.zoom;
    const [x, y] = [viewport.scrollLeft + viewport.clientWidth / 2, viewport.scrollTop + viewport.clientHeight / 2];
    this.root.style.zoom = this.zoom *= factor;
    viewport.scrollTo(x * factor - viewport.clientWidth / 2, y * factor - viewport.clientHeight / 2);
    this.drawEdges();
  }

  listen() {
    const { viewport, root } = this;
    const fit = () => Math.min((viewport.clientWidth - 4) / root.offsetWidth, (parseFloat(getComputedStyle(viewport).maxHeight) - 4) / root.offsetHeight, 1);
    const zooms = { in: () => this.zoom * 1.25, out: () => this.zoom / 1.25, fit };
    for (const [name, zoom] of Object.entries(zooms)) {
      document.getElementById(`zoom-${name}`).addEventListener("click", () => this.setZoom(zoom()));
    }
    viewport.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.setZoom(this.zoom * (event.deltaY < 0 ? 1.1 : 1 / 1.1));
    });
    let dragged = 0; // pixels, since the button went down
    viewport.addEventListener("pointerdown", () => (dragged = 0));
    viewport.addEventListener("pointermove", (event) => {
      if (event.buttons !== 1 || event.pointerType !== "mouse") return;
      dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      viewport.scrollBy(-event.movementX, -event.movementY);
    });
    // The box moves with the pointer, so a drag ends in a click on it. A click by the keyboard has no `detail`.
    viewport.addEventListener("click", (event) => {
      if (event.detail && dragged > 5) event.stopPropagation();
    }, { capture: true });
  }
}
