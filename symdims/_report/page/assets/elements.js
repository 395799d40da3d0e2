// Helpers that build elements. A string always becomes a text node, so a name cannot become markup.

const PAGE_LENGTH = 100;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

function button(label, onClick) {
  const made = element("button", "", label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

/** Makes a disclosure whose content is built when it is first opened, by the user or by `expand()`. */
function disclosure(className, summary, build) {
  const details = element("details", className, summary);
  details.expand = () => {
    if (details.childElementCount === 1) details.append(build());
    details.open = true;
  };
  summary.addEventListener("click", (event) => {
    event.preventDefault();
    if (details.open) details.open = false;
    else details.expand();
  });
  return details;
}

/** Makes a list that builds its rows a page at a time. `rowAt(index)` builds as far as that row. */
function pagedList(className, items, build) {
  const rows = [];
  const more = button("", () => list.rowAt(rows.length).querySelector("summary")?.focus());
  const list = element("div", className, more);
  list.rowAt = (index) => {
    const end = Math.min(items.length, index < rows.length ? 0 : index + PAGE_LENGTH);
    while (rows.length < end) {
      rows.push(build(items[rows.length]));
      more.before(rows.at(-1));
    }
    more.textContent = `Show more of the other ${items.length - rows.length}`;
    more.hidden = rows.length === items.length;
    return rows[index];
  };
  list.rowAt(0);
  return list;
}

function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Rounds to three digits, as in "10.6M", or with a unit "46.1 kB". */
function inUnits(amount, unit = "") {
  let number = Number(Number(amount).toPrecision(3));
  let power = 0;
  while (number >= 1000 && power < 6) {
    number /= 1000;
    power += 1;
  }
  const prefix = ["", "k", "M", "G", "T", "P", "E"][power];
  return `${Number(number.toPrecision(3))}${unit ? " " : ""}${prefix}${unit}`;
}
