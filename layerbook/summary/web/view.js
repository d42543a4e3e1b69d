// Panning and zooming. The drawing lies in an element that scrolls, so the wheel, the scroll bars
// and touch all work as they do anywhere else.

const view = byId("view");
const DRAG = 4; // pixels that a press may wander and still be a click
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
