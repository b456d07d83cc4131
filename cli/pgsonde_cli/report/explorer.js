// Keeps the range and the filters, and fills the chart of active sessions and the tables from them.
// Users' text reaches the page only through textContent.
(() => {
  const source = document.querySelector("#sessions");
  if (!source) return;
  const { names, special, keys, steps, cores, zone, offset, episodes } = JSON.parse(source.textContent);
  const [chart, status, chips] = ["#chart", "#showing", "#filters"].map((s) => document.querySelector(s));
  const dimensions = Object.keys(names);
  const whole = [steps[0].start, steps.at(-1).end];
  const colours = {
    [special.cpu]: "#2f9e57", [special.queued]: "#a9dcb8", Lock: "#d92d20", LWLock: "#ef8a17", IO: "#2563c9",
    IPC: "#9333ea", Client: "#a16207", BufferPin: "#db2777", Buffer: "#db2777", Timeout: "#0e9aa7",
  };
  const classOf = names.state.map((state) => state.split(":")[0]);
  const classes = [...new Set([...Object.keys(colours), ...classOf])].filter(
    (name) => classOf.includes(name) && name !== special.reads,
  );
  const columnOf = names.state.map((state) => Object.keys(special).find((k) => special[k] === state) ?? "waiting");
  const rowsAtFirst = 8;

  let range = whole;
  const filters = new Map(); // a dimension's position, and that of the name which it must have
  const rowLimits = dimensions.map(() => rowsAtFirst);

  const wall = (time) => new Date((time + offset) * 1000).toISOString().slice(0, 23).replace("T", " ");
  const duration = (seconds) => {
    for (const [unit, size] of [["days", 86400], ["h", 3600], ["min", 60]])
      if (seconds >= 2 * size) return `${(seconds / size).toFixed(1)} ${unit}`;
    if (seconds < 0.00005) return "<0.1 ms";
    return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(seconds * 1000).toFixed(1)} ms`;
  };
  const add = (parent, tag, text = "", className = "") =>
    parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
  const label = (at, number) => [names[dimensions[at]][number]].flat();
  const passing = () => keys.map((key) => [...filters].every(([at, number]) => key[at] === number));
  const eachAmount = (step, use) => {
    for (let at = 0, key = 0; at < step.strides.length; at++) use((key += step.strides[at]), step.amounts[at] * step.unit);
  };
  const chosenSteps = () => {
    const inside = steps.filter((s) => range[0] <= (s.start + s.end) / 2 && (s.start + s.end) / 2 <= range[1]);
    return inside.length ? inside : steps.filter((s) => s.start < range[1] && range[0] < s.end);
  };

  function drawChart() {
    const passes = passing();
    const layer = keys.map((key) => classes.indexOf(classOf[key[0]]));
    const visible = steps.filter((step) => step.start < range[1] && range[0] < step.end);
    const layers = classes.map((name) => ({ name, values: visible.map((step) => ({ step, y: 0, y0: 0 })) }));
    visible.forEach((step, at) =>
      eachAmount(step, (key, seconds) => {
        if (passes[key] && layer[key] >= 0) layers[layer[key]].values[at].y += seconds / step.seconds;
      }),
    );
    d3.layout.stack().values((each) => each.values)(layers);
    drawSessions(chart, {
      layers: layers.map((each) => ({ ...each, colour: colours[each.name] ?? "#6b7280" })),
      gaps: visible.filter((step) => !step.seconds),
      episodes: episodes.filter(([, start, end]) => start < range[1] && range[0] < end),
      range, cores, offset, onDrag: narrow,
    });
  }

  function drawTable(at, sums, total) {
    const table = document.querySelector(`table[data-by="${dimensions[at]}"]`);
    const columns = [...table.tHead.rows[0].cells].map((cell) => cell.dataset.figure).filter(Boolean);
    const rows = [...sums].filter(([, sum]) => sum.time || (at && sum.reads)).sort((a, b) => b[1].time - a[1].time);
    const body = table.tBodies[0];
    body.replaceChildren();
    for (const [number, sum] of rows.slice(0, rowLimits[at])) {
      const row = body.insertRow();
      const [text, detail] = label(at, number);
      const button = add(add(row, "td"), "button", "", "name");
      add(button, detail === undefined ? "span" : "code", text);
      if (detail) add(button, "span", detail, "quiet");
      button.dataset.name = `${at} ${number}`;
      button.setAttribute("aria-pressed", filters.get(at) === number);
      row.addEventListener("click", () => toggle(at, number));
      const time = (figure) => (sum[figure] ? (sum.sampled.has(figure) ? "~" : "") + duration(sum[figure]) : "");
      const texts = {
        share: total ? `${((100 * sum.time) / total).toFixed(1)}%` : "",
        error: sum.variance ? `±${Math.min(100, (200 * Math.sqrt(sum.variance)) / sum.time).toFixed(0)}%` : "",
        reads: sum.reads ? Math.round(sum.reads * 1000).toLocaleString("en") : "",
      };
      for (const figure of columns) add(row, "td", texts[figure] ?? time(figure), `n ${figure}`);
    }
    if (!rows.length) add(body.insertRow(), "td", "Nothing was seen.", "quiet");
    if (rows.length > rowLimits[at]) {
      const more = add(add(body.insertRow(), "td"), "button", `${rows.length - rowLimits[at]} more`);
      more.addEventListener("click", () => {
        const next = rowLimits[at];
        rowLimits[at] *= 4;
        drawTables();
        body.rows[next].querySelector("button").focus();
      });
    }
  }

  function drawTables() {
    const passes = passing();
    const chosen = chosenSteps();
    const [seconds, variances] = [keys.map(() => 0), keys.map(() => 0)];
    for (const step of chosen)
      eachAmount(step, (key, amount) => {
        seconds[key] += amount;
        variances[key] += keys[key][4] * amount * step.sample;
      });
    const sums = dimensions.map(() => new Map());
    let total = 0;
    keys.forEach((key, number) => {
      if (!passes[number] || !seconds[number]) return;
      const column = columnOf[key[0]];
      if (column !== "reads") total += seconds[number];
      sums.forEach((byName, at) => {
        if (!byName.has(key[at])) byName.set(key[at], { time: 0, variance: 0, sampled: new Set() });
        const sum = byName.get(key[at]);
        sum[column] = (sum[column] ?? 0) + seconds[number];
        if (column !== "reads") sum.time += seconds[number];
        sum.variance += variances[number];
        if (key[4]) sum.sampled.add(column).add("time");
      });
    });
    sums.forEach((byName, at) => drawTable(at, byName, total));

    const [start, end] = [chosen[0].start, chosen.at(-1).end];
    const watched = chosen.reduce((sum, step) => sum + step.seconds, 0);
    const [first, last] = [start, end].map((time) => wall(Math.round(time)).slice(0, 19));
    const until = last.slice(first.slice(0, 10) === last.slice(0, 10) ? 11 : 0);
    const load = watched ? `${(total / watched).toFixed(2)} active sessions on average` : "nothing was recorded";
    status.textContent = `${first} to ${until} ${zone}: ${load}.`;
    chips.replaceChildren();
    for (const [at, number] of filters) {
      const chip = add(chips, "button", `${dimensions[at]}: ${label(at, number)[0]}`, "chip");
      chip.title = "Remove this filter";
      chip.addEventListener("click", () => toggle(at, number));
    }
    for (const article of document.querySelectorAll("article[data-start]"))
      article.hidden = range !== whole && !(article.dataset.start < end && start < article.dataset.end);
  }

  function redraw() {
    drawTables();
    drawChart();
  }

  function toggle(at, number) {
    if (filters.get(at) === number) filters.delete(at);
    else filters.set(at, number);
    redraw();
    document.querySelector(`[data-name="${at} ${number}"]`)?.focus({ preventScroll: true });
  }

  function narrow(start, end) {
    const length = Math.min(Math.max(end - start, 1), whole[1] - whole[0]);
    const first = Math.min(Math.max(start, whole[0]), whole[1] - length);
    range = length < whole[1] - whole[0] ? [first, first + length] : whole;
    redraw();
  }

  function reset() {
    filters.clear();
    narrow(...whole);
  }

  document.querySelector("#reset").addEventListener("click", reset);
  document.addEventListener("keydown", (event) => event.key === "Escape" && !event.target.matches("input") && reset());
  chart.addEventListener("keydown", (event) => {
    const moves = { ArrowLeft: [-1, -1], ArrowRight: [1, 1], "+": [1, -1], "=": [1, -1], "-": [-2, 2] };
    if (!moves[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    narrow(...range.map((edge, at) => edge + (moves[event.key][at] * (range[1] - range[0])) / 4));
  });
  for (const button of document.querySelectorAll("article[data-start] button"))
    button.addEventListener("click", () => {
      const { start, end } = button.closest("article").dataset;
      narrow(Math.max(start, whole[0]), Math.min(end, whole[1]));
      chart.focus();
    });

  window.addEventListener("resize", drawChart);
  redraw();
  chart.dataset.ready = "true";
})();
