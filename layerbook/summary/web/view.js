// Panning and zooming. The drawing lies in an element that scrolls, so the wheel, the scroll bars
// and touch all work as they do anywhere else.

const view = byId("view");
const DRAG = 4; // pixels that a press may wander and still be a click
const LEGIBLE = 0.75; // the least scale that a page opens at
const MOST_AT_FIRST = 60; // boxes that it opens with, which is about five screens
const LEAST_AT_FIRST = 5; // with fewer there is nothing to see, so blocks unfold whatever their size
let scale = 1;

function resize(to = scale) {
  scale = Math.min(Math.max(to, 0.05), 3);
  const { width, height } = graph.viewBox.baseVal;
  graph.setAttribute("width", width * scale);
  graph.setAttribute("height", height * scale);
  byId("actual").textContent = `${Math.round(100 * scale)}%`;
}

function middleOf(element) {
  const { left, top, width, height } = element.getBoundingClientRect();
  return [left + width / 2, top + height / 2];
}

// The point of the window at x, y stays over the same part of the drawing.
function zoom(to, [x, y] = middleOf(view)) {
  const [before, was] = [graph.getBoundingClientRect(), scale];
  resize(to);
  const after = graph.getBoundingClientRect();
  view.scrollBy(
    after.left + ((x - before.left) * scale) / was - x,
    after.top + ((y - before.top) * scale) / was - y,
  );
}

const fittingScale = () => view.clientWidth / graph.viewBox.baseVal.width;

// Unfolds whole levels of blocks, so that alike ones look alike, while the drawing stays legible.
function drawAtFirst() {
  draw();
  for (let level = topLayers; ; ) {
    const [shown, fitted] = [boxes.size, fittingScale()];
    // A layer with layers in it but no edges between them, as an attention is, reads as one.
    const next = level.filter((layer) => blocks.has(layer) && (layer.grid || shown === 1));
    level = next.flatMap((block) => block.inside);
    const isEnough = shown >= LEAST_AT_FIRST;
    if (!next.length || (isEnough && shown + level.length > MOST_AT_FIRST)) break;
    for (const block of next) unfolded.add(block);
    draw();
    if (isEnough && fittingScale() < Math.min(LEGIBLE, fitted)) {
      for (const block of next) unfolded.delete(block);
      draw();
      break;
    }
  }
  resize(Math.min(Math.max(fittingScale(), LEGIBLE), 1));
}

// The head of a frame may be wider than the window, so only the part with its name has to show.
function isInView(box) {
  const { left, top, bottom } = box.getBoundingClientRect();
  const sight = view.getBoundingClientRect();
  const right = left + Math.min(2 * HALF * scale, sight.width / 2);
  return top >= sight.top && bottom <= sight.bottom && left >= sight.left && right <= sight.right;
}

function bringIntoView(box, block) {
  box.scrollIntoView({ block, inline: "nearest" });
  if (!isInView(box)) box.scrollIntoView({ block, inline: "start" });
}

// Draws again, with this layer's box, or the block that now hides it, where its box was.
function redrawAround(layer) {
  const before = layer && boxInSight(layer)?.getBoundingClientRect();
  draw();
  resize();
  if (!before) return;
  const after = boxInSight(layer).getBoundingClientRect();
  view.scrollBy(after.left - before.left, after.top - before.top);
}

view.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad comes with ctrlKey
    event.preventDefault();
    const turn = Math.min(Math.max(event.deltaY, -25), 25); // a mouse's notch is far more
    zoom(scale * Math.exp(-turn / 120), [event.clientX, event.clientY]);
  },
  { passive: false },
);

let press = null;
view.addEventListener("pointerdown", (event) => {
  const isOnBar = event.target === view &&
    (event.offsetX >= view.clientWidth || event.offsetY >= view.clientHeight);
  if (event.pointerType === "touch" || event.button || isOnBar) return;
  press = { x: event.clientX, y: event.clientY, left: view.scrollLeft, top: view.scrollTop };
});
view.addEventListener("pointermove", (event) => {
  if (!event.buttons) press = null;
  if (!press) return;
  const [x, y] = [event.clientX - press.x, event.clientY - press.y];
  if (!view.hasPointerCapture(event.pointerId) && Math.hypot(x, y) < DRAG) return;
  view.setPointerCapture(event.pointerId); // so the click that ends a drag misses the boxes
  view.classList.add("dragged");
  view.scrollTo(press.left - x, press.top - y);
});
view.addEventListener("lostpointercapture", () => {
  press = null;
  view.classList.remove("dragged");
});
