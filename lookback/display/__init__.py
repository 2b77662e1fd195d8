"""Episodes and buffers for people: `rows` makes tables of them, `tables` renders those, and `plotting` draws."""
