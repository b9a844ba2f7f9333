"""One trial at run time. `dispatch` is where every call enters."""
