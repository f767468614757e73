// Simulation of the sample, and its regressions. These closed forms are the only statistics outside
// Python, and the browser tests check them against partialout.fit on the same points.

const computeDotProduct = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
/** Return the array a − multiple × b. */
const subtractMultiple = (a, multiple, b) => a.map((value, i) => value - multiple * b[i]);
/** Return the slope of `outcome` on `regressor`, which must have mean zero. */
const computeSlope = (outcome, regressor) => computeDotProduct(outcome, regressor) / computeDotProduct(regressor, regressor);
/** Return the residuals of `outcome` on `regressor`, which must have mean zero. The mean is kept. */
const computeResiduals = (outcome, regressor) => subtractMultiple(outcome, computeSlope(outcome, regressor), regressor);

function centerValues(values) {
  const mean = computeMean(values);
  return values.map((value) => value - mean);
}

function standardizeValues(values) {
  const deviations = centerValues(values);
  const standardDeviation = Math.sqrt(computeDotProduct(deviations, deviations) / (values.length - 1));
  return deviations.map((value) => value / standardDeviation);
}

/**
 * Return a sampling function for each distribution, driven by a hashed counter that starts from `seed`.
 * Normal and uniform draws have mean 0 and variance 1.
 */
function createRandomGenerator(seed) {
  const hashInteger = (bits) => {
    bits = Math.imul(bits ^ (bits >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return (bits ^ (bits >>> 16)) >>> 0;
  };
  let counter = hashInteger(seed);
  const drawUnitUniform = () => (hashInteger((counter = (counter + 0x9e3779b9) | 0)) + 0.5) / 2 ** 32;
  return {
    normal: () => Math.sqrt(-2 * Math.log(drawUnitUniform())) * Math.cos(2 * Math.PI * drawUnitUniform()), // Box-Muller.
    uniform: () => Math.sqrt(3) * (2 * drawUnitUniform() - 1),
    groups: (row) => row % 2,
  };
}

/** Return x, y and z as partialout.simulate defines them. Draws are by row, so increasing `n` keeps the earlier ones. */
function simulateSample({ slope_x, slope_z, correlation, noise, n, seed }) {
  const { normal: drawNormal } = createRandomGenerator(seed);
  const rows = Array.from({ length: n }, () => [drawNormal(), drawNormal(), drawNormal()]);
  const z = standardizeValues(rows.map((row) => row[0]));
  const xNoise = standardizeValues(computeResiduals(rows.map((row) => row[1]), z));
  const x = z.map((value, i) => correlation * value + Math.sqrt(1 - correlation ** 2) * xNoise[i]);
  const y = rows.map((row, i) => slope_x * x[i] + slope_z * z[i] + noise * row[2]);
  return { x, y, z };
}

/** Return each variable's values, drawn from a scenario's structural equations in causal_models.py. */
function simulateScenario({ variables }, { strength, n, seed }) {
  const generator = createRandomGenerator(seed);
  const values = Object.fromEntries(variables.map(({ name }) => [name, []]));
  for (let row = 0; row < n; row++) {
    const evaluateTerm = ({ coefficient, adjustable, variable, power, center }) =>
      coefficient * (adjustable ? strength : 1) * (values[variable][row] ** power - center);
    for (const { name, causes, distribution, noise_scale: noiseScale } of variables) {
      values[name].push(causes.reduce((sum, cause) => sum + evaluateTerm(cause), noiseScale * generator[distribution](row)));
    }
  }
  return values;
}

/** Return the raw and adjusted slopes of `sample`, with classical standard errors. Both lines pass through `means`. */
function fitRegressions(sample) {
  const computeStandardError = (outcome, regressor, df) => {
    const errors = computeResiduals(outcome, regressor);
    return Math.sqrt(computeDotProduct(errors, errors) / df / computeDotProduct(regressor, regressor));
  };
  const [x, y, z] = [sample.x, sample.y, sample.z].map(centerValues);
  const [xResiduals, yResiduals] = [computeResiduals(x, z), computeResiduals(y, z)];
  const adjustedSlope = computeSlope(yResiduals, xResiduals);
  return {
    means: { x: computeMean(sample.x), y: computeMean(sample.y), z: computeMean(sample.z) },
    raw: computeSlope(y, x),
    rawSe: computeStandardError(y, x, x.length - 2),
    adjusted: adjustedSlope,
    adjustedSe: computeStandardError(yResiduals, xResiduals, x.length - 3),
    zCoefficient: computeSlope(subtractMultiple(y, adjustedSlope, x), z),
    zOnX: computeSlope(z, x),
    mistake: computeSlope(yResiduals, x),
    variationLeft: computeDotProduct(xResiduals, xResiduals) / computeDotProduct(x, x),
  };
}

/** Return the points less `xFraction` of x's fit on z and `yFraction` of y's, each in [0, 1]. Means are kept. */
function partialOutZ({ x, y, z }, xFraction, yFraction) {
  const zDeviations = centerValues(z);
  const subtractFit = (values, fraction) => subtractMultiple(values, fraction * computeSlope(values, zDeviations), zDeviations);
  return { x: subtractFit(x, xFraction), y: subtractFit(y, yFraction), z };
}

/** Return the two [x, y] endpoints of the line of y on x among the `points` whose z is `group`. */
function fitGroupLine(points, group) {
  const [x, y] = [points.x, points.y].map((values) => values.filter((_, i) => points.z[i] === group));
  const slope = computeSlope(y, centerValues(x));
  return [Math.min(...x), Math.max(...x)].map((endX) => [endX, computeMean(y) + slope * (endX - computeMean(x))]);
}
