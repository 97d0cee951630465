// Unpacks the data and plotly.js, and draws the charts.

const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// Dates are in the time zone where the report was made, whoever reads it.
function clockOf({ calendar, since, until, utc_offset_s: offset }) {
  if (calendar) {
    return {
      axis: { type: "date" },
      toAxis: (at) => new Date(1000 * (at + offset)).toISOString().slice(0, -1),
      toLength: (seconds) => 1000 * seconds,
      fromAxis: (text) => {
        const [year, month = 1, day = 1, hour = 0, minute = 0, second = 0] = text.split(/[-: T]/).map(Number);
        return Date.UTC(year, month - 1, day, hour, minute) / 1000 + second - offset;
      },
    };
  }
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([s]) => until - since >= 3 * s) ?? [1, "s"];
  const scaled = (seconds) => seconds / size;
  return {
    axis: { type: "linear", ticksuffix: unit, hoverformat: ".2f" },
    toAxis: scaled, toLength: scaled, fromAxis: (value) => value * size,
  };
}

function layoutOf(title, more = {}) {
  return {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
    margin: { l: 92, r: 16, t: 36, b: 46 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    showlegend: true, hovermode: "x unified", hoverlabel: { namelength: -1 },
    ...more,
    yaxis: {
      title: { text: title }, rangemode: "tozero", minallowed: 0, ticks: "outside", tickcolor: "#fff",
      fixedrange: true, gridcolor: "#e3e8ee", ...more.yaxis,
    },
  };
}

function overTime(data, clock) {
  const { steps } = data;
  const x = [...steps.since, data.until].map(clock.toAxis);
  const trace = (name, values, line, more) => ({
    type: "scatter", mode: "lines", name, x, y: [...values, values.at(-1)], line: { shape: "hv", ...line },
    hovertemplate: "%{y:,.1f}", ...more,
  });
  const any = (values) => values.some((value) => value);
  const area = (name, values, colour) =>
    any(values) && trace(name, values, { width: 0, color: colour }, { stackgroup: "all", fillcolor: colour });
  const line = (name, values, color, dash) => trace(name, values, { width: 1.5, color, dash });
  const measured = (shares, installed) => shares.some((share) => share !== null)
    && line("Measured busy", shares.map((share, n) => (share === null ? null : share * installed[n])), COLOURS.line);
  return {
    cores: ["Cores", [
      area("GPU jobs", steps.cores_of_gpu_jobs, COLOURS.gpu),
      area("CPU jobs", steps.cores_of_cpu_jobs, COLOURS.cpu),
      any(steps.cores_filled) && line("Fillers", steps.cores_filled, COLOURS.filler),
      measured(steps.measured_core_use, steps.cores),
      line("Installed", steps.cores, "#6b7686", "dot"),
    ]],
    gpus: ["GPUs", [
      area("Allocated", steps.gpus_allocated.map((all, n) => Math.max(0, all - steps.gpus_idle[n])), COLOURS.gpu),
      area("Allocated and idle", steps.gpus_idle, COLOURS.idle),
      area("Stranded", steps.gpus_stranded, COLOURS.stranded),
      measured(steps.measured_gpu_use, steps.gpus),
      line("Installed", steps.gpus, "#6b7686", "dot"),
    ]],
    waiting: ["Jobs", [
      line("CPU jobs waiting", steps.cpu_jobs_waiting, COLOURS.cpu),
      any(steps.gpus) && line("GPU jobs waiting", steps.gpu_jobs_waiting, COLOURS.gpu),
      any(steps.jobs_frozen) && line("Frozen", steps.jobs_frozen, COLOURS.frozen, "dot"),
    ]],
  };
}

function columns(id, title, labels, series, show, yaxis = {}) {
  const colours = [COLOURS.cpu, COLOURS.gpu];
  const traces = series.map(([name, y], n) => y.some((value) => value !== null) && {
    type: "bar", name, x: labels, y, marker: { color: colours[n] }, hoverinfo: "skip",
    textfont: { size: 11 },
    text: y.map((value) => (value === null ? "" : show(value))), textposition: "outside", cliponaxis: false, constraintext: "none",
  }).filter(Boolean);
  const top = 1.15 * Math.max(1e-3, ...series.flatMap(([, y]) => y));
  const layout = layoutOf(title, { xaxis: { type: "category", fixedrange: true, automargin: true }, yaxis: { range: [0, top], ...yaxis } });
  return document.getElementById(id) && Plotly.newPlot(id, traces, layout, CONFIG);
}

function comparisons({ waits, policies }) {
  const counts = (values) => values.map((count) => count || null);
  const labels = policies.map(([name]) => (name ? `${name}<br>(simulated)` : "recorded"));
  const figure = (n, scale = 1) => policies.map((row) => (row[n] === null ? null : row[n] * scale));
  return [
    columns("waits", "Jobs, by their wait", waits.labels.map(plain),
      [["CPU jobs", counts(waits.cpu)], ["GPU jobs", counts(waits.gpu)]], (count) => count.toLocaleString("en", { notation: "compact" })),
    columns("policy-use", "Allocated", labels, [["Cores", figure(1, 100)], ["GPUs", figure(2, 100)]],
      (percent) => `${Math.round(percent)}%`, { ticksuffix: "%" }),
    columns("policy-waits", "Mean wait", labels, [["CPU jobs", figure(4)], ["GPU jobs", figure(3)]],
      duration, { showticklabels: false, showgrid: false }),
  ];
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const words = header.classList.contains("words");
  const rising = header.ariaSort ? header.ariaSort === "descending" : words;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = rising ? "ascending" : "descending";
  const order = (a, b) => (words ? a.textContent.localeCompare(b.textContent, "en", { numeric: true }) : a.dataset.n - b.dataset.n);
  const cell = (row) => row.cells[header.cellIndex];
  body.append(...[...body.rows].sort((a, b) => (rising ? 1 : -1) * order(cell(a), cell(b))));
}

async function main() {
  for (const button of document.querySelectorAll("th button")) button.onclick = () => sortBy(button.parentNode);
  const [json, library] = await Promise.all([unpack("data"), unpack("library")]);
  document.head.append(Object.assign(document.createElement("script"), { textContent: library }));
  const data = JSON.parse(json);
  const clock = clockOf(data);
  const nodes = new NodeChart(data, clock);
  const charts = Object.entries(overTime(data, clock)).filter(([id]) => document.getElementById(id));
  const xaxis = () => ({ ...clock.axis, range: nodes.times.map(clock.toAxis), ticks: "outside", showgrid: false, zeroline: false });
  const draw = () => Promise.all([
    ...charts.map(([id, [title, traces]]) => Plotly.react(id, traces.filter(Boolean), layoutOf(title, { xaxis: xaxis() }), CONFIG)),
    nodes.draw(layoutOf("", { xaxis: xaxis() }), CONFIG),
  ]);
  await Promise.all([draw(), ...comparisons(data)]);

  // Every chart of time follows a zoom in any of them.
  for (const element of [...charts.map(([id]) => document.getElementById(id)), nodes.element]) {
    element.on("plotly_relayout", (change) => {
      const range = (axis) => `${axis}.range[0]` in change && [0, 1].map((n) => change[`${axis}.range[${n}]`]);
      const [times, rows] = [range("xaxis"), range("yaxis")];
      if (times) nodes.times = times.map((value) => clock.fromAxis(value));
      if (rows) nodes.rows = rows.sort((a, b) => a - b);
      if (times || rows) draw();
    });
    element.on("plotly_doubleclick", () => {
      [nodes.times, nodes.rows] = [[data.since, data.until], [0, data.nodes.length]];
      draw();
    });
  }
  document.getElementById("nodes-choice").onchange = (event) => {
    nodes.shade = event.target.value;
    draw();
  };
  document.body.dataset.drawn = "yes";
}

main();
