"""One compilation for the calls of a function whose arrays differ only in some extents.

Each new shape is traced with plain ints, so its program, its errors and its Python are those of constant sizes. That
program runs on shared code only if a template, with the call's sizes put in, is the same program. So a wrong template
costs a compilation, and never an answer.

    history     which extents have varied, and the templates that a trace with `tracked` ints has suggested
    template    a program with sizes for some constants
    uses        the sizes that a program needs constant, and those on which alignment depends
    versions    the few kernels that a template is compiled to, so that each makes the constant kernel's choices
"""

from pytile.api.launch_sizes.history import Geometry, History, Specs, Suggestion, Template

__all__ = ["Geometry", "History", "Specs", "Suggestion", "Template"]
