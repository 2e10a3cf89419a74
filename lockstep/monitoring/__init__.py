"""How a run is doing: where its time goes, how much it computes, and what would speed it up."""
