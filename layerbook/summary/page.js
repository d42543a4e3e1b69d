
"use strict";
// Text from the model only ever becomes text nodes: nothing here parses markup.

const byId = (id) => document.getElementById(id);
const layers = JSON.parse(byId("details").textContent); // the model first, then in reading order
const graph = byId("graph");
const panel = byId("panel");
const boxOf = (number) => byId(`layer-${number}`); // null for the network that is the whole model
const numberOf = (box) => Number(box.id.slice("layer-".length));
let chosen = 0;
let tabStop = graph.querySelector(".layer"); // one for the whole graph, within which arrows move

layers.forEach((layer, number) => layer.inside.forEach((i) => (layers[i].around = number)));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat()) made.append(child);
  return made;
}

function link(number, className, ...children) {
  const button = element("button", className, ...children);
  button.addEventListener("click", () => choose(number, "center"));
  return button;
}

function pairs(title, entries) {
  if (!entries.length) return [];
  const terms = entries.flatMap(([key, text]) => [element("dt", "", key), element("dd", "", text)]);
  return [title ? element("h3", "", title) : "", element("dl", "", terms)];
}

function trail(layer) {
  const outer = layers[layer.around];
  return outer ? [...trail(outer), link(layer.around, "", outer.name)] : [];
}

function contents(layer) {
  if (!layer.inside.length) return [];
  const most = layer.inside.reduce((work, i) => Math.max(work, layers[i].work), 0);
  const lines = layer.inside.map((i) => {
    const { name, work, roughWork } = layers[i];
    const bar = element("span", "bar");
    bar.style.width = work ? `max(2px, ${(100 * work) / most}%)` : "0";
    return link(i, "inner", element("span", "", name), bar, element("span", "", roughWork));
  });
  return [element("h3", "", most ? "Layers and their multiply-adds" : "Layers"), ...lines];
}

function describe(layer) {
  const path = layer.path && layer.path !== layer.name ? [["path", layer.path]] : [];
  return element(
    "div",
    layer.family,
    element("nav", "", trail(layer)),
    element("h2", "", layer.name),
    element("p", "class", layer.class),
    pairs("", [...path, ...layer.facts]),
    contents(layer),
    pairs("Fields", layer.fields),
    pairs("Weights", layer.weights),
    pairs("Fields at their defaults", layer.defaults),
  );
}

function choose(number, block = "nearest") {
  chosen = number;
  panel.replaceChildren(describe(layers[number]));
  panel.parentElement.scrollTop = 0;
  for (const part of graph.querySelectorAll(".chosen")) part.classList.remove("chosen");
  const box = boxOf(number);
  if (!box) return document.activeElement.blur(); // so that the keys start from the model
  for (const part of [box, ...graph.querySelectorAll(`[data-ends~="${number}"]`)]) {
    part.classList.add("chosen");
  }
  tabStop.tabIndex = -1;
  (tabStop = box).tabIndex = 0;
  box.focus({ preventScroll: true });
  box.scrollIntoView({ block, inline: "nearest" });
}

graph.addEventListener("click", (event) => {
  const box = event.target.closest(".layer");
  choose(box ? numberOf(box) : 0);
});

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const box = event.target.closest(".layer");
  const at = box ? numberOf(box) : chosen;
  const moves = {
    ArrowDown: at + 1,
    ArrowUp: at - 1,
    ArrowLeft: layers[at].around,
    ArrowRight: layers[at].inside[0],
    Home: 0,
    End: layers.length - 1,
    Enter: at,
    " ": at,
  };
  const inGraph = box || event.target === document.body;
  const to = event.key === "Escape" ? 0 : inGraph ? moves[event.key] : undefined;
  if (!layers[to]) return;
  event.preventDefault();
  if (event.key === "Home") graph.parentElement.scrollTo(0, 0);
  choose(to);
});

let scale = 1;
const view = graph.parentElement;
const drawn = graph.viewBox.baseVal;

function zoom(to) {
  const middle = (view.scrollTop + view.clientHeight / 2) / scale;
  scale = Math.min(Math.max(to, 0.05), 3);
  graph.setAttribute("width", drawn.width * scale);
  graph.setAttribute("height", drawn.height * scale);
  view.scrollTop = middle * scale - view.clientHeight / 2;
}

byId("smaller").addEventListener("click", () => zoom(scale / 1.25));
byId("larger").addEventListener("click", () => zoom(scale * 1.25));
byId("fit").addEventListener("click", () => zoom(view.clientWidth / drawn.width));

zoom(Math.min(Math.max(view.clientWidth / drawn.width, 0.65), 1)); // to fit, while still legible
view.scrollTop = 0;
if (tabStop) tabStop.tabIndex = 0;
panel.append(describe(layers[0]));
