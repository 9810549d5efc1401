// The run's page. The step that is picked in the timeline is also shown in the panel and in the graph.

if (byId("history")) followRun();

function followRun() {
  const graph = byId("graph") && new Graph(byId("graph"), () => {});
  const timeline = new Timeline(byId("history"), showStep);
  const input = Object.assign(byId("step"), { min: timeline.axis.first, max: timeline.axis.last });

  function showStep(position) {
    if (document.activeElement !== input) input.value = position.step;
    byId("current").replaceChildren(...timeline.describe(position));
    if (!graph) return;
    const sample = timeline.sampleAt(position.step);
    byId("sample").textContent = spanText(timeline.heat.samples[sample]);
    colourGraph(sample);
    const row = timeline.rows[position.row];
    graph.show(new Set(timeline.heat.modules.keys()), row && graph.reveal(timeline.largest(row.modules, row.kind, sample)));
  }

  // A box shows the worst risk and the largest values of the modules inside it.
  function colourGraph(sample) {
    const { modules } = timeline.heat;
    const risks = JSON.parse(byId("sample").dataset.risks);
    graph.repaint((rows) => {
      const [risk, mark] = risks[Math.max(...rows.map((at) => modules[at].risks[sample]))];
      const peak = (kind) => modules[timeline.largest(rows, kind, sample)][kind][sample];
      return { risk, mark, figures: `act ${peak("activation")} · grad ${peak("gradient")}` };
    });
  }

  input.addEventListener("input", () => input.value && timeline.pick(input.valueAsNumber));
  input.addEventListener("blur", () => (input.value = timeline.picked.step));
  for (const button of document.querySelectorAll("#events button")) {
    button.addEventListener("click", () => {
      timeline.pick(Number(button.value));
      byId("history").focus();
    });
  }
  timeline.pick(timeline.axis.last);
  graph?.centreOnRiskiest();
}
