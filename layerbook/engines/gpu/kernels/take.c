const T value = LOAD_x(element_x + (I)READ_picked * x_step);
