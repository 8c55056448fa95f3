"""A compiled kernel as text, in `explain`, and as the HTML that a notebook shows, in `sections`."""
