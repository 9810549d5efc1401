// Lets the reader point at a step of a timeline, with the mouse or the keyboard, and shows its values.
// A position is a `step` and a `row`. The row counts through both heat maps, and is -1 outside them.

// Returns the index of the span that is nearest to a step. A span is a first and a last step.
function nearestSpan(spans, step) {
  const distance = ([first, last]) => Math.max(first - step, step - last, 0);
  return spans.reduce((best, span, at) => (distance(span) < distance(spans[best]) ? at : best), 0);
}

function spanText([first, last]) {
  const [from, to] = [first, last].map((step) => step.toLocaleString("en"));
  return first === last ? `step ${from}` : `steps ${from} to ${to}`;
}

class Timeline {
  constructor(svg, onPick = () => {}) {
    Object.assign(this, JSON.parse(svg.dataset.chart), { svg, onPick });
    for (const curve of this.curves) curve.values = curve.values.split("|");
    for (const module of this.heat?.modules ?? []) {
      for (const kind of ["activation", "gradient"]) module[kind] = module[kind].split(" ");
    }
    this.rows = Object.entries(this.heat?.tops ?? {}).flatMap(([kind, top]) => (
      this.heat.rows.map((row, at) => ({ ...row, kind, y: top + at * this.heat.rowHeight }))));
    this.stops = this.findStops();
    this.picked = { step: this.axis.last, row: -1 };
    this.cursor = shape("path", { class: "cursor", d: this.plots.map(([top, bottom]) => `M0,${top}V${bottom}`).join("") });
    this.outline = shape("rect", { class: "cursor", x: 1, width: svg.viewBox.baseVal.width - 8, height: this.heat?.rowHeight ?? 0 });
    svg.append(this.cursor, this.outline);
    this.moveCursor(null);
    this.listen();
  }

  // The cursor stops at each span that has values, and at each sample or event outside those spans.
  findStops() {
    const isInASpan = (step) => this.spans.some(([first, last]) => first <= step && step <= last);
    const others = [...new Set(this.landmarks())].filter((step) => !isInASpan(step)).map((step) => [step, step, -1]);
    return [...this.spans.map((span, at) => [...span, at]), ...others].sort((a, b) => a[0] - b[0]);
  }

  landmarks() {
    return [...(this.heat?.samples ?? []), ...this.events].map(([step]) => step).sort((a, b) => a - b);
  }

  x(step) {
    return this.axis.x + (step - this.axis.first) * this.axis.perStep;
  }

  snap(step) {
    const [first, last] = this.stops[nearestSpan(this.stops, step)];
    return Math.min(Math.max(Math.round(step), first), last);
  }

  // Returns the index of the latest sample of the layers at a step, which is the one that the heat maps show there.
  sampleAt(step) {
    return Math.max(this.heat.samples.findLastIndex(([first]) => first <= step), 0);
  }

  // Of these modules, returns the one with the largest activation or gradient in a sample.
  largest(modules, kind, sample) {
    const size = (at) => {
      const text = this.heat.modules[at][kind][sample];
      return text === "–" ? -1 : text === "inf/NaN" ? Infinity : Number(text.replaceAll(",", ""));
    };
    return modules.reduce((best, at) => (size(at) > size(best) ? at : best));
  }

