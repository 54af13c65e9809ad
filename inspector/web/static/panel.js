// Runs once for each panel. Anything with `data-action` sends that action, and its `data-value`, to the server.
const send = (action, value) => trigger("click", { action, value });

element.addEventListener("click", (event) => {
  const control = event.target.closest("[data-action]");
  if (!control) return;
  if (control.matches(".wi-row")) {
    element.querySelectorAll("[aria-current]").forEach((row) => row.removeAttribute("aria-current"));
    control.setAttribute("aria-current", "true");
  }
  send(control.dataset.action, control.dataset.value ?? "null");
});

// Heatmaps: a readout under the pointer, and zoom by click or drag.
const parsed = new Map();
let dragStart = null;

function pointAt(event, box) {
  if (!parsed.has(box.dataset.cells)) {
    const map = JSON.parse(box.dataset.cells);
    parsed.clear();
    parsed.set(box.dataset.cells, { ...map, values: map.values.split(" ") });
  }
  const map = parsed.get(box.dataset.cells);
  const frame = box.getBoundingClientRect();
  const shares = [(event.clientY - frame.top) / frame.height, (event.clientX - frame.left) / frame.width];
  const cell = shares.map((share, axis) => Math.min(Math.max(Math.floor(share * map.cells[axis]), 0), map.cells[axis] - 1));
  return { map, cell };
}

const spanned = (cell) => cell.map((at, axis) => [Math.min(at, dragStart[axis]), Math.max(at, dragStart[axis]) + 1]);

element.addEventListener("pointerdown", (event) => {
  const box = event.target.closest(".wi-cells.zoomable");
  if (!box || event.button) return;
  dragStart = pointAt(event, box).cell;
  box.setPointerCapture(event.pointerId);
});

element.addEventListener("pointermove", (event) => {
  const box = event.target.closest(".wi-cells");
  element.querySelectorAll(".wi-cells output").forEach((readout) => (readout.hidden = !box?.contains(readout)));
  if (!box) return;
  const { map, cell } = pointAt(event, box);
  const place = cell.map((at, axis) => {
    const start = at * map.pool[axis];
    return map.pool[axis] > 1 ? `${start}:${Math.min(start + map.pool[axis], map.extent[axis])}` : start;
  });
  box.querySelector("output").textContent = `row ${place[0]}, column ${place[1]} of this view: ${map.values[cell[0] * map.cells[1] + cell[1]]}`;
  if (!dragStart) return;
  const [rows, columns] = spanned(cell).map((span, axis) => span.map((at) => (100 * at) / map.cells[axis]));
  const outline = box.querySelector(".wi-drag");
  outline.hidden = false;
  outline.style.inset = `${rows[0]}% ${100 - columns[1]}% ${100 - rows[1]}% ${columns[0]}%`;
});

element.addEventListener("pointerleave", () => element.querySelectorAll(".wi-cells output").forEach((readout) => (readout.hidden = true)));
element.addEventListener("pointercancel", () => (dragStart = null));

element.addEventListener("pointerup", (event) => {
  const box = event.target.closest(".wi-cells.zoomable");
  if (box && dragStart) {
    const spans = spanned(pointAt(event, box).cell);
    const clicked = spans.every(([start, stop]) => stop - start === 1);
    box.querySelector(".wi-drag").hidden = true;
    send("zoom", JSON.stringify(clicked ? spans.map(([start, stop]) => [Math.max(start - 3, 0), stop + 3]) : spans));
  }
  dragStart = null;
});
