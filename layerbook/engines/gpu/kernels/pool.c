// Reduces one window to `value`. The pooling mode is defined as a macro.
#if defined(Max) || defined(MaxAbs)
  #ifdef Max
    const T least = -INFINITY;
  #else
    const T least = 0;
  #endif
  T value = least;
  EACH_ELEMENT {
    const T v = INSIDE ? ELEMENT_OF(x) : least;
    if (BEATS(SCORE(v), SCORE(value))) value = v;
  }
#elif defined(Positive) || defined(Abs) || defined(L2)
  T chances = 0, sum = 0;
  EACH_ELEMENT if (INSIDE) chances += SCORE(ELEMENT_OF(x)), sum += ELEMENT_OF(x);
  const T scale = RESCALING(chances == 0 ? fabs(sum) : chances);
  TOTAL weighted = 0, total = 0, plain = 0;
  EACH_ELEMENT if (INSIDE) {
    const T v = ELEMENT_OF(x) * scale, chance = SCORE(v);
  #ifdef Abs
    weighted += chance * v;
  #else
    weighted += chance * chance;
  #endif
    total += chance, plain += v;
  }
  #ifdef L2
    const T value = sqrt(weighted) / scale;
  #else
    const T value = (total == 0 ? plain / (rows * columns) : weighted / total) / scale;
  #endif
#else
  TOTAL total = 0;
  EACH_ELEMENT {
  #ifdef WEIGHTED
    if (INSIDE)
      total += ELEMENT_OF(x) * (row_weights[element_row_weights + r]
                             * column_weights[element_column_weights + c]);
  #else
    total += INSIDE ? ELEMENT_OF(x) : 0;
  #endif
  }
  #ifdef Avg
    total /= (TOTAL)READ_row_divisors * READ_column_divisors;
  #endif
  const T value = total;
#endif
