// One dot product per output, for a GEMM too thin to fill a tile, such as a depthwise convolution.
T value = 0;
for (I k = element_part * chunk; k < min((element_part + 1) * chunk, depth_count); k++) {
  WALK_depth(k)
  const I y = top + element_y + depth_y, x = left + element_x + depth_x;
  value = fma((T)LOAD_a(element_a + depth_a), (T)IMAGE(element_b + depth_b, y, x), value);
}
