// The rows are data until they are shown, so that a run of 100,000 tensors opens at once.
const PAGE = 100;
const element = (id) => document.getElementById(id);
const rows = JSON.parse(element("rows").textContent);
let limit = PAGE;

function show() {
  const wanted = element("filter").value.toLowerCase();
  const onlyUnequal = element("unequal").checked;
  const found = rows.filter(([unequal, site]) => (unequal || !onlyUnequal) && site.toLowerCase().includes(wanted));
  element("sites").replaceChildren();
  for (const [unequal, ...cells] of found.slice(0, limit)) {
    const row = element("sites").insertRow();
    row.className = unequal ? "unequal" : "";
    for (const text of cells) row.insertCell().textContent = text;
  }
  element("shown").textContent = `${Math.min(limit, found.length)} of ${found.length} shown`;
  element("more").hidden = found.length <= limit;
}

for (const id of ["filter", "unequal"]) {
  element(id).addEventListener("input", () => {
    limit = PAGE;
    show();
  });
}
element("more").addEventListener("click", () => {
  limit += 5 * PAGE;
  show();
});
show();
