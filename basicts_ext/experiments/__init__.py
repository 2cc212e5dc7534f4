"""The papers' experiments. Each defines model variants to train, and an analysis that turns their runs into a table."""
