"""Status markers: their layout, and the stores that hold them."""
