// The blocks, their nodes and the search. Only what the user has opened exists as elements.

const FEW_ROWS = 6; // At first, the largest blocks are opened while the rows are fewer.
const MAX_NAMED_PORTS = 3;
const MAX_UNBROKEN = 26; // A shape wraps between its dims, and only within one that is longer.

class Flow {
  constructor(article, view) {
    this.article = article;
    this.view = view;
    this.evaluation = null;
    this.failing = new Set(); // It holds the failing node and the blocks around it.
    this.sides = view.after ? ["before", "after"] : ["before"];
    this.link(view.root, null);

    this.flow = article.querySelector(".flow");
    this.matches = article.querySelector(".matches");
    this.search = article.querySelector("input[type=search]");
    this.search.addEventListener("input", () => this.showMatches());
    this.flow.append(this.ports("Inputs", view.inputs), this.content(view.root), this.ports("Outputs", view.outputs));
    this.openLargest();
    for (const cell of article.querySelectorAll("[data-cost]")) this.cost(cell);
  }

  /** Lets each block and node know the block around it, and counts the nodes. */
  link(block, parent) {
    block.parent = parent;
    block.children.forEach((child) => this.link(child, block));
    block.counts = {};
    for (const side of this.sides) {
      block[side] = block[side].map((index) => Object.assign(this.view[side].nodes[index], { parent: block, side }));
      block.counts[side] = block.children.reduce((sum, child) => sum + child.counts[side], block[side].length);
    }
  }

  openLargest() {
    const closed = [...this.view.root.children];
    let rows = closed.length;
    while (closed.length) {
      closed.sort((a, b) => a.counts.before - b.counts.before);
      const block = closed.pop();
      const share = block.counts.before / this.view.root.counts.before;
      // A long list of nodes would push the other blocks out of sight.
      const isLarge = share > 2 / 3 || (share > 1 / 5 && rows < FEW_ROWS && block.children.length > 0);
      if (!isLarge || block.kind === "repeat") continue;
      this.rowOf(block).expand();
      rows += block.children.length - 1;
      closed.push(...block.children);
    }
  }

  /** Makes `refresh` keep an element up to date with the sizes. */
  live(target, refresh) {
    target.classList.add("live");
    target.refresh = refresh;
    refresh();
    return target;
  }

  update(evaluation, failingIndex) {
    this.evaluation = evaluation;
    this.failing.clear();
    for (let item = this.view.before.nodes[failingIndex]; item; item = item.parent) this.failing.add(item);
    for (const target of this.article.querySelectorAll(".live")) target.refresh();
  }

  value(formula) {
    return this.evaluation?.value(formula) ?? null;
  }

  cost(cell) {
    const { formula, isBound } = this.view[cell.dataset.side][cell.dataset.cost];
    const unit = cell.dataset.cost === "macs" ? "" : "B";
    this.live(cell, () => {
      const amount = (this.evaluation ?? new Evaluation(this.view.formulas, new Map())).value(formula);
      cell.textContent = amount === null ? "–" : `${isBound ? "≤ " : ""}${inUnits(amount, unit)}`;
      cell.title = amount?.toLocaleString("en") ?? "";
    });
  }

  /** Shows a value's formulas, and after them its sizes where those say more. */
  shape(side, index) {
    const { name, shape } = this.view[side].values[index];
    const { dtype, dims } = this.view[side].shapes[shape];
    const shown = element("code", "shape", element("span", "muted", dtype));
    shown.dataset.value = name;
    if (!dims) {
      shown.append(" of unknown shape");
      return shown;
    }
    const dim = (text) => element("span", text.length > MAX_UNBROKEN ? "" : "dim", text);
    const parts = dims.flatMap(([text], axis) => [axis ? ", " : "", dim(text)]);
    const formulas = element("span", "", "[", ...parts, "]");
    const sizes = element("span", "sizes");
    shown.append(formulas, " ", sizes);
    return this.live(shown, () => {
      const text = `[${dims.map(([text, formula]) => this.value(formula) ?? text).join(", ")}]`;
      sizes.textContent = text === formulas.textContent ? "" : text;
    });
  }

  namedShape(side, index, label = this.view[side].values[index].name) {
    return element("div", "port", element("span", "name", label), this.shape(side, index));
  }

  /** Ports of one shape share a row once there are many, as a KV cache has. */
  ports(title, indices) {
    const { values } = this.view.before;
    const groups = new Map();
    for (const index of indices) {
      const { shape } = values[index];
      if (!groups.has(shape)) groups.set(shape, []);
      groups.get(shape).push(index);
    }
    const rows = [...groups.values()].flatMap((group) => {
      if (group.length <= MAX_NAMED_PORTS) return group.map((index) => [index]);
      return [[group[0], `${values[group[0]].name} and ${group.length - 1} more`]];
    });
    const list = pagedList("", rows, (row) => this.namedShape("before", ...row));
    return element("div", "ports", element("h3", "", title), list);
  }

