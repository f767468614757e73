// The 3-D view: the points and the fitted plane, in an orthographic projection.

/**
 * Return the projection of the box within ±`limits`, viewed from `yaw` and `pitch` in degrees.
 * It maps [x, y, z] to [left, top, depth], where a larger depth is nearer to the viewer.
 */
function createProjection(limits, yaw, pitch, width, height) {
  const [yawRadians, pitchRadians] = [yaw, pitch].map((degrees) => (degrees * Math.PI) / 180);
  const [cosYaw, sinYaw] = [Math.cos(yawRadians), Math.sin(yawRadians)];
  const [cosPitch, sinPitch] = [Math.cos(pitchRadians), Math.sin(pitchRadians)];
  const [topMargin, bottomMargin] = [2 * getRemPixels(), 3.2 * getRemPixels()]; // For tick labels and axis titles.
  // The scales allow for the box's diagonal, so that the box fits at every yaw.
  const horizontalScale = Math.min((width - 5 * getRemPixels()) / (2 * Math.SQRT2), 0.55 * height);
  const verticalScale = (height - topMargin - bottomMargin) / (2 * (cosPitch + Math.SQRT2 * sinPitch));
  return ([x, y, z]) => {
    [x, y, z] = [x / limits.x, y / limits.y, z / limits.z];
    const rotatedZ = z * cosYaw - x * sinYaw;
    return [
      width / 2 + horizontalScale * (x * cosYaw + z * sinYaw),
      (height + topMargin - bottomMargin) / 2 - verticalScale * (y * cosPitch + rotatedZ * sinPitch),
      y * sinPitch - rotatedZ * cosPitch,
    ];
  };
}

/**
 * Draw the bottom face and the two far faces of the box, and return the x, y and z edges to label.
 * Each edge has `getPosition(value)` and `length` in pixels, a unit `outwardNormal`, its `limit` and its `ticks`.
 */
function drawBox(grid, axes, limits, projectPoint) {
  const bottomY = -limits.y;
  const nearX = projectPoint([1, 0, 0])[2] >= projectPoint([-1, 0, 0])[2] ? limits.x : -limits.x;
  const nearZ = projectPoint([0, 0, 1])[2] > projectPoint([0, 0, -1])[2] ? limits.z : -limits.z;
  const [xTicks, yTicks, zTicks] = [computeTicks(limits.x, 2), computeTicks(limits.y, 3), computeTicks(limits.z, 2)];
  const buildXGridLine = (x) => [[x, bottomY, nearZ], [x, bottomY, -nearZ], [x, limits.y, -nearZ]];
  const buildYGridLine = (y) => [[nearX, y, -nearZ], [-nearX, y, -nearZ], [-nearX, y, nearZ]];
  const buildZGridLine = (z) => [[nearX, bottomY, z], [-nearX, bottomY, z], [-nearX, limits.y, z]];
  const drawGridLines = (path, xValues, yValues, zValues) => {
    const polylines = [...xValues.map(buildXGridLine), ...zValues.map(buildZGridLine), ...yValues.map(buildYGridLine)];
    drawPolylines(path, polylines.map((polyline) => polyline.map(projectPoint)));
  };
  drawGridLines(grid, xTicks, yTicks, zTicks);
  drawGridLines(axes, [limits.x, -limits.x], [limits.y], [limits.z, -limits.z]);

  const buildEdge = (getPosition, limit, ticks) => {
    const [start, end, center] = [getPosition(-limit), getPosition(limit), projectPoint([0, 0, 0])];
    const length = Math.hypot(end[0] - start[0], end[1] - start[1]);
    const normal = [(start[1] - end[1]) / length, (end[0] - start[0]) / length];
    const sign = Math.sign(normal[0] * (start[0] - center[0]) + normal[1] * (start[1] - center[1]));
    return { getPosition, limit, ticks, length, outwardNormal: normal.map((component) => sign * component) };
  };
  return {
    x: buildEdge((x) => projectPoint([x, bottomY, nearZ]), limits.x, xTicks),
    y: buildEdge((y) => buildYGridLine(y).map(projectPoint).sort((a, b) => a[0] - b[0])[0], limits.y, yTicks),
    z: buildEdge((z) => projectPoint([nearX, bottomY, z]), limits.z, zTicks),
  };
}

/**
 * Return a label with its `halfSize`, [half width, half height] in pixels, in the font from explorer.css.
 * Only an axis title has a `className`; its size includes its outline.
 */
function measureLabel(text, className) {
  const fontSize = (className ? 1.1 : 0.9) * getRemPixels();
  const halfWidth = measureTextWidth(text, fontSize, className ? 600 : 400) / 2 + 3;
  return { text, className, halfSize: [halfWidth, 0.7 * fontSize + (className ? 2 : 0)] };
}

