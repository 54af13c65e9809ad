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
  const place = cell.map((at, axis) => {
    const start = at * map.pool[axis];
    return map.pool[axis] > 1 ? `${start}:${Math.min(start + map.pool[axis], map.extent[axis])}` : start;
  });
  box.querySelector("output").textContent = `row ${place[0]}, column ${place[1]} of this view: ${map.values[cell[0] * map.cells[1] + cell[1]]}`;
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
    send("zoom", JSON.stringify(spans.every(([start, stop]) => stop - start === 1) ? around(dragStart) : spans));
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
    send("zoom", JSON.stringify(around(JSON.parse(box.dataset.cursor))));
  }
});

element.addEventListener("focusout", (event) => {
  if (!event.target.matches(".wi-cells")) return;
  readOut(null);
  outline(event.target, null);
});