  content(block) {
    const content = element("div", "inside");
    block.lists = {};
    if (this.sides.some((side) => block[side].length)) {
      content.append(element("div", "sides", ...this.sides.map((side) => this.side(block, side))));
    }
    block.lists.blocks = pagedList("blocks", block.children, (child) => this.block(child));
    content.append(block.lists.blocks);
    return content;
  }

  side(block, side) {
    block.lists[side] = pagedList("nodes", block[side], (node) => this.node(node));
    const heading = this.view.after ? element("h3", "", side) : null;
    const empty = block[side].length ? null : element("p", "muted", "No node is left in this block.");
    return element("div", "", heading, block.lists[side], empty);
  }

  block(block) {
    const times = block.kind === "repeat" ? element("b", "times", `×${block.children.length}`) : null;
    const { before, after = before } = block.counts;
    const count = after === before ? counted(before, "node") : `${before} → ${counted(after, "node")}`;
    const label = element("span", "label", block.label, times);
    const summary = element("summary", "", label, element("span", "count", count), this.share(block));
    this.live(summary, () => summary.classList.toggle("failing", this.failing.has(block)));
    const details = disclosure(`block ${block.kind}`, summary, () => this.content(block));
    // The last block's result is shown once, after the block around it.
    const { parent } = block;
    const isShownOutside = parent.parent && block === parent.children.at(-1) && block.result === parent.result;
    const hasEdge = block.result !== null && !isShownOutside;
    const edge = hasEdge ? element("div", "edge", this.shape("before", block.result)) : null;
    return element("div", "step", details, edge);
  }

  share(block) {
    const fill = element("span");
    const text = element("span", "percent");
    const share = element("span", "share", element("span", "bar", fill), text);
    return this.live(share, () => {
      const part = this.value(block.macs);
      const whole = this.value(this.view.root.macs);
      const percent = part && whole ? Number((part * 100000n) / whole) / 1000 : 0;
      share.classList.toggle("idle", !part || !whole);
      share.title = part ? `${inUnits(part)} multiply-adds` : "";
      fill.style.width = `${Math.min(percent, 100)}%`;
      text.textContent = percent < 1 ? "<1%" : `${Math.round(percent)}%`;
    });
  }

  node(node, withLink = false) {
    const { side } = node;
    const shape = node.outputs.length ? this.shape(side, node.outputs[0]) : null;
    const summary = element("summary", "", element("b", "", node.op), element("span", "name", node.name), shape);
    this.live(summary, () => summary.classList.toggle("failing", this.failing.has(node)));
    return disclosure("node", summary, () => {
      const rows = (indices) => pagedList("", indices, (index) => this.namedShape(side, index));
      const link = withLink ? button("Show in its block", () => this.reveal(node)) : null;
      const takes = [element("h3", "", "Takes"), rows(node.inputs)];
      return element("div", "operands", ...takes, element("h3", "", "Gives"), rows(node.outputs), link);
    });
  }

  /** Returns the disclosure of a block or a node, and opens those around it. */
  rowOf(item) {
    const { parent, side } = item;
    if (parent.parent) this.rowOf(parent).expand();
    if (side) return parent.lists[side].rowAt(parent[side].indexOf(item));
    return parent.lists.blocks.rowAt(parent.children.indexOf(item)).firstChild;
  }

  reveal(node) {
    this.search.value = "";
    this.showMatches();
    const row = this.rowOf(node);
    row.expand();
    row.scrollIntoView({ block: "center" });
    row.firstChild.focus();
  }

  /** Lists the nodes that have each word of the search in their operator, their block or a name. */
  showMatches() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    this.flow.hidden = words.length > 0;
    this.matches.hidden = !words.length;
    this.matches.replaceChildren();
    if (!words.length) return;
    for (const side of this.sides) {
      const found = this.view[side].nodes.filter((node) => words.every((word) => this.textOf(node).includes(word)));
      const title = `${counted(found.length, "node")} ${this.view.after ? side : "found"}`;
      const list = pagedList("nodes", found, (node) => this.node(node, true));
      this.matches.append(element("div", "", element("h3", "", title), list));
    }
  }

  textOf(node) {
    if (node.text === undefined) {
      const { values } = this.view[node.side];
      const valueNames = [...node.inputs, ...node.outputs].map((index) => values[index].name);
      const parts = [node.op, node.name, node.runtimeName, ...valueNames];
      for (let block = node.parent; block; block = block.parent) {
        if (block.kind === "scope") parts.push(block.label);
      }
      node.text = parts.join(" ").toLowerCase();
    }
    return node.text;
  }
}
