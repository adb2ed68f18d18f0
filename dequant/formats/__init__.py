"""One module a block format, each with its FORMAT and a .cl file of the same name."""
