"""Published networks as weightless graphs, in the form that the rewriter leaves."""
