"""From a graph to a schedule: rewrites, fusion, precision, layout and memory."""
