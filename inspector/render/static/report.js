document.getElementById("search").addEventListener("input", ({ target }) => {
  const needle = target.value.trim().toLowerCase();
  const matches = (node) => node.textContent.toLowerCase().includes(needle);
  for (const section of document.querySelectorAll(".wi-section")) {
    const titled = matches(section.querySelector("summary"));
    for (const row of section.querySelectorAll("tbody tr")) row.hidden = !titled && !matches(row);
    section.hidden = !matches(section);
    if (needle) section.open = true;
  }
});

const UNITS = { B: 1, KB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };

function amount(text) {
  const [number, unit] = text.replaceAll(",", "").split(" ");
  return Math.abs(parseFloat(number.replace("Inf", "Infinity"))) * (UNITS[unit] ?? 1) || 0;
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest(".wi-table thead th");
  if (!heading) return;
  const body = heading.closest("table").tBodies[0];
  const text = (row) => row.cells[heading.cellIndex].textContent;
  const compare = heading.matches(".number")
    ? (a, b) => amount(text(b)) - amount(text(a))
    : (a, b) => text(a).localeCompare(text(b), "en", { numeric: true });
  const direction = heading.toggleAttribute("data-sorted") ? 1 : -1;
  for (const row of [...body.rows].sort((a, b) => direction * compare(a, b))) body.append(row);
});
