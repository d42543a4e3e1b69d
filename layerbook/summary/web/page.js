// What is selected, and all that the user can do. The address names the selected layer, so that it
// can be sent to someone. The history's entry holds the rest, for a reload and the back button.

const search = byId("search");
const lists = byId("lists");
let selected = root;
let matches = null;
let measure = root.work[0] ? "work" : "parameters";
let saving; // a timer

function highlight() {
  const box = boxInSight(selected);
  const edges = box ? graph.querySelectorAll(`[data-ends~="${selected.number}"]`) : [];
  mark("selected", [box, ...edges]);
  mark("match", (matches ?? []).map(boxInSight));
  // The graph is one stop for the Tab key, and the arrow keys move within it.
  graph.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  (box ?? graph.querySelector(".layer"))?.setAttribute("tabindex", 0);
  for (const each of byId("list").querySelectorAll("a")) {
    each.ariaCurrent = layers[each.dataset.layer] === selected ? "true" : null;
  }
}

function refresh() {
  describe(selected, neighbours(selected), measure);
  highlight();
}

function save(isNewEntry = false) {
  clearTimeout(saving);
  const paths = [...unfolded].map((layer) => layer.path);
  const state = { paths, scale, measure, scroll: [view.scrollLeft, view.scrollTop] };
  const address = location.href.split("#")[0] + (selected === root ? "" : fragmentOf(selected));
  try {
    history[isNewEntry ? "pushState" : "replaceState"](state, "", address);
  } catch {
    // A page in a sandboxed frame has no history, and Safari limits how often it may change.
  }
}

function saveSoon() {
  clearTimeout(saving);
  saving = setTimeout(save, 150);
}

function reveal(layer) {
  const hiding = lineage(layer.around).filter((each) => blocks.has(each) && !unfolded.has(each));
  for (const block of hiding) unfolded.add(block);
  if (hiding.length) redrawAround(hiding.at(-1));
}

// A step is a move by the arrow keys, which scrolls little and adds nothing to the history.
function select(layer, isStep = false) {
  const isNewEntry = layer !== selected && !isStep;
  if (isNewEntry) save();
  selected = layer;
  reveal(layer);
  refresh();
  byId("panel").parentElement.scrollTop = 0;
  const box = boxes.get(layer);
  if (box && (isStep || !isInView(box))) bringIntoView(box, isStep ? "nearest" : "center");
  if (isStep || !byId("finder").contains(document.activeElement)) {
    box ? box.focus({ preventScroll: true }) : document.activeElement.blur();
  }
  save(isNewEntry);
}

// Folding never changes the selection: a folded block is marked in place of a layer that it hides.
function fold(changed, isUnfolded, anchor) {
  const focused = layerOf(document.activeElement);
  for (const block of changed) isUnfolded ? unfolded.add(block) : unfolded.delete(block);
  redrawAround(anchor);
  highlight();
  if (focused) boxInSight(focused).focus({ preventScroll: true });
  save();
}

const toggle = (block) => fold([block], !unfolded.has(block), block);
const layerOf = (target) => layers[target.closest(".layer")?.id.slice("layer-".length)];

function foldAll(isUnfolded) {
  const box = boxInSight(selected);
  const first = () => [...boxes.keys()].find((layer) => isInView(boxes.get(layer)));
  fold(blocks, isUnfolded, box && isInView(box) ? selected : first());
}

function find() {
  matches = search.value.trim() ? matching(search.value) : null;
  list(matches, measure);
  highlight();
}

// Shows what the address and the history's entry say. Whatever names no layer is passed over.
function restore() {
  const state = history.state;
  selected = byPath.get(new URLSearchParams(location.hash.slice(1)).get("layer")) ?? root;
  if (state) {
    const paths = new Set(state.paths);
    unfolded.clear();
    for (const block of blocks) if (paths.has(block.path)) unfolded.add(block);
    measure = state.measure;
  }
  draw();
  resize(state?.scale);
  find();
  if (!state) return select(selected);
  view.scrollTo(...state.scroll);
  refresh();
}

graph.addEventListener("click", (event) => {
  const layer = layerOf(event.target);
  if (!layer) return;
  const isToggle = event.target.closest(".fold") || (event.detail === 2 && layer.inside.length);
  isToggle ? toggle(layer) : select(layer);
});

document.addEventListener("click", (event) => {
  const layer = layers[event.target.closest("a")?.dataset.layer];
  if (!layer || event.ctrlKey || event.metaKey || event.shiftKey) return; // as for a new tab
  event.preventDefault();
  select(layer);
});

search.addEventListener("input", () => {
  find();
  lists.open ||= Boolean(matches);
  lists.scrollTop = 0;
});
search.addEventListener("keydown", (event) => {
  const step = { Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape" && !search.value) search.blur();
  if (!step || !matches?.length || event.isComposing) return;
  event.preventDefault();
  const at = matches.indexOf(selected);
  select(at < 0 ? matches.at(Math.min(step, 0)) : matches.at((at + step) % matches.length));
  byId("list").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
});

// What a key does in the graph, which works as a tree view does.
function graphKeys(at) {
  const order = [...boxes.keys()];
  const step = (layer) => layer && select(layer, true);
  const isBlock = boxes.has(at) && at.inside.length > 0;
  const press = () => (isBlock && at === selected ? toggle(at) : select(at));
  return {
    ArrowDown: () => step(order[order.indexOf(at) + 1]),
    ArrowUp: () => step(order[order.indexOf(at) - 1]),
    ArrowLeft: () => (unfolded.has(at) ? toggle(at) : step(at.around)),
    ArrowRight: () => (isBlock && !unfolded.has(at) ? toggle(at) : step(at.inside[0])),
    Home: () => step(order[0]),
    End: () => step(order.at(-1)),
    Enter: press,
    " ": press,
  };
}

const zoomIn = () => zoom(scale * 1.25);
const zoomOut = () => zoom(scale / 1.25);
const pageKeys = {
  "/": () => (search.focus(), search.select()),
  "+": zoomIn,
  "=": zoomIn,
  "-": zoomOut,
  0: () => zoom(1),
  Escape: () => select(root),
};
document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === search) return;
  // A button or a link keeps Enter and Space for itself.
  const isPress = ["Enter", " "].includes(event.key) && event.target.closest("a, button, summary");
  const at = layerOf(event.target) ?? lineage(selected).find((each) => boxes.has(each)) ?? root;
  const action = pageKeys[event.key] ?? (isPress ? null : graphKeys(at)[event.key]);
  if (!action) return;
  event.preventDefault();
  action();
  saveSoon();
});

const buttons = {
  "fold-all": () => foldAll(false),
  "unfold-all": () => foldAll(true),
  smaller: zoomOut,
  larger: zoomIn,
  actual: () => zoom(1),
  fit: () => zoom(Math.min(fittingScale(), 1.5)),
};
for (const [id, action] of Object.entries(buttons)) {
  byId(id).addEventListener("click", () => (action(), save()));
}
for (const button of byId("measures").children) {
  button.addEventListener("click", () => {
    measure = button.value;
    list(matches, measure);
    refresh();
    save();
  });
}
view.addEventListener("scroll", saveSoon);
view.addEventListener("wheel", saveSoon, { passive: true });
view.addEventListener("lostpointercapture", () => save());
addEventListener("popstate", restore);

history.scrollRestoration = "manual";
byId("folding").hidden = !blocks.size;
lists.open = matchMedia("(min-width: 761px)").matches; // page.css stacks the panels below that
drawAtFirst();
restore();
