// Argmax or stochastic pooling: the flattened spatial index of one element of the window.
int value = top * width + left;
#if defined(Max) || defined(MaxAbs)
  T best = -INFINITY;
  EACH_ELEMENT {
    const T v = INSIDE ? SCORE(ELEMENT_OF(x)) : -INFINITY;
    if (BEATS(v, best)) best = v, value = ROW * width + COLUMN;
  }
#else
  T total = 0, running = 0;
  EACH_ELEMENT if (INSIDE) total += SCORE(ELEMENT_OF(x));
  const T scale = RESCALING(total);
  if (scale != 1) {
    total = 0;
    EACH_ELEMENT if (INSIDE) total += SCORE(ELEMENT_OF(x)) * scale;
  }
  const T share = fmax((T)READ_draws / draw_range, least_share);
  int found = 0;
  EACH_ELEMENT if (INSIDE && !found) {
    const T chance = SCORE(ELEMENT_OF(x));
    running += chance * scale;
    found = total == 0 ? r * columns + c + 1 > share * (rows * columns)
                       : (chance > 0 && running >= share * total) || chance != chance;
    if (found) value = ROW * width + COLUMN;
  }
#endif
