const T value = LOAD_x(cell_x + (I)READ_picked * x_step);
