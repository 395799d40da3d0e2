// Evaluates the formulas that formulas.py writes. Every number is a BigInt, and null means unknown.

const OPERATIONS = {
  floor_div([a, b]) {
    if (b === 0n) return null;
    const roundedUp = a % b !== 0n && (a < 0n) !== (b < 0n);
    return a / b - (roundedUp ? 1n : 0n);
  },
  min: (args) => args.reduce((a, b) => (b < a ? b : a)),
  max: (args) => args.reduce((a, b) => (b > a ? b : a)),
  broadcast: (args) => args.find((size) => size !== 1n) ?? 1n,
};

/** The values of all formulas at one choice of sizes, which is a Map from names. */
class Evaluation {
  constructor(formulas, sizes) {
    this.formulas = formulas;
    this.sizes = sizes;
    this.known = new Map();
  }

  value(index) {
    if (!this.known.has(index)) this.known.set(index, this.compute(this.formulas[index]));
    return this.known.get(index);
  }

  compute(formula) {
    if (formula.op) {
      const args = formula.args.map((index) => this.value(index));
      return args.includes(null) ? null : OPERATIONS[formula.op](args);
    }
    if (!formula.terms) return this.sizes.get(formula.name) ?? null;
    let sum = 0n;
    for (const [coefficient, ...atoms] of formula.terms) {
      const factors = atoms.map((index) => this.value(index));
      if (factors.includes(null)) return null;
      sum += factors.reduce((a, b) => a * b, BigInt(coefficient));
    }
    return sum;
  }

  /** True if each alternative of a condition is known to be false. */
  breaks(relations) {
    return relations.every(({ formula, exact }) => {
      const value = this.value(formula);
      return value !== null && (exact ? value !== 0n : value < 0n);
    });
  }
}

/** Returns the names in a formula. */
function namesIn(formulas, index) {
  const formula = formulas[index];
  const parts = formula.args ?? formula.terms?.flatMap((term) => term.slice(1));
  return parts ? parts.flatMap((part) => namesIn(formulas, part)) : [formula.name];
}
