// Reduces each window to a `value`. The pooling mode is defined as a macro.
T values[LANES] = {0};
#if defined(Max) || defined(MaxAbs)
  #ifdef Max
    EACH_LANE value = -INFINITY;
  #endif
  EACH_ELEMENT(if (BEATS(SCORE(v), SCORE(value))) value = v;)
#elif defined(Positive) || defined(Abs) || defined(L2)
  T chances[LANES] = {0}, sum[LANES] = {0}, scale[LANES];
  EACH_ELEMENT(chances[lane] += SCORE(v); sum[lane] += v;)
  EACH_LANE scale[lane] = RESCALING(chances[lane] == 0 ? fabs(sum[lane]) : chances[lane]);
  #ifdef Abs
    #define WEIGHED scaled
  #else
    #define WEIGHED chance
  #endif
  TOTAL weighted[LANES] = {0}, total[LANES] = {0}, plain[LANES] = {0};
  EACH_ELEMENT(
    const T scaled = v * scale[lane];
    const T chance = SCORE(scaled);
    weighted[lane] += chance * WEIGHED;
    total[lane] += chance;
    plain[lane] += scaled;
  )
  EACH_LANE {
  #ifdef L2
    value = sqrt(weighted[lane]) / scale[lane];
  #else
    const TOTAL mean = plain[lane] / (READ_heights * READ_widths);
    value = (total[lane] == 0 ? mean : weighted[lane] / total[lane]) / scale[lane];
  #endif
  }
#else
  TOTAL total[LANES] = {0};
  #ifdef WEIGHTED
    EACH_ELEMENT(
      const T weight = row_weights[AT(row_weights) + r] * column_weights[AT(column_weights) + c];
      total[lane] += v * weight;
    )
  #else
    EACH_ELEMENT(total[lane] += v;)
  #endif
  #ifdef Avg
    EACH_LANE total[lane] /= (TOTAL)READ_row_divisors * READ_column_divisors;
  #endif
  EACH_LANE value = total[lane];
#endif
