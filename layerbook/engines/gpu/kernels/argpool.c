// Argmax or stochastic pooling: the flattened spatial index of one element of each window.
int values[LANES];
EACH_LANE value = READ_tops * width + READ_lefts;
#if defined(Max) || defined(MaxAbs)
  T best[LANES];
  EACH_LANE best[lane] = -INFINITY;
  EACH_ELEMENT(if (BEATS(SCORE(v), best[lane])) {
    best[lane] = SCORE(v);
    value = ROW * width + COLUMN;
  })
#else
  T total[LANES] = {0}, running[LANES] = {0}, scale[LANES], share[LANES];
  int seen[LANES] = {0}, found[LANES] = {0}, rescales = 0;
  EACH_ELEMENT(total[lane] += SCORE(v);)
  EACH_LANE {
    scale[lane] = RESCALING(total[lane]), rescales |= scale[lane] != 1;
    share[lane] = fmax((T)READ_draws / draw_range, least_share);
  }
  if (rescales) {
    EACH_LANE total[lane] = 0;
    EACH_ELEMENT(total[lane] += SCORE(v) * scale[lane];)
  }
  EACH_ELEMENT(if (!found[lane]) {
    const T chance = SCORE(v);
    running[lane] += chance * scale[lane];
    found[lane] = total[lane] == 0
      ? ++seen[lane] > share[lane] * (READ_heights * READ_widths)
      : (chance > 0 && running[lane] >= share[lane] * total[lane]) || chance != chance;
    if (found[lane]) value = ROW * width + COLUMN;
  })
#endif
