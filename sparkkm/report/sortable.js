// Sorts each table of the class "sortable" by the header that is clicked, and adds a search box to
// a long one. Rows are only moved and hidden: no text of the page is ever parsed as markup.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const MIN_SEARCHABLE_ROWS = 15;
  const collator = new Intl.Collator("en", { numeric: true });

  // Returns a number, a string, or null for a missing value. data-value overrides the cell's text.
  function getSortKey(cell) {
    const text = (cell.dataset.value ?? cell.textContent).trim();
    if (["", "\u2013", "nan"].includes(text)) return null;
    const number = Number(text.replace(/[,%<>]/g, ""));
    return Number.isNaN(number) ? text : number;
  }

  function compareKeys(first, second, sign) {
    if (first === null || second === null) return (first === null) - (second === null);
    if (typeof first !== typeof second) return typeof first === "number" ? -sign : sign;
    return sign * (typeof first === "number" ? first - second : collator.compare(first, second));
  }

  // The first click sorts a left-aligned column, such as a name, in ascending order, and others
  // in descending order. Ties keep the order of `rows`.
  function sortRows(table, rows, header) {
    const order = header.getAttribute("aria-sort");
    const isAscending = order ? order === "descending" : header.classList.contains("left");
    for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
    const entries = rows.map((row) => ({ row, key: getSortKey(row.cells[header.cellIndex]) }));
    entries.sort((first, second) => compareKeys(first.key, second.key, isAscending ? 1 : -1));
    for (const entry of entries) table.tBodies[0].append(entry.row);
  }

  function addSearchBox(table, rows) {
    const getText = (row) => Array.from(row.cells, (cell) => cell.textContent).join(" ");
    const rowTexts = rows.map((row) => getText(row).toLowerCase());
    const input = Object.assign(document.createElement("input"), { type: "search" });
    input.placeholder = input.ariaLabel = "Search";
    const status = document.createElement("output");
    const filterRows = () => {
      const words = input.value.toLowerCase().split(/\s+/);
      rows.forEach((row, index) => {
        row.hidden = !words.every((word) => rowTexts[index].includes(word));
      });
      const matchCount = rows.filter((row) => !row.hidden).length;
      status.textContent = `${matchCount} of ${rows.length} shown. Click a heading to sort.`;
    };
    input.addEventListener("input", filterRows);
    filterRows();
    const controls = Object.assign(document.createElement("p"), { className: "search note" });
    controls.append(input, status);
    (table.closest(".scroll") ?? table).before(controls);
  }

  for (const table of document.querySelectorAll("table.sortable")) {
    const rows = Array.from(table.tBodies[0].rows);
    for (const header of table.tHead.rows[0].cells) {
      const button = document.createElement("button");
      button.append(...header.childNodes);
      header.append(button);
      header.addEventListener("click", () => sortRows(table, rows, header));
    }
    if (rows.length >= MIN_SEARCHABLE_ROWS) addSearchBox(table, rows);
  }
});
