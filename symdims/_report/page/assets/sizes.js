// The fields for the sizes, and the answer whether the model takes them.

const MAX_STEPS = 2048n; // The search for a valid size goes this far in each direction.

const LEADS = {
  user: "These sizes break what you assumed:",
  export: "The fixed-size export shows nothing for these sizes. It needs",
};

/** Reads a size as people type it, such as " 1,024". Anything else gives null. */
function parseSize(text) {
  const trimmed = text.trim();
  if (!/^(\d{1,18}|\d{1,3}([, _]\d{3}){1,5})$/.test(trimmed)) return null;
  return BigInt(trimmed.replace(/\D/g, ""));
}

class SizePanel {
  /** `onChange` gets the evaluation, or null if the formulas do not hold, and the failing node, if any. */
  constructor(article, view, onChange, onReveal) {
    Object.assign(this, { view, onChange, onReveal });
    this.answer = article.querySelector(".answer");
    this.inputs = new Map();
    article.querySelector(".fields").append(...view.fields.map((field) => this.field(field)));
  }

  field(field) {
    const input = element("input");
    Object.assign(input, { name: field.name, value: field.size, inputMode: "numeric", autocomplete: "off" });
    input.readOnly = Boolean(field.isPinned);
    input.addEventListener("input", () => this.update());
    input.addEventListener("keydown", (event) => {
      const step = { ArrowUp: 1n, ArrowDown: -1n }[event.key];
      const size = parseSize(input.value || input.placeholder);
      if (!step || size === null || size + step < 0n || input.readOnly) return;
      event.preventDefault();
      this.set(field, size + step);
    });
    this.inputs.set(field, input);
    const note = field.note ? element("small", "", field.note) : null;
    return element("label", "", element("code", "", field.name), input, note);
  }

  set(field, size) {
    this.inputs.get(field).value = size;
    this.update();
  }

  update() {
    const given = new Map();
    let unreadable = null;
    for (const [field, input] of this.inputs) {
      const size = parseSize(input.value);
      const isValid = size !== null || ("follows" in field && !input.value.trim());
      input.setAttribute("aria-invalid", !isValid);
      if (size !== null) given.set(field.name, size);
      if (!isValid) unreadable ??= field;
    }
    if (unreadable) return this.refuse([`${unreadable.name} needs a whole number, such as 16.`]);

    const evaluation = this.evaluate(given);
    for (const [field, input] of this.inputs) {
      const size = evaluation.sizes.get(field.name);
      if (!given.has(field.name)) input.placeholder = size ?? "";
      if (size < 0n) return this.refuse([`${field.name} ${field.note}, which is negative at these sizes.`]);
    }
    const broken = this.view.checks.find((check) => evaluation.breaks(check.anyOf));
    if (broken) return this.explain(broken, evaluation, given);
    this.answer.className = "answer";
    this.answer.textContent = this.inputs.size ? "These sizes meet every known condition." : "All sizes are fixed.";
    this.onChange(evaluation, null);
  }

  /** Completes the given sizes with those that follow from them. */
  evaluate(given) {
    const partial = new Evaluation(this.view.formulas, given);
    const sizes = new Map(given);
    for (const field of this.view.fields) {
      if (!given.has(field.name)) sizes.set(field.name, partial.value(field.follows));
    }
    return new Evaluation(this.view.formulas, sizes);
  }

  refuse(paragraphs, node = null) {
    this.answer.className = "answer notice";
    this.answer.replaceChildren(...paragraphs.map((parts) => element("p", "", ...[parts].flat())));
    this.onChange(null, node);
  }

  explain(check, evaluation, given) {
    const isUnchecked = check.uncheckedIfEmpty?.some((index) => evaluation.value(index) === 0n);
    const fails = ["demanded", "conflict"].includes(check.basis) && !isUnchecked && check.node !== null;
    const condition = element("code", "", check.text);
    if (!fails) {
      const lead = LEADS[check.basis] ?? "The model may run, but its formulas are only known to hold if";
      return this.refuse([[`${lead} `, condition], ...this.repairs(check, given)]);
    }
    const node = this.view.before.nodes[check.node];
    const link = button(`${node.op} ${node.name}`, () => this.onReveal(check.node));
    link.className = "link";
    const paragraphs = [["The first node that cannot run is ", link]];
    if (check.basis === "conflict") return this.refuse([...paragraphs, `At any size, ${check.text}.`], check.node);

    const simplest = this.view.constraints.filter(({ allOf }) => allOf.some((each) => evaluation.breaks(each)));
    for (const { text } of simplest.length ? simplest : [check]) {
      paragraphs.push(["The model needs ", element("code", "", text)]);
    }
    this.refuse([...paragraphs, ...this.repairs(check, given)], check.node);
  }

  /** Offers the nearest sizes, of each dim in `check`, that meet all conditions on that dim. */
  repairs(check, given) {
    const namesOf = ({ anyOf }) => anyOf.flatMap(({ formula }) => namesIn(this.view.formulas, formula));
    const buttons = [];
    for (const field of this.view.fields) {
      if (field.isPinned || !given.has(field.name) || !namesOf(check).includes(field.name)) continue;
      const checks = [check, ...this.view.checks.filter((each) => namesOf(each).includes(field.name))];
      for (const step of [-1n, 1n]) {
        const size = this.nearest(field.name, step, checks, given);
        if (size === null) continue;
        buttons.push(" ", button(`${field.name} = ${size}`, () => {
          this.set(field, size);
          this.inputs.get(field).focus();
        }));
      }
    }
    return buttons.length ? [["Try", ...buttons]] : [];
  }

  nearest(name, step, checks, given) {
    const start = given.get(name);
    for (let size = start + step; size > 0n && (size - start) * step <= MAX_STEPS; size += step) {
      const evaluation = this.evaluate(new Map(given).set(name, size));
      if (!checks.some((check) => evaluation.breaks(check.anyOf))) return size;
    }
    return null;
  }
}
