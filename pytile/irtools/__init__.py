"""Tools for IR of any stage: traversal, printing, verification, integer facts, dataflow and dependence."""
