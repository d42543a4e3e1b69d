// An output element's window: `rows` by `columns` elements of x, starting at (`top`, `left`).
const I top = READ_tops, left = READ_lefts, rows = READ_heights, columns = READ_widths;
#define ROW (top + r * row_step)
#define COLUMN (left + c * column_step)
#define ELEMENT_OF(x) LOAD_##x(element_##x + ROW * x##_row + COLUMN * x##_column)
#ifdef SMALL  // a fixed trip count lets all of a window's loads start together
  #define EACH_ELEMENT UNROLL for (int r = 0; r < SMALL; r++) UNROLL for (int c = 0; c < SMALL; c++)
  #define INSIDE (r < rows && c < columns)
#else
  #define EACH_ELEMENT for (I r = 0; r < rows; r++) for (I c = 0; c < columns; c++)
  #define INSIDE 1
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
