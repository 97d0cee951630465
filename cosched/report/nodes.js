"use strict";
// The chart of nodes by time. It draws single jobs while few are in view, and shades otherwise.

const MOST_BARS = 4000;
const MOST_ROWS_OF_BARS = 64;
const [CPU, GPU, FILLER, FROZEN] = [0, 1, 2, 3];
// Okabe and Ito's colours, which colour-blind readers tell apart.
const COLOURS = {
  cpu: "#56b4e9", gpu: "#009e73", filler: "#cc79a7", frozen: "#1c2430",
  idle: "#f0e442", stranded: "#d55e00", absent: "#d5d9df", line: "#1c2430",
};

// So that jobs side by side are told apart.
const TINTS = [
  [COLOURS.cpu, "#8fcdf1", "#3a9bd4", "#b5def6", "#6fa9dd"],
  [COLOURS.gpu, "#007a59", "#2fb58f"],
];

// Plotly reads a subset of HTML in any text.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([s]) => seconds >= s) ?? [1, "s"];
  return `${+(seconds / size).toFixed(1)}${unit}`;
}

// Takes `amount` from sorted free intervals: in one piece if it can, and past the end if it must.
function take(free, amount) {
  const whole = free.findIndex(([from, to]) => to - from >= amount && to < Infinity);
  const pieces = [];
  for (let at = Math.max(0, whole); amount > 1e-9; ) {
    const [from, to] = free[at];
    const size = Math.min(amount, to - from);
    pieces.push([from, from + size]);
    amount -= size;
    if (from + size < to) free[at][0] += size;
    else free.splice(at, 1);
  }
  return pieces;
}

// Gives each of one node's bars, in order of start, a place among its cores or its GPUs.
function* stack(bars, capacity, amountOf) {
  let held = [];
  for (const bar of bars) {
    held = held.filter((other) => other.end > bar.start);
    const free = [];
    let at = 0;
    for (const { from, to } of held.sort((a, b) => a.from - b.from)) {
      if (from > at) free.push([at, from]);
      at = to;
    }
    if (at < capacity) free.push([at, capacity]);
    free.push([Math.max(at, capacity), Infinity]);
    for (const [from, to] of take(free, amountOf(bar))) {
      held.push({ from, to, end: bar.end });
      if (from < capacity) yield [bar, from / capacity, Math.min(1, to / capacity)];
    }
  }
}

class NodeChart {
  constructor(data, clock) {
    this.data = data;
    this.clock = clock;
    this.element = document.getElementById("nodes");
    this.times = [data.since, data.until];
    this.rows = [0, data.nodes.length];
    this.shade = "cores";
    const { gap, length, node, job, kind, cores, gpu_milli } = data.bars;
    let ticks = 0;
    this.bars = gap.map((more, i) => {
      const start = data.since + (ticks += more) * data.tick_s;
      const end = data.since + (ticks + length[i]) * data.tick_s;
      return { start, end, node: node[i], job: job[i], kind: kind[i], cores: cores[i], gpus: gpu_milli[i] / 1000 };
    });
  }

  draw(layout, config) {
    const { nodes, jobs, absent } = this.data;
    const [since, until] = this.times;
    const first = Math.max(0, Math.min(nodes.length - 1, Math.floor(this.rows[0])));
    const last = Math.min(nodes.length, Math.max(first + 1, Math.ceil(this.rows[1])));
    const seen = this.bars.filter((b) => b.end > since && b.start < until && b.node >= first && b.node < last);
    const single = jobs && seen.length <= MOST_BARS && last - first <= MOST_ROWS_OF_BARS;
    const away = absent.filter(([row, start, end]) => row >= first && row < last && end > since && start < until);
    const traces = single ? this.singleJobs(seen) : [this.shades(seen, first, last)];
    if (away.length) {
      const longest = away.sort((a, b) => b[2] - b[1] - (a[2] - a[1])).slice(0, MOST_BARS);
      const boxes = longest.map(([row, start, end]) => [start, end, row, row + 1, plain(nodes[row][0])]);
      traces.unshift(this.boxes("Down or absent", COLOURS.absent, boxes, 0));
    }
    const hasGpus = nodes.some(([, , gpus]) => gpus);
    document.getElementById("nodes-choice").hidden = single || !hasGpus;
    document.getElementById("nodes-hint").textContent = single
      ? `A box is a job, as tall as its share of the node${hasGpus ? ": cores above, GPUs below" : ""}. Point at one to name it.`
      : `The share of each node that is allocated. ${jobs ? "Drag a box to zoom in to single jobs." : "Report a shorter period to see single jobs."}`;
    const every = Math.ceil((last - first) / 32);
    const labelled = Array.from({ length: Math.ceil((last - first) / every) }, (_, n) => first + n * every);
    const short = (name) => plain(name.length > 11 ? `…${name.slice(-10)}` : name);
    const height = Math.min(760, 110 + 56 * nodes.length);
    this.element.style.height = `${height}px`;
    return Plotly.react(this.element, traces, {
      ...layout, margin: { ...layout.margin, t: 48 }, height, barmode: "overlay", hovermode: "closest", showlegend: true,
      xaxis: { ...layout.xaxis, range: this.times.map(this.clock.toAxis) },
      yaxis: {
        range: [last, first], ticks: "outside", tickcolor: "#fff", showgrid: false, zeroline: false,
        tickvals: labelled.map((row) => row + 0.5), ticktext: labelled.map((row) => short(nodes[row][0])),
      },
      shapes: single ? Array.from({ length: last - first + 1 }, (_, n) => ({
        type: "line", xref: "paper", x0: 0, x1: 1, y0: first + n, y1: first + n, line: { width: 1, color: "#aab3bf" },
      })) : [],
    }, config);
  }

