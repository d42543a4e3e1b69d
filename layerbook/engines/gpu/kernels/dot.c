// A product too thin to fill a tile, such as a depthwise convolution.
T value = 0;
for (I k = cell_part * chunk; k < min((cell_part + 1) * chunk, depth_count); k++) {
  WALK_depth(k)
  const I y = top + cell_y + depth_y, x = left + cell_x + depth_x;
  value = fma((T)LOAD_a(cell_a + depth_a), (T)IMAGE(cell_b + depth_b, y, x), value);
}