/** Return the axis titles, then the tick labels. An edge that is projected too short gets no tick labels. */
function buildAxisLabels({ x, y, z }, axisTitles) {
  const rem = getRemPixels();
  const positionLabel = ({ getPosition, outwardNormal }, value, paddingRem, label) => {
    const distance =
      paddingRem * rem + Math.abs(outwardNormal[0]) * label.halfSize[0] + Math.abs(outwardNormal[1]) * label.halfSize[1];
    return { ...label, position: outwardNormal.map((component, k) => getPosition(value)[k] + component * distance) };
  };
  const buildTitle = (edge, text) => (edge.length < 1 ? [] : [positionLabel(edge, 0, 1.5, measureLabel(text, "axis-name"))]);
  const buildTickLabels = (edge) =>
    edge.length < 3 * rem ? [] : edge.ticks.map((value) => positionLabel(edge, value, 0.2, measureLabel(formatDecimal(value, 0))));
  const [left, top] = y.getPosition(y.limit);
  return [
    { ...measureLabel(axisTitles.y, "axis-name"), position: [left, top - 1.2 * rem] },
    ...buildTitle(x, axisTitles.x),
    ...buildTitle(z, "z"),
    ...[y, x, z].flatMap(buildTickLabels),
  ];
}

/** Return `labels` moved inside the chart. On overlap with an earlier label, a title moves up and a tick label is omitted. */
function resolveLabelOverlaps(labels, width, height) {
  const visibleLabels = [];
  const hasOverlap = (a, b) => [0, 1].every((k) => Math.abs(a.position[k] - b.position[k]) < a.halfSize[k] + b.halfSize[k]);
  for (const label of labels) {
    label.position = [width, height].map((size, k) => clampValue(label.position[k], label.halfSize[k], size - label.halfSize[k]));
    const overlappingLabel = visibleLabels.find((earlierLabel) => hasOverlap(label, earlierLabel));
    if (overlappingLabel && label.className) {
      label.position[1] = overlappingLabel.position[1] - overlappingLabel.halfSize[1] - label.halfSize[1];
    }
    if (!overlappingLabel || label.className) visibleLabels.push(label);
  }
  return visibleLabels;
}

/** Return a function `(scene, width, height)` that draws a scene (see display.js) in `svg`. */
function createChart3d(svg) {
  const [grid, axes] = ["grid", "axes"].map((name) => addSvgElement(svg, "path", { class: name }));
  const backPointLayer = addSvgElement(svg, "g", { class: "points" });
  const [plane, mesh, residualLines] = ["plane", "mesh", "trails"].map((name) => addSvgElement(svg, "path", { class: name }));
  const frontPointLayer = addSvgElement(svg, "g", { class: "points" });
  const adjustedLine = addSvgElement(svg, "path", { class: "line adjusted" });
  const labelLayer = addSvgElement(svg, "g", { class: "labels" });

  return (scene, width, height) => {
    const { points, stageFit, limits, pointColors } = scene;
    const projectPoint = createProjection(limits, scene.yaw, scene.pitch, width, height);
    const edges = drawBox(grid, axes, limits, projectPoint);
    drawLabels(labelLayer, resolveLabelOverlaps(buildAxisLabels(edges, scene.axisTitles), width, height));

    const { means, adjusted, zCoefficient } = stageFit;
    const toPlanePoint = ([x, z]) => [x, means.y + adjusted * (x - means.x) + zCoefficient * (z - means.z), z];
    const projectPlaneShape = (...vertices) => clipToYRange(vertices.map(toPlanePoint), limits.y).map(projectPoint);
    const buildLineAtX = (x) => projectPlaneShape([x, -limits.z], [x, limits.z]);
    const buildLineAtZ = (z) => projectPlaneShape([-limits.x, z], [limits.x, z]);
    const outline = projectPlaneShape([-limits.x, -limits.z], [limits.x, -limits.z], [limits.x, limits.z], [-limits.x, limits.z]);
    drawPolylines(plane, [[...outline, outline[0]]]);
    drawPolylines(mesh, [...computeTicks(limits.x, 4).map(buildLineAtX), ...computeTicks(limits.z, 4).map(buildLineAtZ)]);
    drawPolylines(adjustedLine, [buildLineAtZ(means.z)]);

    // Points behind the plane are drawn before it. The winding order of the plane's projected x and z
    // directions determines which side faces the viewer.
    const [origin, unitX, unitZ] = [[0, 0], [1, 0], [0, 1]].map((coordinates) => projectPoint(toPlanePoint(coordinates)));
    const isViewedFromAbove =
      (unitX[0] - origin[0]) * (unitZ[1] - origin[1]) < (unitX[1] - origin[1]) * (unitZ[0] - origin[0]);
    const markers = points.x.map((x, i) => {
      const fittedPoint = toPlanePoint([x, points.z[i]]);
      return {
        position: projectPoint([x, points.y[i], points.z[i]]),
        fittedPosition: projectPoint(fittedPoint),
        fill: pointColors[i],
        isInFront: points.y[i] > fittedPoint[1] === isViewedFromAbove,
      };
    });
    markers.sort((a, b) => a.position[2] - b.position[2]);
    const radius = 0.85 * computePointRadius(markers.length, width, height);
    drawPolylines(residualLines, markers.length <= MAX_TRAIL_COUNT ? markers.map((marker) => [marker.fittedPosition, marker.position]) : []);
    drawMarkers(backPointLayer, markers.filter((marker) => !marker.isInFront), radius);
    drawMarkers(frontPointLayer, markers.filter((marker) => marker.isInFront), radius);
  };
}
