const search = document.getElementById("search");
const buttons = [...document.querySelectorAll("button")];
const rows = [...document.querySelectorAll("#rewrites details")];
const texts = rows.map((row) => row.textContent.toLowerCase());
let rule = null;

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  rows.forEach((row, at) => {
    row.hidden = (rule && row.dataset.rule !== rule) || !words.every((word) => texts[at].includes(word));
  });
  buttons.forEach((button) => button.setAttribute("aria-pressed", button.value === rule));
  const counts = rows.filter((row) => !row.hidden).map((row) => Number(row.dataset.count));
  document.getElementById("shown").textContent = counts.reduce((sum, count) => sum + count, 0);
}

search.addEventListener("input", filter);
for (const button of buttons) {
  button.addEventListener("click", () => {
    rule = rule === button.value ? null : button.value;
    filter();
  });
}