  describe({ step, row }) {
    const [first, last, at] = this.stops[nearestSpan(this.stops, step)];
    const isHere = (each) => first <= each && each <= last;
    const values = this.curves.map((curve) => [curve.name, this.valueOf(curve, at, step)]);
    const flags = Object.keys(this.flags).filter((name) => this.flags[name].some(isHere));
    const notes = [...flags.map((name) => (first === last ? name : `${name}, at least once`)),
      ...this.events.filter(([each]) => isHere(each)).slice(0, 4).map(([, text]) => text)];
    const list = (pairs) => make("dl", "", ...pairs.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));
    const parts = [make("b", "", spanText([first, last])), ...notes.map((note) => make("p", "", note)), list(values)];
    if (!this.heat) return parts;
    const sample = this.sampleAt(step);
    const modules = this.rows[row]?.modules ?? [...this.heat.modules.keys()];
    const peaks = Object.keys(this.heat.tops).map((kind) => {
      const module = this.heat.modules[this.largest(modules, kind, sample)];
      const isAlone = modules.length === 1 || module[kind][sample] === "–";
      return [`largest ${kind}`, `${module[kind][sample]} (${module.dtype})${isAlone ? "" : ` in ${module.name}`}`];
    });
    const { rank } = this.heat.modules[this.largest(modules, this.rows[row]?.kind ?? "activation", sample)];
    if (row >= 0 && rank !== null) peaks.push(["highest in this run", `on rank ${rank}`]);
    return [...parts, make("b", "", `${this.rows[row]?.title ?? "all layers"}, at ${spanText(this.heat.samples[sample])}`), list(peaks)];
  }

  // A curve that is measured only at some steps gives its nearest sample.
  valueOf(curve, at, step) {
    if (curve.values[at]) return curve.values[at];
    if (!curve.isSampled) return at < 0 ? "not recorded" : curve.missing;
    const sampled = [...this.spans.keys()].filter((each) => curve.values[each]);
    const nearest = sampled[nearestSpan(sampled.map((each) => this.spans[each]), step)];
    return `${curve.values[nearest]} at ${spanText(this.spans[nearest])}`;
  }

  moveCursor(position) {
    this.cursor.style.display = position ? "" : "none";
    this.outline.style.display = this.rows[position?.row] ? "" : "none";
    if (position) this.cursor.setAttribute("transform", `translate(${this.x(position.step)})`);
    if (this.rows[position?.row]) this.outline.setAttribute("y", this.rows[position.row].y);
  }

  pick(step, row = this.picked.row) {
    this.picked = { step: this.snap(step), row };
    this.hasPick = true;
    this.moveCursor(this.picked);
    this.onPick(this.picked);
  }

  positionOf({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    const step = this.axis.first + (x - this.axis.x) / this.axis.perStep;
    // Where a pixel holds several steps, an event under the pointer is what the reader means.
    const event = this.axis.perStep < 2 && this.events.find(([each]) => Math.abs(this.x(each) - x) < 2);
    const row = this.rows.findIndex((each) => each.y <= y && y < each.y + this.heat.rowHeight);
    return { step: this.snap(event ? event[0] : step), row };
  }

  afterKey(key) {
    const { step, row } = this.picked;
    const at = nearestSpan(this.stops, step);
    return {
      ArrowLeft: [this.stops[at - 1]?.[0] ?? step],
      ArrowRight: [this.stops[at + 1]?.[0] ?? step],
      PageUp: [this.landmarks().findLast((each) => each < step) ?? this.axis.first],
      PageDown: [this.landmarks().find((each) => each > step) ?? this.axis.last],
      Home: [this.axis.first],
      End: [this.axis.last],
      ArrowUp: this.heat && [step, Math.max(row - 1, -1)],
      ArrowDown: this.heat && [step, Math.min(row + 1, this.rows.length - 1)],
    }[key];
  }

  showPicked() {
    const y = this.rows[this.picked.row]?.y ?? this.plots[0][0];
    const { x: left, y: top } = new DOMPoint(this.x(this.picked.step), y).matrixTransform(this.svg.getScreenCTM());
    this.moveCursor(this.picked);
    showTip(left, top, this.describe(this.picked));
  }

  listen() {
    const { svg } = this;
    const leave = () => {
      hideTip();
      this.moveCursor(this.hasPick ? this.picked : null);
    };
    svg.tabIndex = 0;
    svg.setAttribute("aria-description", "The left and right arrows go from step to step.");
    svg.addEventListener("pointermove", (event) => {
      const position = this.positionOf(event);
      this.moveCursor(position);
      showTip(event.clientX, event.clientY, this.describe(position));
    });
    svg.addEventListener("click", (event) => {
      const { step, row } = this.positionOf(event);
      this.pick(step, row);
    });
    svg.addEventListener("pointerleave", leave);
    svg.addEventListener("blur", leave);
    addEventListener("wheel", hideTip, { passive: true });
    svg.addEventListener("focus", () => svg.matches(":focus-visible") && this.showPicked());
    svg.addEventListener("keydown", (event) => {
      if (event.key === "Escape") hideTip();
      const next = !event.altKey && this.afterKey(event.key);
      if (!next) return;
      event.preventDefault();
      this.pick(...next);
      if (this.picked.row >= 0) this.outline.scrollIntoView({ block: "nearest" });
      this.showPicked();
    });
  }
}

