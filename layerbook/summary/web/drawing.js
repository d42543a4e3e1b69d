// The graph as SVG: a box for each layer that is in sight, and a frame around each unfolded block.
// A figure is an element whose origin is the top of its axis, with its left, right and height.

const HALF = 160; // of a box's width
const HEIGHT = 42;
const END_HEIGHT = 26;
const PADDING = 14; // inside a frame
const BORDER = 28; // around the drawing
const LETTER = 7.3; // a letter's width in page.css's monospaced 12px

const graph = byId("graph");
const unfolded = new Set();
const boxes = new Map(); // the element of each layer that is drawn, in reading order

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(graph.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat()) made.append(child);
  return made;
}

function moved({ svg }, x, y) {
  svg.setAttribute("transform", `translate(${x} ${y})`);
  return svg;
}

function draw() {
  boxes.clear();
  const { svg, left, right, height } = wired(root, topLayers, model.grid);
  const area = [-left - BORDER, -BORDER, left + right + 2 * BORDER, height + 2 * BORDER];
  graph.setAttribute("viewBox", area.join(" "));
  graph.replaceChildren(svg);
}

function wired(around, members, { inputs, outputs, cells }) {
  const figures = [inputs.map(endFigure), members.map(layerFigure), outputs.map(endFigure)].flat();
  const { places, edges, ...size } = place(cells, figures);
  const number = (i) => (members[i - inputs.length] ?? around).number;
  const paths = edges.map(({ source, target, points }) =>
    shape("path", {
      class: "edge",
      "data-ends": `${number(source)} ${number(target)}`,
      d: curve(points, figures[target].height > 0),
    }),
  );
  const placed = figures.map((figure, i) => moved(figure, ...places[i]));
  return { svg: shape("g", {}, paths, placed), ...size };
}

// Layers with no edges between them.
function stacked(members) {
  const stack = { svg: shape("g", {}), left: 0, right: 0, height: 0 };
  for (const figure of members.map(layerFigure)) {
    stack.svg.append(moved(figure, 0, stack.height));
    stack.left = Math.max(stack.left, figure.left);
    stack.right = Math.max(stack.right, figure.right);
    stack.height += figure.height + PADDING;
  }
  return stack;
}

// A network's input or output. Null is a point on the frame.
function endFigure(end) {
  if (!end) return { svg: shape("g", {}), left: 0, right: 0, height: 0 };
  const half = Math.round((end.letters * LETTER) / 2) + 14;
  const svg = shape(
    "g",
    { class: "end" },
    shape("title", {}, end.name),
    shape("rect", { x: -half, width: 2 * half, height: END_HEIGHT, rx: END_HEIGHT / 2 }),
    shape("text", { y: 17 }, end.text, " ", shape("tspan", { class: "soft" }, end.shape)),
  );
  return { svg, left: half, right: half, height: END_HEIGHT };
}

function layerFigure(layer) {
  const { inside, grid } = layer;
  const box = shape("g", {
    class: `layer ${layer.family}${inside.length ? " block" : ""}`,
    id: `layer-${layer.number}`,
    role: "button",
    tabindex: -1,
  });
  boxes.set(layer, box);
  if (inside.length) box.setAttribute("aria-expanded", unfolded.has(layer));
  if (!unfolded.has(layer)) {
    return { svg: labelled(box, layer, HALF, HALF), left: HALF, right: HALF, height: HEIGHT };
  }
  const inner = grid ? wired(layer, inside, grid) : stacked(inside);
  const [left, right] = [inner.left, inner.right].map((side) => Math.max(side, HALF) + PADDING);
  const start = HEIGHT + (grid?.inputs.length === 1 ? 0 : PADDING);
  const height = start + inner.height + (grid?.outputs.length > 1 ? PADDING : 0);
  const frame = shape("rect", { class: "frame", x: -left, width: left + right, height, rx: 8 });
  const svg = shape("g", {}, frame, labelled(box, layer, left, right), moved(inner, 0, start));
  return { svg, left, right, height };
}

// Fills in a layer's box, or the head of its frame.
function labelled(box, layer, left, right) {
  const [name, output, kind, count] = layer.label;
  const isBlock = layer.inside.length > 0;
  const [start, end] = [(isBlock ? 36 : 16) - left, right - 11];
  const rect = (className, x, y, width) =>
    shape("rect", { class: className, x, y, width, height: HEIGHT, rx: 8 });
  box.append(shape("title", {}, layer.path || layer.name));
  if (isBlock && !unfolded.has(layer)) box.append(rect("pile", 6 - left, 4, left + right - 12));
  box.append(rect("box", -left, 0, left + right));
  if (isBlock) {
    const chevron = unfolded.has(layer) ? `M${14 - left} 19l5 5 5-5` : `M${17 - left} 16l5 5-5 5`;
    const hint = shape("title", {}, unfolded.has(layer) ? "Fold" : "Unfold");
    const parts = [hint, rect("", -left, 0, 32), shape("path", { d: chevron })];
    box.append(shape("g", { class: "fold" }, parts));
  } else {
    box.append(shape("path", { class: "mark", d: `M${8 - left} 10v22` }));
  }
  box.append(
    shape("text", { class: "name", x: start, y: 18 }, name),
    shape("text", { class: "last", x: end, y: 18 }, output),
    shape("text", { class: "soft small", x: start, y: 33 }, kind),
    shape("text", { class: "soft small last", x: end, y: 33 }, count),
  );
  return box;
}

// From each point to the next is straight down, or a bend. An arrow's head has a straight piece.
function curve(points, hasArrow) {
  if (hasArrow) points.at(-1)[1] -= 5;
  const steps = points.slice(1).map(([x, y], i) => {
    const [x0, y0] = points[i];
    return x === x0 ? `V${y}` : `C${x0} ${y} ${x} ${y0} ${x} ${y}`;
  });
  return `M${points[0].join(" ")}${steps.join("")}${hasArrow ? "v5m-3.5-5l3.5 4.5 3.5-4.5" : ""}`;
}

// A layer's box, or that of the folded block which hides it.
const boxInSight = (layer) => boxes.get(lineage(layer).find((each) => boxes.has(each)));

// Gives a class to these elements, and to no others in the graph.
function mark(className, elements) {
  for (const part of graph.querySelectorAll(`.${className}`)) part.classList.remove(className);
  for (const part of elements) part?.classList.add(className);
}
