"""The values that the IR is made of: dtypes, operators, primitives, expressions, layouts and options."""
