// An output element's window: `rows` by `columns` elements of x, starting at (`top`, `left`).
// EACH_ELEMENT(statement) runs a statement for each lane and each element `v` of its window, row by
// row. The element lies at (ROW, COLUMN), and a body leaves its results in `values`.
#define value values[lane]
#define WINDOW \
  const I top = READ_tops, left = READ_lefts, rows = READ_heights, columns = READ_widths;
#define ROW (top + r * row_step)
#define PLACE(x) (ROW * x##_row + COLUMN * x##_column)
#ifdef SMALL  // a fixed trip count lets all of a window's loads start together
  #define UP_TO(n, i) UNROLL for (int i = 0; i < SMALL; i++) if (i < n)
#else
  #define UP_TO(n, i) for (I i = 0; i < n; i++)
#endif

#if defined(SHARED_WINDOW)  // the lanes are channels, so each element of the window is one vector
  #define COLUMN (left + c * column_step)
  #ifdef LOAD_picked
    #define FETCH_PICKS int picks[LANES]; FETCH_picked(element_picked + PLACE(picked), picks)
    #define PICKED picks[lane]
  #else
    #define FETCH_PICKS
  #endif
  #define EACH_ELEMENT(statement) {                                \
    const int lane = 0;                                            \
    WINDOW                                                         \
    UP_TO(rows, r) UP_TO(columns, c) {                             \
      T vector[LANES];                                             \
      FETCH_x(element_x + PLACE(x), vector)                        \
      FETCH_PICKS                                                  \
      EACH_LANE { const T v = vector[lane]; statement }            \
    }                                                              \
  }
#elif defined(STRIDE)  // the lanes are windows along a row, which lie within SPAN aligned elements
  #define OFFSET (SKIPPED + lane * STRIDE + c * DILATION)
  #define COLUMN (span_start + OFFSET)
  const I span_start = element_span - span_before;
  #define EACH_ELEMENT(statement) {                                                        \
    const int lane = 0;                                                                    \
    WINDOW                                                                                 \
    UP_TO(rows, r) {                                                                       \
      T span[SPAN] = {0};                                                                  \
      UNROLL for (int n = 0; n < SPAN; n += LANES)                                         \
        if (span_start + n >= 0 && span_start + n < row_length)                            \
          FETCH_x(element_x + ROW * x_row + span_start + n, span + n)                      \
      UNROLL for (int c = 0; c < TAPS; c++) EACH_LANE                                      \
        if (COLUMN >= 0 && COLUMN < row_length) { const T v = span[OFFSET]; statement }    \
    }                                                                                      \
  }
#else  // each lane reads its own window, an element at a time
  #define COLUMN (left + c * column_step)
  #define PICKED LOAD_picked(AT(picked) + PLACE(picked))
  #define EACH_ELEMENT(statement) EACH_LANE {                                              \
    WINDOW                                                                                 \
    UP_TO(rows, r) UP_TO(columns, c) { const T v = LOAD_x(AT(x) + PLACE(x)); statement }   \
  }
#endif

// The scale that keeps squares from overflowing or underflowing, given the sum of magnitudes.
#define RESCALING(size) \
  ((size) > safe_limit ? scale_down : (size) > 0 && (size) < 1 / safe_limit ? scale_up : (T)1)
#if defined(MaxAbs) || defined(Abs) || defined(L2)
  #define SCORE(v) fabs(v)
#elif defined(Positive)
  #define SCORE(v) LARGER(v, (T)0)
#else
  #define SCORE(v) (v)
#endif
