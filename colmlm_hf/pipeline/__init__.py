"""Jobs over a whole corpus: annotating it, and spreading annotation or indexing over many workers."""
