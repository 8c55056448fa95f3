"""The size of program that the front end takes. docs/language.md lists the same figures."""

MAX_STATEMENTS = 20_000  # after unrolling
MAX_NESTING = 50  # run-time blocks inside one another
MAX_CALL_DEPTH = 50  # macros inside one another
MAX_STEPS = 50_000  # unrolled iterations and macro calls, together
MAX_OPERATIONS = 20_000  # on run-time values, in one statement
MAX_ITEMS = 1_000_000  # that comprehensions and built-in functions take from ranges and iterators
MAX_WHILE_TRIPS = 4_096  # of one `while` whose condition is known while tracing

# An expression past either bound is given a name, so that later passes may recurse and may treat it as a tree.
MAX_EXPR_DEPTH = 32
MAX_EXPR_NODES = 200
