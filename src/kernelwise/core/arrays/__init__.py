"""What an array is, apart from its values: dtype, shape, strides, layout and device."""
