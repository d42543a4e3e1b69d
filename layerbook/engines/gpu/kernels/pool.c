#if defined(Max) || defined(MaxAbs)
  #ifdef Max
    const T least = -INFINITY;
  #else
    const T least = 0;
  #endif
  T value = least;
  EACH_CELL {
    const T v = INSIDE ? CELL_OF(x) : least;
    if (BEATS(SCORE(v), SCORE(value))) value = v;
  }
#else
  TOTAL total = 0;
  EACH_CELL {
  #ifdef WEIGHTED
    if (INSIDE)
      total += CELL_OF(x) * (row_weights[cell_row_weights + r]
                             * column_weights[cell_column_weights + c]);
  #else
    total += INSIDE ? CELL_OF(x) : 0;
  #endif
  }
  #ifdef Avg
    total /= (TOTAL)READ_row_divisors * READ_column_divisors;
  #endif
  const T value = total;
#endif
