// Attention with an online softmax, as in FlashAttention (Dao et al., 2022). A block takes TILE
// queries and COLUMNS columns of their result, and passes over the keys a tile at a time. Its
// threads form a 16 x 16 square, and each has every 16th row and column.
#define AT(array) element_##array
#define ROWS (TILE / 16)
#define EACH_ROW(i) UNROLL for (int i = 0; i < ROWS; i++)
#define EACH_COLUMN(j) UNROLL for (int j = 0; j < COLUMNS / 16; j++)
#define OF(array, row, column) \
  LOAD_##array(batch_##array + (row) * array##_row + (column) * array##_column)
// `stage` holds, in turn: slices of the queries and keys, what threads tell each other about a row,
// and a slice of the values. The spare column avoids bank conflicts.
#define QUERY(d, row) stage[(d) * (TILE + 1) + (row)]
#define KEY(d, row) QUERY(16 + (d), row)
#define TOLD(thread, row) QUERY(thread, row)
#define VALUE(row, column) stage[(row) * COLUMNS + (column)]

KERNEL run(PARAMETERS) {
  SHARED T stage[16 * LARGER(2 * (TILE + 1), COLUMNS)], shares[TILE][TILE + 1];
  START
  const int down = THREAD / 16, across = THREAD % 16;
  const I row_tiles = (queries + TILE - 1) / TILE, column_tiles = (width + COLUMNS - 1) / COLUMNS;
  const I first_row = GROUP % row_tiles * TILE, batch = GROUP / row_tiles / column_tiles;
  const I first_column = GROUP / row_tiles % column_tiles * COLUMNS;
  WALK_batch(batch)
  // Rows, keys and columns past the end repeat the last, and are never stored or counted.
  I rows[ROWS];
  T largest[ROWS], totals[ROWS], sums[ROWS][COLUMNS / 16];
  EACH_ROW(i) {
    rows[i] = min(first_row + down + 16 * i, queries - 1), largest[i] = -INFINITY, totals[i] = 0;
    EACH_COLUMN(j) sums[i][j] = 0;
  }
#ifdef CAUSAL
  const I stop = min(first_row + TILE, keys);
#else
  const I stop = keys;
#endif

  for (I first_key = 0; first_key < stop; first_key += TILE) {
    T scores[ROWS][ROWS];
    EACH_ROW(i) EACH_ROW(j) scores[i][j] = 0;
    for (I done = 0; done < depth; done += 16) {
      const I d = done + across;
      EACH_ROW(i) {
        const I key = min(first_key + down + 16 * i, keys - 1);
        QUERY(across, down + 16 * i) = d < depth ? OF(q, rows[i], d) : 0;
        KEY(across, down + 16 * i) = d < depth ? OF(k, key, d) : 0;
      }
      BARRIER();
      UNROLL for (int n = 0; n < 16; n++) EACH_ROW(i) EACH_ROW(j)
        scores[i][j] = fma(QUERY(n, down + 16 * i), KEY(n, across + 16 * j), scores[i][j]);
      BARRIER();
    }

    EACH_ROW(i) {
      T own = -INFINITY;
      EACH_ROW(j) {
        const I key = min(first_key + across + 16 * j, keys - 1);
        T score = scores[i][j] * scale;
#ifdef CAPPED
        score = tanh(score) * cap;
#endif
#ifdef LOAD_bias
        score += OF(bias, rows[i], key);
#endif
#ifdef LOAD_mask
        if (OF(mask, rows[i], key) == 0) score = masked_score;
#endif
#ifdef CAUSAL
        if (key > rows[i]) score = -INFINITY;
#endif
        if (first_key + across + 16 * j >= keys) score = -INFINITY;
        scores[i][j] = score, own = LARGER(own, score);
      }
      TOLD(across, down + 16 * i) = own;
    }
    BARRIER();
    T fading[ROWS];  // what a new largest score does to all that was summed before it
    EACH_ROW(i) {
      T most = largest[i], total = 0;
      for (int n = 0; n < 16; n++) most = LARGER(most, TOLD(n, down + 16 * i));
      const T shift = most == -INFINITY ? 0 : most;
      fading[i] = exp(largest[i] - shift), largest[i] = most;
      EACH_ROW(j) {
        const T share = exp(scores[i][j] - shift);
        shares[down + 16 * i][across + 16 * j] = share, total += share;
      }
      totals[i] = fma(totals[i], fading[i], total);
    }
    BARRIER();

    T parts[ROWS][COLUMNS / 16];  // a tile is summed apart, which keeps long sums accurate
    EACH_ROW(i) EACH_COLUMN(j) parts[i][j] = 0;
    for (int done = 0; done < TILE && first_key + done < keys; done += 16) {
      const I key = first_key + done + down;
      EACH_COLUMN(j) {
        const I column = min(first_column + across + 16 * j, width - 1);
        VALUE(down, across + 16 * j) = key < keys ? OF(v, key, column) : 0;
      }
      BARRIER();
      UNROLL for (int n = 0; n < 16; n++) EACH_ROW(i) EACH_COLUMN(j)
        parts[i][j] = fma(shares[down + 16 * i][done + n], VALUE(n, across + 16 * j), parts[i][j]);
      BARRIER();
    }
    EACH_ROW(i) EACH_COLUMN(j) sums[i][j] = fma(sums[i][j], fading[i], parts[i][j]);
  }

  EACH_ROW(i) TOLD(across, down + 16 * i) = totals[i];
  BARRIER();
  EACH_ROW(i) {
    T total = 0;
    for (int n = 0; n < 16; n++) total += TOLD(n, down + 16 * i);
    EACH_COLUMN(j) {
      const I row = first_row + down + 16 * i, column = first_column + across + 16 * j;
      if (row < queries && column < width) {
        WALK_element((batch * queries + row) * width + column)
        const T value = sums[i][j] / (total == 0 ? 1 : total);
        EXPRESSION
        STORE_out(element_out, result);
      }
    }
  }
}
