// Coordinates for the grid that layout.py made, given the size that each box has now.
// Edges meet a box on its axis, which is `left` from one side and `right` from the other.

const GAP = 20; // between ranks
const WIDEST_GAP = 64; // for an edge that goes far sideways
const MARGIN = 20; // beside a column
const LANE = 9;
const ARRIVALS = 16; // between the edges into one box

function raise(sizes, at, size) {
  sizes[at] = Math.max(sizes[at] ?? 0, size);
}

// The first column's axis is at x = 0. A place is the top of a box's axis.
function place(grid, boxes) {
  const cells = grid.map(([rank, column, lane, sources]) => ({ rank, column, lane, sources }));
  const [lefts, rights, gutters, heights, sideways] = [[], [], [], [], []];
  cells.forEach(({ rank, column, lane }, i) => {
    raise(lefts, column, boxes[i].left);
    raise(rights, column, boxes[i].right);
    raise(gutters, column, lane === null ? 0 : MARGIN + lane * LANE);
    raise(heights, rank, boxes[i].height);
  });
  const axes = [0];
  const reach = (column) => axes[column] + (rights[column] ?? 0) + (gutters[column] ?? 0);
  for (let column = 1; column < lefts.length; column++) {
    axes.push(reach(column - 1) + MARGIN + (lefts[column] ?? 0));
  }
  for (const cell of cells) cell.x = axes[cell.column];

  // Where an edge is as it enters the gap above its target.
  const above = (from, to) =>
    from.lane !== null && to.rank > from.rank + 1
      ? from.x + rights[from.column] + MARGIN + from.lane * LANE
      : from.x;
  for (const to of cells) {
    for (const from of to.sources.map((i) => cells[i])) {
      raise(sideways, from.rank, Math.abs(above(from, to) - from.x));
      raise(sideways, to.rank - 1, Math.abs(above(from, to) - to.x));
    }
  }
  const tops = [0];
  const bottom = (rank) => tops[rank] + (heights[rank] ?? 0);
  for (let rank = 0; rank < heights.length - 1; rank++) {
    tops.push(bottom(rank) + Math.min(GAP + Math.floor((sideways[rank] ?? 0) / 12), WIDEST_GAP));
  }

  const edges = cells.flatMap((to, target) => {
    const arriving = to.sources.map((source) => ({ source, x: above(cells[source], to) }));
    arriving.sort((a, b) => a.x - b.x);
    const room = Math.min(boxes[target].left, boxes[target].right);
    const ends = spread(arriving.map(({ x }) => x), to.x, room);
    return arriving.map(({ source, x }, i) => {
      const from = cells[source];
      const start = tops[from.rank] + boxes[source].height;
      const points = [[from.x, start], [from.x, bottom(from.rank)]];
      if (to.rank > from.rank + 1) points.push([x, tops[from.rank + 1]], [x, bottom(to.rank - 1)]);
      return { source, target, points: [...points, [ends[i], tops[to.rank]]] };
    });
  });
  return {
    places: cells.map(({ x, rank }) => [x, tops[rank]]),
    edges,
    left: lefts[0],
    right: reach(axes.length - 1),
    height: bottom(tops.length - 1),
  };
}

// Where edges from these ascending places end. One that comes straight down stays straight.
function spread(xs, axis, room) {
  const middle = xs.includes(axis) ? xs.indexOf(axis) : (xs.length - 1) / 2;
  const step = Math.min(ARRIVALS, (room * 0.9) / xs.length);
  return xs.map((_, i) => axis + Math.round((i - middle) * step));
}
