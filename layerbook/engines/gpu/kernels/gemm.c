// out[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column].
// Each of the four indices unravels over several axes, so this also does convolutions.
// A block computes a square tile through shared memory: 16 x 16 threads, EACH x EACH outputs each.
#define AT(array) element_##array
#define EACH (TILE / 16)
#define EACH_OF(i) UNROLL for (int i = 0; i < EACH; i++)

KERNEL run(PARAMETERS) {
  SHARED T as[16][TILE + 1], bs[16][TILE];  // the spare column avoids bank conflicts
  START
  const int u = THREAD / 16, v = THREAD % 16;
  const I row_tiles = (row_count + TILE - 1) / TILE;
  const I column_tiles = (column_count + TILE - 1) / TILE;
  const I first_row = GROUP % row_tiles * TILE, batch = GROUP / row_tiles / column_tiles;
  const I first_column = GROUP / row_tiles % column_tiles * TILE;

  // What this thread loads. Rows and columns past the end repeat the last, and are never stored.
  WALK_batch(batch)
  WALK_column(min(first_column + THREAD % TILE, column_count - 1))
  I starts[EACH];
  EACH_OF(i) {
    WALK_row(min(first_row + u + 16 * i, row_count - 1))
    starts[i] = batch_a + row_a;
  }

  T sums[EACH][EACH];
  EACH_OF(i) EACH_OF(j) sums[i][j] = 0;
  const I stop = min((batch_part + 1) * chunk, depth_count);
  for (I done = batch_part * chunk; done < stop; done += 16) {
    WALK_depth(done + v)
    EACH_OF(i) as[v][u + 16 * i] = done + v < stop ? LOAD_a(starts[i] + depth_a) : 0;
    EACH_OF(i) {
      const int k = THREAD / TILE + i * (THREADS / TILE);
      WALK_depth(done + k)
      const I y = top + column_y + depth_y, x = left + column_x + depth_x;
      bs[k][THREAD % TILE] = done + k < stop ? IMAGE(batch_b + column_b + depth_b, y, x) : 0;
    }
    BARRIER();
    UNROLL for (int k = 0; k < 16; k++)
      EACH_OF(i) EACH_OF(j) sums[i][j] = fma(as[k][u + 16 * i], bs[k][v + 16 * j], sums[i][j]);
    BARRIER();
  }

  EACH_OF(i) EACH_OF(j) {
    const I row = first_row + u + 16 * i, column = first_column + v + 16 * j;
    if (row < row_count && column < column_count) {
      WALK_element((batch * row_count + row) * column_count + column)
      const T value = sums[i][j];
      EXPRESSION
      STORE_out(element_out, result);
    }
  }
}
