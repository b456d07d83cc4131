// Draws each flame graph from its boxes, which come callers first: [depth, left, weight, name].
for (const graph of document.querySelectorAll(".flame")) {
  const { unit, names, boxes } = JSON.parse(graph.querySelector("script").textContent);
  const [area, search, status] = [".boxes", "input", "output"].map((s) => graph.querySelector(s));
  const rowPixels = 17;
  const total = boxes[0][2];

  const cost = (weight) => {
    const amount = unit === "µs" ? `${(weight / 1000).toLocaleString("en")} ms` : `${weight.toLocaleString("en")} ${unit}`;
    return `${amount}, ${((100 * weight) / total).toFixed(2)}%`;
  };

  const elements = boxes.map((box) => {
    const [name, colour] = names[box[3]];
    const element = area.appendChild(document.createElement("div"));
    element.textContent = name;
    element.title = `${name} (${cost(box[2])})`;
    element.style.background = colour;
    element.style.top = `${box[0] * rowPixels}px`;
    element.addEventListener("click", () => zoom(box));
    element.addEventListener("mouseenter", () => (status.value = element.title));
    return element;
  });

  const zoom = ([focusDepth, start, span]) => {
    let deepest = 0;
    boxes.forEach(([depth, left, weight], at) => {
      const element = elements[at];
      const from = Math.max(left, start);
      const width = Math.min(left + weight, start + span) - from;
      element.hidden = width <= 0;
      element.classList.toggle("caller", depth < focusDepth);
      element.style.left = `${(100 * (from - start)) / span}%`;
      element.style.width = `${(100 * width) / span}%`;
      if (width > 0) deepest = Math.max(deepest, depth);
    });
    area.style.height = `${(deepest + 1) * rowPixels}px`;
  };

  search.addEventListener("input", () => {
    const term = search.value.trim().toLowerCase();
    let matched = 0;
    let countedTo = 0; // a match under another match is counted once
    boxes.forEach(([, left, weight, name], at) => {
      const found = term !== "" && names[name][0].toLowerCase().includes(term);
      elements[at].classList.toggle("match", found);
      if (found && left >= countedTo) [matched, countedTo] = [matched + weight, left + weight];
    });
    status.value = term ? `Matched: ${cost(matched)}` : "";
  });

  zoom(boxes[0]);
}