  boxes(name, colour, boxes, edge = 0.5, more = {}) {
    return {
      type: "bar", orientation: "h", name, hoverinfo: "text",
      base: boxes.map(([start]) => this.clock.toAxis(start)),
      x: boxes.map(([start, end]) => this.clock.toLength(end - start)),
      y: boxes.map(([, , top, bottom]) => (top + bottom) / 2),
      width: boxes.map(([, , top, bottom]) => bottom - top),
      hovertext: boxes.map((box) => box[4]),
      marker: { color: colour, line: { width: edge, color: "#fff" }, ...more },
    };
  }

  singleJobs(seen) {
    const { nodes, jobs } = this.data;
    const boxes = [[], [], [], []];
    const add = (bar, top, bottom) => {
      const { job, kind, cores, gpus, start, end, node } = bar;
      const what = ["", "", ", as a filler", ", frozen"][kind];
      const held = `${cores} core${cores === 1 ? "" : "s"}${gpus ? `, ${gpus} GPU${gpus > 1 ? "s" : ""}` : ""}`;
      const text = `<b>${plain(jobs.id[job])}</b> ${plain(jobs.name[job])}<br>${plain(jobs.user[job])}, ${jobs.state[job]}`
        + `<br>${held} on ${plain(nodes[node][0])} for ${duration(end - start)}${what}`;
      boxes[kind].push([start, end, node + top, node + bottom, text, job]);
    };
    const byNode = new Map();
    for (const bar of seen) (byNode.get(bar.node) ?? byNode.set(bar.node, []).get(bar.node)).push(bar);
    for (const [node, bars] of byNode) {
      const [, cores, gpus] = nodes[node];
      const bottom = gpus ? 0.66 : 0.96;
      const band = (kinds, capacity, amountOf, from, to) => {
        for (const [bar, a, b] of stack(bars.filter((b) => kinds.includes(b.kind)), capacity, amountOf)) {
          add(bar, from + a * (to - from), from + b * (to - from));
        }
      };
      band([CPU, GPU], cores, (bar) => bar.cores, 0.04, bottom);
      band([GPU], gpus, (bar) => bar.gpus, 0.72, 0.96);
      band([FILLER], cores, (bar) => bar.cores, 0.04, bottom);
      band([FROZEN], 4, () => 1, 0.04, 0.3);
    }
    const tinted = (kind) => boxes[kind].map((box) => TINTS[kind][box[5] % TINTS[kind].length]);
    const edge = this.rows[1] - this.rows[0] <= 16 && seen.length < 1500 ? 0.5 : 0;
    return [
      this.boxes("CPU job", tinted(CPU), boxes[CPU], edge),
      this.boxes("GPU job", tinted(GPU), boxes[GPU], edge),
      this.boxes("Filler", COLOURS.filler, boxes[FILLER], edge, { pattern: { shape: "/", fillmode: "overlay" } }),
      this.boxes("Frozen", COLOURS.frozen, boxes[FROZEN], 0),
    ].filter((trace) => trace.x.length);
  }

  shades(seen, first, last) {
    const { nodes } = this.data;
    const [since, until] = this.times;
    const columns = 400;
    const step = (until - since) / columns;
    const group = Math.ceil((last - first) / 200);
    const rows = Math.ceil((last - first) / group);
    const held = Array.from({ length: rows }, () => new Float64Array(columns));
    for (const bar of seen) {
      if (bar.kind > GPU) continue;
      const row = held[Math.floor((bar.node - first) / group)];
      const from = Math.max(0, (bar.start - since) / step);
      const to = Math.min(columns, (bar.end - since) / step);
      for (let n = Math.floor(from); n < to; n++) row[n] += bar[this.shade] * (Math.min(to, n + 1) - Math.max(from, n));
    }
    const names = [];
    const z = held.map((row, n) => {
      const some = nodes.slice(first + n * group, Math.min(last, first + (n + 1) * group));
      const capacity = some.reduce((sum, node) => sum + node[this.shade === "cores" ? 1 : 2], 0);
      names.push(plain(some.length > 1 ? `${some[0][0]} to ${some.at(-1)[0]}` : some[0][0]));
      return Array.from(row, (amount) => (capacity ? Math.round((100 * amount) / capacity) : null));
    });
    return {
      type: "heatmap", z, zmin: 0, zmax: 100, hoverongaps: false,
      x: Array.from({ length: columns + 1 }, (_, n) => this.clock.toAxis(since + n * step)),
      y: Array.from({ length: rows + 1 }, (_, n) => Math.min(last, first + n * group)),
      text: names.map((name) => Array(columns).fill(name)),
      hovertemplate: `%{text}<br>%{z}% of the ${this.shade === "cores" ? "cores" : "GPUs"}<extra></extra>`,
      colorscale: [[0, "#ffffff"], [1, this.shade === "cores" ? "#0a5c94" : "#00694c"]],
      colorbar: {
        orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", ypad: 6,
        len: 0.25, thickness: 8, ticksuffix: "%", tickvals: [0, 50, 100], outlinewidth: 0.5,
      },
    };
  }
}
