// Called once for each panel. Anything with `data-action` sends that action, and its `data-value`, to the server.
window.weightInspector.panel = (element) => {
  const send = (action, value) => window.weightInspector.send(action, value);

  element.addEventListener("click", (event) => {
    const control = event.target.closest("[data-action]");
    if (!control) return;
    event.preventDefault();
    if (control.matches(".wi-row")) {
      element.querySelectorAll("[aria-current]").forEach((row) => row.removeAttribute("aria-current"));
      control.setAttribute("aria-current", "true");
    }
    send(control.dataset.action, control.dataset.value ?? "null");
  });

  // A form with `data-submit` sends that action, and the text of its box.
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    send(event.target.dataset.submit, JSON.stringify(event.target.querySelector("input").value));
  });

  const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  const clamped = (at, count) => Math.min(Math.max(at, 0), count - 1);

  // Where an arrow key leads from the cell that `box` last showed, in a grid of `counts`. Shift takes long steps.
  function stepped(event, box, counts) {
    event.preventDefault();
    const from = JSON.parse(box.dataset.cursor ?? "null");
    const cell = counts.map((count, axis) => (from ? clamped(from[axis] + ARROWS[event.key][axis] * (event.shiftKey ? 10 : 1), count) : 0));
    box.dataset.cursor = JSON.stringify(cell);
    return cell;
  }

  // Layer maps are one stop for Tab, however many cells they have.
  element.addEventListener("keydown", (event) => {
    const box = event.target.closest(".wi-map-box");
    if (!box) return;
    if (event.key === "Enter") box.querySelector("td.cursor")?.click();
    if (!(event.key in ARROWS)) return;
    const rows = [...box.querySelectorAll("tr")].slice(1).map((row) => row.querySelectorAll("td"));
    const [row, column] = stepped(event, box, [rows.length, rows[0].length]);
    box.querySelector("td.cursor")?.classList.remove("cursor");
    rows[row][column].classList.add("cursor");
    rows[row][column].scrollIntoView({ block: "nearest", inline: "nearest" });
    box.parentElement.querySelector("output").textContent = rows[row][column].title || "No tensor here";
  });

  // Heatmaps: a readout under the pointer or the cursor, and zoom by click, drag or Enter.
  const parsed = new Map();
  let dragStart = null;

  function mapOf(box) {
    if (!parsed.has(box.dataset.cells)) {
      const map = JSON.parse(box.dataset.cells);
      parsed.clear();
      parsed.set(box.dataset.cells, { ...map, values: map.values.split(" ") });
    }
    return parsed.get(box.dataset.cells);
  }

  function cellAt(event, box) {
    const frame = box.getBoundingClientRect();
    const shares = [(event.clientY - frame.top) / frame.height, (event.clientX - frame.left) / frame.width];
    return mapOf(box).cells.map((count, axis) => clamped(Math.floor(shares[axis] * count), count));
  }

  function readOut(box, cell) {
    element.querySelectorAll(".wi-cells output").forEach((readout) => (readout.hidden = !box?.contains(readout)));
    if (!box) return;
    const map = mapOf(box);
    const first = cell.map((at, axis) => at * map.pool[axis]);
    const last = first.map((start, axis) => Math.min(start + map.pool[axis], map.extent[axis]) - 1);
    const [from, to] = [indexOf(map, first), indexOf(map, last)];
    box.querySelector("output").textContent = `${placeText(from, to)}: ${map.values[cell[0] * map.cells[1] + cell[1]]}${tokenText(box, from[0], to[0])}`;
  }

  // The rows of an embedding or a head are tokens. Their labels arrive after the picture, with the box that finds them.
  function tokenText(box, first, last) {
    const labels = JSON.parse((box.closest("#stats") && document.querySelector("[data-row-labels]")?.dataset.rowLabels) ?? "{}");
    if (!(first in labels && last in labels)) return "";
    return first === last ? `\n${labels[first]}` : `\n${labels[first]} to ${labels[last]}`;
  }

  // The index in the whole tensor of a row and column of the picture. An axis is a fixed index, or [start, step, length, side].
  function indexOf(map, position) {
    const left = [...position];
    return map.axes.toReversed().map((axis) => {
      if (typeof axis === "number") return axis;
      const [start, step, length, side] = axis;
      const at = left[side] % length;
      left[side] = Math.floor(left[side] / length);
      return start + step * at;
    }).reverse();
  }

  function placeText(first, last) {
    const differing = first.filter((at, axis) => at !== last[axis]).length;
    const spans = first.map((at, axis) => (at === last[axis] ? at : `${Math.min(at, last[axis])}:${Math.max(at, last[axis]) + 1}`));
    if (first.length === 2) return `row ${spans[0]}, column ${spans[1]} of the tensor`;
    // Where a cell runs from the end of one leading index into the next, it is no slice.
    return differing > 1 && first.some((at, axis) => at > last[axis]) ? `[${first.join(", ")}] to [${last.join(", ")}]` : `[${spans.join(", ")}]`;
  }

  function outline(box, spans) {
    const frame = box.querySelector(".wi-drag");
    frame.hidden = !spans;
    if (!spans) return;
    const [rows, columns] = spans.map((span, axis) => span.map((at) => Math.min((100 * at) / mapOf(box).cells[axis], 100)));
    frame.style.inset = `${rows[0]}% ${100 - columns[1]}% ${100 - rows[1]}% ${columns[0]}%`;
  }

  const spanned = (cell) => cell.map((at, axis) => [Math.min(at, dragStart[axis]), Math.max(at, dragStart[axis]) + 1]);
  const around = (cell) => cell.map((at) => [Math.max(at - 3, 0), at + 4]);
  const zoom = (cell, spans) => send("zoom", JSON.stringify({ cell, spans }));

  element.addEventListener("pointerdown", (event) => {
    const box = event.target.closest(".wi-cells.zoomable");
    if (!box || event.button) return;
    dragStart = cellAt(event, box);
    box.setPointerCapture(event.pointerId);
  });

  element.addEventListener("pointermove", (event) => {
    const box = event.target.closest(".wi-cells");
    const cell = box && cellAt(event, box);
    readOut(box, cell);
    if (box && dragStart) outline(box, spanned(cell));
  });

  element.addEventListener("pointerleave", () => readOut(null));
  element.addEventListener("pointercancel", () => (dragStart = null));

  element.addEventListener("pointerup", (event) => {
    const box = event.target.closest(".wi-cells.zoomable");
    if (box && dragStart) {
      const spans = spanned(cellAt(event, box));
      outline(box, null);
      zoom(dragStart, spans.every(([start, stop]) => stop - start === 1) ? around(dragStart) : spans);
    }
    dragStart = null;
  });

  element.addEventListener("keydown", (event) => {
    const box = event.target.closest(".wi-cells");
    if (!box) return;
    if (event.key in ARROWS) {
      const cell = stepped(event, box, mapOf(box).cells);
      readOut(box, cell);
      outline(box, around(cell));
    } else if (event.key === "Enter" && box.matches(".zoomable[data-cursor]")) {
      const cell = JSON.parse(box.dataset.cursor);
      zoom(cell, around(cell));
    }
  });

  element.addEventListener("focusout", (event) => {
    if (!event.target.matches(".wi-cells")) return;
    readOut(null);
    outline(event.target, null);
  });
};
