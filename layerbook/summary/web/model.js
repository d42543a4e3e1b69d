"use strict";
// The model's layers, and questions about them. This is the first part of the page's one script.
// Text from the model only ever becomes text nodes: nothing in any part parses markup.

const byId = (id) => document.getElementById(id);
const model = JSON.parse(byId("model").textContent);
const layers = model.layers; // the model first, and each block before the layers in it
const root = layers[0];
const layerAt = (number) => layers[number];
// An origin is a layer, or the name of one of the model's inputs.
const originOf = (origin) => (typeof origin === "string" ? origin : layers[origin]);

root.path = model.path;
layers.forEach((layer, number) => {
  layer.number = number;
  layer.inside = layer.inside.map(layerAt);
  layer.takes = layer.takes.map(originOf);
  for (const inner of layer.inside) {
    inner.around = layer;
    inner.path = layer.path ? `${layer.path}.${inner.name}` : inner.name;
  }
});
const byPath = new Map(layers.map((layer) => [layer.path, layer]));
const topLayers = model.top.map(layerAt);
const drawable = topLayers[0] === root ? layers : layers.slice(1);
const blocks = new Set(drawable.filter((layer) => layer.inside.length));

// A layer, then the blocks around it, innermost first.
const lineage = (layer) => (layer ? [layer, ...lineage(layer.around)] : []);
const lastIn = (layer) => (layer.inside.length ? lastIn(layer.inside.at(-1)) : layer);

// The layers, inputs and outputs beyond a layer or a block that it is joined to.
function neighbours(layer) {
  const end = lastIn(layer).number;
  const isWithin = (origin) => origin.number >= layer.number && origin.number <= end;
  const takes = new Set();
  const feeds = new Set();
  for (const user of layers) {
    for (const origin of user.takes) {
      if (isWithin(user) && !isWithin(origin)) takes.add(origin);
      if (isWithin(origin) && !isWithin(user)) feeds.add(user);
    }
  }
  for (const [name, origin] of model.gives) if (isWithin(originOf(origin))) feeds.add(name);
  return { takes: [...takes], feeds: [...feeds] };
}

// Layers whose path or class has every word, best first: the path itself, then its ending.
function matching(query) {
  const text = query.trim().toLowerCase();
  const words = text.split(/\s+/);
  const groups = [[], [], [], []];
  for (const layer of drawable) {
    const path = layer.path.toLowerCase();
    const isIn = (searched) => words.every((word) => searched.includes(word));
    if (path === text) groups[0].push(layer);
    else if (path.endsWith(`.${text}`)) groups[1].push(layer);
    else if (isIn(path)) groups[2].push(layer);
    else if (isIn(`${path} ${layer.kind.toLowerCase()}`)) groups[3].push(layer);
  }
  return groups.flat();
}

// A layer with layers of its own, such as an attention, is ranked whole. So nothing counts twice.
function costliest(measure) {
  const units = (layer) => (layer.isNetwork ? layer.inside.flatMap(units) : [layer]);
  const costly = units(root).filter((layer) => layer[measure][0]);
  return costly.sort((a, b) => b[measure][0] - a[measure][0]);
}
