// The panels beside the drawing: the list of matches or costs, and the selected layer's details.

const FIRST_LISTED = 25; // a button doubles that

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat()) made.append(child);
  return made;
}

const fragmentOf = (layer) => (layer === root ? "#" : `#layer=${encodeURIComponent(layer.path)}`);

function link(layer, className, ...children) {
  const made = element("a", className, ...children);
  made.href = fragmentOf(layer);
  made.dataset.layer = layer.number;
  return made;
}

// A path that may break after each dot, and whose last step stands out.
function pathOf(layer) {
  const blocksAround = layer.around ? layer.path.slice(0, -layer.name.length) : "";
  const steps = blocksAround.split(".").slice(0, -1);
  const start = steps.flatMap((step) => [`${step}.`, element("wbr", "")]);
  return element("span", "path", element("span", "soft", start), layer.name);
}

// A link with a title, a figure on its right, and something smaller below.
function entry(layer, title, figure, below) {
  const parts = [title, element("span", "figure", figure), element("span", "below", below)];
  return link(layer, `entry ${layer.family}`, parts);
}

const pathEntry = (layer) => entry(layer, pathOf(layer), layer.label[1], layer.kind);

function costEntries(members, measure, titleOf) {
  const most = members.reduce((cost, layer) => Math.max(cost, layer[measure][0]), 0);
  return listed(members, (layer) => {
    const [cost, text] = layer[measure];
    const bar = element("span", "bar");
    bar.style.width = `max(2px, ${(100 * cost) / most}%)`;
    const made = entry(layer, titleOf(layer), text, cost ? bar : "");
    const share = ((100 * cost) / root[measure][0]).toFixed(1);
    made.title = cost ? `${layer.kind}, ${share}% of the model` : layer.kind;
    return made;
  });
}

function listed(items, make, from = 0) {
  const end = Math.max(2 * from, FIRST_LISTED);
  const entries = items.slice(from, end).map(make);
  if (items.length <= end) return entries;
  const more = element("button", "more", `Show more of the ${items.length.toLocaleString("en")}`);
  more.addEventListener("click", () => {
    const next = listed(items, make, end);
    more.replaceWith(...next);
    next[0].focus();
  });
  return [...entries, more];
}

function section(title, children) {
  return children.length ? element("section", "", element("h3", "", title), children) : "";
}

function pairs(entries) {
  const terms = entries.flatMap(([key, text]) => [element("dt", "", key), element("dd", "", text)]);
  return terms.length ? [element("dl", "", terms)] : [];
}

// Each is a layer, or the name of an input or an output of the model.
function joined(title, ends, role) {
  const end = (name) =>
    element("p", "entry", element("span", "path", name), element("span", "below", role));
  const make = (each) => (typeof each === "string" ? end(each) : pathEntry(each));
  return section(title, listed(ends, make));
}

function describe(layer, { takes, feeds }, measure) {
  const trail = lineage(layer.around).reverse().map((outer) => link(outer, "", outer.name));
  const path = layer.path && layer.path !== layer.name ? [["path", layer.path]] : [];
  const name = (inner) => element("span", "path", inner.name);
  const unit = measure === "work" ? "multiply-adds" : "parameters";
  const contents = layer[measure][0] ? `Layers and their ${unit}` : "Layers";
  byId("panel").replaceChildren(
    element("nav", "", trail),
    element("h2", "", layer.name),
    element("p", `class ${layer.family}`, layer.class),
    ...pairs([...path, ...layer.facts]),
  );
  byId("totals").hidden = layer !== root;
  byId("fields").replaceChildren(
    layer === root ? "" : joined("Takes", takes, "the model's input"),
    layer === root ? "" : joined("Feeds", feeds, "the model's output"),
    section(contents, costEntries(layer.inside, measure, name)),
    section("Weights", pairs(layer.weights)),
    section("Fields", pairs(layer.fields)),
    section("Fields at their defaults", pairs(layer.defaults)),
  );
}

// `matches` is null while nothing is searched for.
function list(matches, measure) {
  const count = matches?.length.toLocaleString("en");
  const title = matches ? `${count} match${matches.length === 1 ? "" : "es"}` : "Costliest layers";
  const entries = matches
    ? listed(matches, pathEntry)
    : costEntries(costliest(measure), measure, pathOf);
  const excuse = matches ? "No path or class has these words." : "None is counted in this model.";
  byId("list-title").textContent = title;
  byId("list").replaceChildren(...(entries.length ? entries : [element("p", "soft", excuse)]));
  byId("measures").hidden = Boolean(matches);
  for (const button of byId("measures").children) button.ariaPressed = button.value === measure;
}
